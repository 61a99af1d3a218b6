"""Normalising a control agent's observations and rewards. The statistics are a part of its checkpoint."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rljax.control.simulators.pixels import Pixels
from rljax.types import Transitions

_LIMIT = 10.0


class Moments(NamedTuple):
    mean: Array
    variance: Array
    seen: Array

    @classmethod
    def first(cls, shape: tuple[int, ...] = ()) -> "Moments":
        return cls(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()))

    def adding(self, x: Array, valid: Array) -> "Moments":
        """Of all that it has seen, and the rows of `x` [T, E, ...] that are `valid` [T, E] (Chan et al. 1979)."""
        count = valid.sum()
        valid = jnp.expand_dims(valid, range(2, x.ndim))
        mean = jnp.where(valid, x, 0).sum((0, 1)) / jnp.maximum(count, 1)
        variance = jnp.where(valid, (x - mean) ** 2, 0).sum((0, 1)) / jnp.maximum(count, 1)
        share = count / jnp.maximum(self.seen + count, 1)
        gap = mean - self.mean
        variance = (1 - share) * self.variance + share * variance + share * (1 - share) * gap**2
        return Moments(self.mean + share * gap, variance, self.seen + count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scales:
    """`obs` and `returns` are None where `config.normalize` leaves that alone. Without `obs`, `pixels` applies."""

    obs: Moments | None
    returns: Moments | None
    pixels: Pixels = dataclasses.field(default=Pixels(), metadata={"static": True})

    def of_obs(self, obs: Array) -> Array:
        if self.obs:
            return jnp.clip((obs - self.obs.mean) * jax.lax.rsqrt(self.obs.variance + 1e-8), -_LIMIT, _LIMIT)
        return self.pixels.scaled(obs)

    def of_transitions(self, steps: Transitions) -> Transitions:
        reward = steps.reward
        if self.returns:  # A scale that was set from recorded episodes has seen nothing, and clips nothing.
            limit = jnp.where(self.returns.seen > 0, _LIMIT, jnp.inf)
            reward = jnp.clip(reward * jax.lax.rsqrt(self.returns.variance + 1e-8), -limit, limit)
        return steps._replace(obs=self.of_obs(steps.obs), next_obs=self.of_obs(steps.next_obs), reward=reward)

    def with_obs(self, steps: Transitions) -> "Scales":
        return dataclasses.replace(self, obs=self.obs and self.obs.adding(steps.obs.astype(jnp.float32), steps.valid))

    def with_rewards(self, steps: Transitions, discounted: Array, gamma: float) -> tuple["Scales", Array]:
        """Rewards are divided by the deviation of a discounted sum of past ones. `discounted` [E] is that sum."""
        if not self.returns:
            return self, discounted

        def add(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            total = jnp.where(step[1], 0, gamma * total) + step[0]
            return total, total

        discounted, totals = jax.lax.scan(add, discounted, (steps.reward, steps.extras["first"]))
        return dataclasses.replace(self, returns=self.returns.adding(totals, steps.valid)), discounted
