"""Implicit Q-learning."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.control.agent import Net, Report, together, within
from rljax.control.networks.small import Ensemble
from rljax.control.replay import Experience
from rljax.recipes.control._bc import BC
from rljax.types import State, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQL(BC):
    """Kostrikov et al. 2021, "Offline Reinforcement Learning with Implicit Q-Learning", arXiv:2110.06169.

    The learning rate's schedule holds for all three networks, where the authors decay only the actor's.

    Attributes:
      expectile: of Q that V learns.
      beta: an action is cloned with the weight `exp(beta * advantage)`, up to 100.
    """

    expectile: float = within(0.7, 0, 1)
    beta: float = within(3.0, 0)
    polyak: float = within(0.005, 0, 1)
    layer_norm: bool = False

    def init(self, key: Array, returns: Array) -> State:
        keys = jax.random.split(key, 3)
        body = self.mlp(1, layer_norm=self.layer_norm)
        critic = Net.of(Ensemble(body, 2), keys[0], self.obs, self.action, target=True)
        return super().init(keys[2], returns) | {"critic": critic, "value": Net.of(body, keys[1], self.obs)}

    def learn(self, state: State, experience: Experience, key: Array) -> tuple[State, Report]:
        batch = self.sample(experience, key)
        optimizer = experience.optimizer
        inputs = batch.obs, jax.nn.one_hot(batch.action, self.spec.actions) if self.spec.discrete else batch.action
        q = state["critic"].target(*inputs)[..., 0].min(0)

        value, valued = state["value"].descend(lambda v: (self.value_loss(q - v(batch.obs)[:, 0]), {}), optimizer)
        weights = jnp.minimum(jnp.exp(self.beta * (q - value(batch.obs)[:, 0])), 100)
        actor, acted = self.imitate(state["actor"], batch, weights, experience)
        later = value(batch.next_obs)[:, 0]
        critic, judged = state["critic"].descend(
            lambda critic: (self.critic_loss(critic(*inputs)[..., 0], batch, later), {"q": q.mean()}), optimizer
        )
        state = {"actor": actor, "critic": critic.followed(self.polyak), "value": value}
        return state, together(value=valued, actor=acted, critic=judged)

    def sample(self, experience: Experience, key: Array) -> Transitions:
        return experience.sample(experience.data, key, self.batch)

    def value_loss(self, advantages: Any) -> Array:
        return (jnp.where(advantages > 0, self.expectile, 1 - self.expectile) * advantages**2).mean()

    def critic_loss(self, q: Any, batch: Transitions, next_values: Array) -> Array:
        """For `q` [2, N]."""
        return jnp.square(q - batch.reward - batch.extras["discount"] * next_values).mean(1).sum()
