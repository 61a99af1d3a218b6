"""DQN."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.control.agent import Net, Replaying, Report, Seen, within
from rljax.control.replay import Experience
from rljax.types import State, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQN(Replaying):
    """Mnih et al. 2015, with the double estimate of van Hasselt et al. 2016, arXiv:1509.06461, and n-step targets.

    It has Adam and a squared error, in place of RMSProp and a clipped one.

    Attributes:
      target_every: the rounds between copies into the target network.
      exploring: the environment steps over which the share of random actions falls from 1 to `epsilon`.
      updates: in each round.
    """

    capacity: int = 100_000
    batch: int = 128
    n_steps: int = 3
    double: bool = True
    target_every: int = within(50, 1)
    exploring: int = within(100_000, 1)
    epsilon: float = within(0.05, 0, 1)
    updates: int = within(1, 1)

    discrete = (True,)

    def init(self, key: Array, returns: Array) -> State:
        return {"q": Net.of(self.mlp(self.spec.actions), key, self.obs, target=True)}

    def act(self, state: State, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Array, Any, Report]:
        best = state["q"](seen.obs).argmax(-1)
        keys = jax.random.split(key)
        epsilon = jnp.maximum(1 - (1 - self.epsilon) * seen.env_steps / self.exploring, self.epsilon) * explore
        random = jax.random.randint(keys[0], best.shape, 0, self.spec.actions)
        return jnp.where(jax.random.uniform(keys[1], best.shape) < epsilon, random, best), memory, {}

    def learn(self, state: State, experience: Experience, key: Array) -> tuple[State, Report]:
        def update(q: Net, key: Array) -> tuple[Net, Report]:
            batch = self.sample(experience, key)
            targets = self.targets(q, batch)

            def loss(q: Net) -> tuple[Array, Report]:
                values = _chosen(q(batch.obs), batch.action)
                return jnp.square(values - targets).mean(), {"q": values.mean()}

            return q.descend(loss, experience.optimizer)

        q, report = jax.lax.scan(update, state["q"], jax.random.split(key, self.updates))
        return {"q": q.followed((experience.round + 1) % self.target_every == 0)}, report

    def targets(self, q: Any, batch: Transitions) -> Array:
        later = q.target(batch.next_obs)
        best = (q(batch.next_obs) if self.double else later).argmax(-1)
        return batch.reward + batch.extras["discount"] * _chosen(later, best)


def _chosen(values: Array, actions: Array) -> Array:
    return (values * jax.nn.one_hot(actions, values.shape[-1])).sum(-1)
