"""DQN."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.control import double_q_target
from rljax.control import AgentState, Experience, Net, Replaying, Report, Seen, Transitions, Tree, within
from rljax.losses.control import squared_td_error


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQN(Replaying):
    """Mnih et al. 2015, with the double estimate of van Hasselt et al. 2016, arXiv:1509.06461, and n-step targets.

    It has Adam and a squared error, in place of RMSProp and a clipped one.

    Attributes:
      double: whether the trained network, rather than the target one, chooses the next action in a target.
      target_every: the rounds between copies into the target network.
      exploring: the environment steps over which the share of random actions falls from 1 to `epsilon`.
      updates: how many it makes in each round.
    """

    capacity: int = 100_000
    batch: int = 128
    n_steps: int = 3
    double: bool = True
    target_every: int = within(50, 1)
    exploring: int = within(100_000, 1)
    epsilon: float = within(0.05, 0, 1)
    updates: int = within(1, 1)

    action_kinds = ("discrete",)

    def init(self, key: Array, returns: Array) -> AgentState:
        return {"q": Net.of(self.mlp(self.spec.actions), key, self.obs, target=True)}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        greedy = state["q"](seen.obs).argmax(-1)
        if not explore:
            return greedy, memory, {}
        action_key, coin_key = jax.random.split(key)
        epsilon = self._epsilon_at(seen.env_steps)
        random = jax.random.randint(action_key, greedy.shape, 0, self.spec.actions)
        return jnp.where(jax.random.uniform(coin_key, greedy.shape) < epsilon, random, greedy), memory, {}

    def _epsilon_at(self, env_steps: Array) -> Array:
        """The share of random actions, which falls linearly from 1 to `epsilon`."""
        return jnp.maximum(1 - (1 - self.epsilon) * env_steps / self.exploring, self.epsilon)

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        def update(q: Net, key: Array) -> tuple[Net, Report]:
            batch = self.sample(experience, key)
            targets = self.targets(q, batch)

            def loss(q: Net) -> tuple[Array, Report]:
                values = self.taken_values(q, batch)
                return squared_td_error(values, targets).mean(), {"q": values.mean()}

            return q.descend(loss, experience.optimizer)

        q, report = jax.lax.scan(update, state["q"], jax.random.split(key, self.updates))
        is_time_to_copy = (experience.round + 1) % self.target_every == 0
        return {"q": q.followed(is_time_to_copy)}, report

    def taken_values(self, q: Net, batch: Transitions) -> Array:
        """The values [batch] of the actions that were taken."""
        return (q(batch.obs) * self.spec.action.as_vector(batch.action)).sum(-1)

    def targets(self, q: Net, batch: Transitions) -> Array:
        """What the values [batch] of the actions that were taken are trained towards."""
        next_q = q.target(batch.next_obs)
        selector = q(batch.next_obs) if self.double else next_q
        return double_q_target(batch.reward, batch.extras["discount"], next_q, selector)
