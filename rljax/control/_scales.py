"""Normalising a control agent's observations and rewards. The statistics are a part of its checkpoint."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control._pixels import Pixels
from rljax.control.specs import Nested, Spec, has_goals
from rljax.types import Transitions, Tree

_LIMIT = 10.0  # normalised numbers are clipped to this size


class Moments(NamedTuple):
    """The running mean and variance of an array, and how many values they are of."""

    mean: Array
    variance: Array
    seen: Array

    @classmethod
    def first(cls, shape: tuple[int, ...] = ()) -> "Moments":
        return cls(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()))

    def adding(self, values: Array, valid: Array) -> "Moments":
        """Takes in those of `values` [T, E, ...] that are `valid` [T, E], by the formula of Chan et al. 1979."""
        count = valid.sum()
        valid = jnp.expand_dims(valid, range(2, values.ndim))
        mean = jnp.where(valid, values, 0).sum((0, 1)) / jnp.maximum(count, 1)
        variance = jnp.where(valid, (values - mean) ** 2, 0).sum((0, 1)) / jnp.maximum(count, 1)
        share = count / jnp.maximum(self.seen + count, 1)
        gap = mean - self.mean
        variance = (1 - share) * self.variance + share * variance + share * (1 - share) * gap**2
        return Moments(self.mean + share * gap, variance, self.seen + count)

    @property
    def inverse_deviation(self) -> Array:
        return jax.lax.rsqrt(self.variance + 1e-8)

    def standardised(self, values: Array, limit: float) -> Array:
        """Internal: how many deviations `values` lie above the mean, clipped to the size `limit`."""
        return jnp.clip((values - self.mean) * self.inverse_deviation, -limit, limit)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scales:
    """How one agent's observations and rewards are normalised.

    Attributes:
      obs: the moments of each array of an observation, or None without `normalize.observations`.
      returns: the moments of a discounted sum of rewards, or None without `normalize.rewards`.
      pixels: what is divided by 255, when there are no moments of observations.
    """

    obs: "Nested[Moments] | None"
    returns: Moments | None
    pixels: Pixels = dataclasses.field(default=Pixels(), metadata={"static": True})

    @classmethod
    def first(cls, spec: Spec, normalize: ConfigDict, pixels: Pixels) -> "Scales":
        """The scales before anything has been seen, as `config.normalize` asks for them."""
        obs = jax.tree.map(lambda array: Moments.first(array.shape), spec.observation)
        return cls(obs if normalize.observations else None, Moments.first() if normalize.rewards else None, pixels)

    def fixed(self) -> "Scales":
        """The scales without their running statistics, which only divide images by 255."""
        return Scales(None, None, self.pixels)

    def of_obs(self, obs: Tree) -> Tree:
        """Normalises observations, to float32."""
        if self.obs is None:
            return self.pixels.scaled(obs)
        return jax.tree.map(lambda array, moments: moments.standardised(array, _LIMIT), obs, self.obs)

    def of_reward(self, reward: Array) -> Array:
        """Normalises rewards."""
        if self.returns is None:
            return reward
        # A scale that was set from recorded episodes has seen nothing, and clips nothing.
        limit = jnp.where(self.returns.seen > 0, _LIMIT, jnp.inf)
        return jnp.clip(reward * self.returns.inverse_deviation, -limit, limit)

    def of_transitions(
        self, steps: Transitions, relabellings: Sequence[Callable[[Transitions], Transitions]] = ()
    ) -> Transitions:
        """Normalises both observations of each transition, applies `relabellings`, and then normalises the reward."""
        steps = steps._replace(obs=self.of_obs(steps.obs), next_obs=self.of_obs(steps.next_obs))
        for relabel in relabellings:
            steps = relabel(steps)
        return steps._replace(reward=self.of_reward(steps.reward))

    def with_obs(self, steps: Transitions) -> "Scales":
        """Takes the observations of [T, E] transitions into their moments."""
        if self.obs is None:
            return self

        def add(array: Array, moments: Moments) -> Moments:
            return moments.adding(array.astype(jnp.float32), steps.valid)

        obs = jax.tree.map(add, steps.obs, self.obs)
        if has_goals(steps.obs):  # an achieved goal may stand in for a desired one, so the two share one scale
            both = add(cast(dict, steps.obs)["desired_goal"], obs["achieved_goal"])
            obs |= {"achieved_goal": both, "desired_goal": both}
        return dataclasses.replace(self, obs=obs)

    def with_rewards(self, steps: Transitions, discounted: Array, gamma: float) -> tuple["Scales", Array]:
        """Takes the rewards of [T, E] transitions into the moments by whose deviation rewards are divided.

        Those are the moments of `discounted` [E], a discounted sum of each episode's past rewards, which is also
        returned as it stands after these steps.
        """
        if self.returns is None:
            return self, discounted

        def add(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, first = step
            total = jnp.where(first, 0, gamma * total) + reward
            return total, total

        discounted, totals = jax.lax.scan(add, discounted, (steps.reward, steps.extras["first"]))
        return dataclasses.replace(self, returns=self.returns.adding(totals, steps.valid)), discounted
