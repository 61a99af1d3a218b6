"""What a control agent learns from: fresh transitions, a replay buffer, and recorded episodes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rljax.control._scales import Scales
from rljax.control.simulators.simulators import Spec
from rljax.types import Transitions


class Replay(NamedTuple):
    """A ring of raw transitions for each environment, in order of time. Recorded episodes are one full ring."""

    steps: Transitions  # [E, size]
    next: Array  # [E] the place that is written next
    filled: Array  # [E]

    @classmethod
    def empty(cls, spec: Spec, envs: int, size: int) -> "Replay":
        def zeros(dtype: Any, *shape: int) -> Array:
            return jnp.zeros((envs, size, *shape), dtype)

        obs = zeros(spec.dtype, *spec.shape)
        action = zeros(int) if spec.discrete else zeros(float, spec.actions)
        steps = Transitions(obs, action, zeros(float), obs, zeros(bool), zeros(bool), zeros(bool), {})
        return cls(steps, jnp.zeros(envs, int), jnp.zeros(envs, int))

    def adding(self, fresh: Transitions) -> "Replay":
        """With the valid ones of [T, E]."""
        (envs, size) = self.steps.reward.shape
        added = fresh.valid.cumsum(0)
        at = jnp.arange(envs), jnp.where(fresh.valid, (self.next + added - 1) % size, size)
        steps = jax.tree.map(lambda x, new: x.at[at].set(new, mode="drop"), self.steps, fresh._replace(extras={}))
        return Replay(steps, (self.next + added[-1]) % size, jnp.minimum(self.filled + added[-1], size))

    def cut(self, restarted: Any) -> "Replay":
        """With the episodes under way truncated, in the environments that have `restarted` [..., E]."""
        last = jnp.arange(self.steps.reward.shape[-1]) == (self.next[..., None] - 1) % self.steps.reward.shape[-1]
        return self._replace(steps=self.steps._replace(truncated=self.steps.truncated | (last & restarted[..., None])))

    def windows(self, key: Array, count: int, length: int) -> Transitions:
        """[count, length] from random starts. `valid` ends with the episode, or with what has been written."""
        (envs, size) = self.steps.reward.shape
        keys = jax.random.split(key)
        env = jax.random.randint(keys[0], (count, 1), 0, envs)
        back = jax.random.randint(keys[1], (count, 1), 0, self.filled[env]) - jnp.arange(length)
        steps = jax.tree.map(lambda x: x[env, (self.next[env] - 1 - back) % size], self.steps)
        return steps._replace(valid=(back >= 0) & (steps.ended.cumsum(1) == steps.ended))


@dataclasses.dataclass(frozen=True)
class Experience:
    """What `Agent.learn` gets. All that it hands out is normalised.

    Attributes:
      fresh: this round's transitions [T, E]. `extras` has "first", and what `act` added.
      memory: the agent's, as this round began.
      replay, data, expert: to `sample` from. The last two are recorded episodes, and the best of them.
      round: how many came before this one.
      optimizer: for `Net.descend`.
    """

    fresh: Any
    memory: Any
    replay: Any
    data: Any
    expert: Any
    round: Array
    optimizer: Mapping[str, Any]
    scales: Scales
    gamma: float
    shared: Callable[[Any, int], Any]  # splits an axis of arrays over the devices that one agent has

    def windows(self, source: Replay, key: Array, count: int, length: int) -> Transitions:
        """[count, length] consecutive transitions, which are `valid` until their episode ends."""
        return self.scales.of_transitions(self.shared(source.windows(key, count, length), 0))

    def sample(self, source: Replay, key: Array, count: int, n_steps: int = 1) -> Transitions:
        """[count] transitions of up to `n_steps` each. The value of `next_obs` counts by `extras["discount"]`."""
        steps = self.windows(source, key, count, n_steps)
        taken = steps.valid.sum(1)
        first = jax.tree.map(lambda x: x[:, 0], steps)
        last = first if n_steps == 1 else jax.tree.map(lambda x: x[jnp.arange(count), taken - 1], steps)
        reward = (steps.reward * self.gamma ** jnp.arange(n_steps)).sum(1, where=steps.valid)
        discount = jnp.where(last.terminated, 0.0, self.gamma**taken)
        return last._replace(obs=first.obs, action=first.action, reward=reward, extras={"discount": discount})
