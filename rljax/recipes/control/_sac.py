"""Soft actor-critic."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control.agent import Net, Replaying, Report, Seen, together, within
from rljax.control.networks.distributions import Gaussian
from rljax.control.networks.small import Ensemble, Scalar
from rljax.control.replay import Experience
from rljax.errors import require
from rljax.types import State, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class SAC(Replaying):
    """Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", arXiv:1812.05905.

    With `updates=20`, `critics=10`, `layer_norm`, `entropy_scale=0.5` and `data.path`, it is RLPD (Ball et al. 2023,
    arXiv:2302.02948). Its log-probabilities are of actions scaled to [-1, 1].

    Attributes:
      updates: of the critics in each round, for one of the actor.
      critics: a target takes the least of `subset` random ones. The actor follows their mean, if they are more.
      entropy_scale: the entropy aimed at is minus this for each of an action's numbers.
    """

    updates: int = within(1, 1)
    critics: int = within(2, 1)
    subset: int = within(2, 1)
    layer_norm: bool = False
    polyak: float = within(0.005, 0, 1)
    entropy_scale: float = within(1.0, 0)

    discrete = (False,)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        require(self.subset <= self.critics, "recipe.agent.subset must be at most recipe.agent.critics.")

    def init(self, key: Array, returns: Array) -> State:
        keys = jax.random.split(key)
        actor = Net.of(self.mlp(2 * self.spec.actions, gain=0.01), keys[0], self.obs)
        return {"actor": actor, "critic": self.critic(keys[1]), "log_alpha": Net.of(Scalar(), key)}

    def critic(self, key: Array, outputs: int = 1) -> Net:
        critics = Ensemble(self.mlp(outputs, layer_norm=self.layer_norm), self.critics)
        return Net.of(critics, key, self.obs, self.action, target=True)

    def act(self, state: State, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Array, Any, Report]:
        policy = Gaussian.of(state["actor"](seen.obs))
        if not explore:
            return jnp.tanh(policy.mean), memory, {}
        random = jax.random.uniform(key, policy.mean.shape, minval=-1)
        return jnp.where(seen.env_steps < self.warmup, random, policy.squashed(key)[0]), memory, {}

    def learn(self, state: State, experience: Experience, key: Array) -> tuple[State, Report]:
        def update(critic: Net, keys: Array) -> tuple[Net, Any]:
            batch = self.sample(experience, keys[0])
            targets = self.targets(state, critic, batch, keys[1])

            def loss(critic: Net) -> tuple[Array, Report]:
                q = critic(batch.obs, batch.action)[..., 0]
                return jnp.square(q - targets).mean(1).sum(), {"q": q.mean()}

            critic, report = critic.descend(loss, experience.optimizer)
            return critic.followed(self.polyak), (report, batch.obs)

        keys = jax.random.split(key, (self.updates + 1, 2))
        critic, (report, obs) = jax.lax.scan(update, state["critic"], keys[1:])
        state, reports = self.improve(state | {"critic": critic}, obs[-1], experience, keys[0, 0])
        return state, together(critic=report, **reports)

    def targets(self, state: State, critic: Any, batch: Transitions, key: Array) -> Array:
        keys = jax.random.split(key)
        action, logprob = Gaussian.of(state["actor"](batch.next_obs)).squashed(keys[0])
        later = self.least(critic.target(batch.next_obs, action)[..., 0], keys[1])
        return batch.reward + batch.extras["discount"] * (later - jnp.exp(state["log_alpha"]()) * logprob)

    def least(self, q: Array, key: Array) -> Array:
        return (q if self.subset == self.critics else jax.random.permutation(key, q)[: self.subset]).min(0)

    def improve(
        self, state: State, obs: Array, experience: Experience, key: Array, alpha_scale: float = 1.0
    ) -> tuple[State, dict[str, Report]]:
        """An update of the actor, and of the weight of its entropy."""

        def actor_loss(actor: Net) -> tuple[Array, Report]:
            action, logprob = Gaussian.of(actor(obs)).squashed(key)
            q = state["critic"](obs, action)[..., 0]
            value = q.min(0) if self.subset == self.critics else q.mean(0)
            return (jnp.exp(state["log_alpha"]()) * logprob - value).mean(), {"entropy": -logprob.mean()}

        def alpha_loss(log_alpha: Net) -> tuple[Array, Report]:
            alpha = jnp.exp(log_alpha())
            return alpha * (acted["entropy"] + self.entropy_scale * self.spec.actions), {"alpha": alpha}

        actor, acted = state["actor"].descend(actor_loss, experience.optimizer)
        log_alpha, weighed = state["log_alpha"].descend(alpha_loss, experience.optimizer, alpha_scale)
        return state | {"actor": actor, "log_alpha": log_alpha}, {"actor": acted, "alpha": weighed}
