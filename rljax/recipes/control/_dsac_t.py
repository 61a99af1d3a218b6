"""Distributional soft actor-critic with three refinements."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient
from ml_collections import ConfigDict

from rljax.control.agent import Net, Report, together, within
from rljax.control.networks.distributions import Gaussian
from rljax.control.replay import Experience
from rljax.errors import require
from rljax.recipes.control._sac import SAC
from rljax.types import State, Transitions


@dataclasses.dataclass(frozen=True, kw_only=True)
class DSACT(SAC):
    """Duan et al. 2023, "DSAC-T", arXiv:2310.05858. Each critic gives the mean and the deviation of the return.

    The critics' loss is that of the authors' code, which has Huber errors and bounded weights where the paper has
    neither. Unlike there, the weight of the entropy starts at 1 and is trained as in `SAC`.

    Attributes:
      updates: of the critics in each round, for one of the actor and the target networks.
      alpha_scale: of the learning rate, for the weight of the entropy.
    """

    updates: int = 2
    alpha_scale: float = within(3.0, 0)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        require(self.subset == self.critics, "DSAC-T takes the least of all its critics, so subset must equal critics.")

    def init(self, key: Array, returns: Array) -> State:
        state = super().init(key, returns)
        actor = dataclasses.replace(state["actor"], delayed=state["actor"].params)
        critic = self.critic(jax.random.fold_in(key, 2), outputs=2)
        return state | {"actor": actor, "critic": critic, "spread": jnp.zeros(self.critics)}

    def learn(self, state: State, experience: Experience, key: Array) -> tuple[State, Report]:
        def update(state: State, keys: Array) -> tuple[State, Any]:
            batch = self.sample(experience, keys[0])
            targets = self.both_targets(state, batch, keys[1])

            def loss(critic: Net) -> tuple[Array, Report]:
                q, deviation = _split(critic(batch.obs, batch.action))
                mean = stop_gradient(deviation.mean(1))
                old = state["spread"]
                spread = jnp.where(old > 0, old + self.polyak * (mean - old), mean)
                return critic_loss(q, deviation, *targets, spread[:, None]), {"q": q.mean(), "spread": spread}

            critic, report = state["critic"].descend(loss, experience.optimizer)
            return state | {"critic": critic, "spread": report["spread"]}, (report, batch.obs)

        keys = jax.random.split(key, (self.updates + 1, 2))
        state, (report, obs) = jax.lax.scan(update, state, keys[1:])
        state, reports = self.improve(state, obs[-1], experience, keys[0, 0], self.alpha_scale)
        state |= {name: state[name].followed(self.polyak) for name in ("actor", "critic")}
        return state, together(critic=report, **reports)

    def both_targets(self, state: State, batch: Transitions, key: Array) -> tuple[Array, Array]:
        """The expected return and a drawn one, both from the target critic with the lesser mean."""
        keys = jax.random.split(key)
        action, logprob = Gaussian.of(state["actor"].target(batch.next_obs)).squashed(keys[0])
        q, deviation = _split(state["critic"].target(batch.next_obs, action))
        deviation = jnp.take_along_axis(deviation, q.argmin(0)[None], 0)[0]
        expected = batch.reward + batch.extras["discount"] * (q.min(0) - jnp.exp(state["log_alpha"]()) * logprob)
        noise = jnp.clip(jax.random.normal(keys[1], expected.shape), -3, 3)
        return expected, expected + batch.extras["discount"] * deviation * noise


def critic_loss(q: Any, deviation: Any, expected: Array, drawn: Array, spread: Array) -> Array:
    """For [critics, N]. `spread` is each critic's running mean of `deviation`."""
    fixed = stop_gradient(deviation)
    miss = stop_gradient(jnp.clip(drawn - q, -3 * spread, 3 * spread))
    weights = jnp.clip(spread**2 / (fixed**2 + 0.1), 0.1, 10)
    slope = (fixed**2 - optax.huber_loss(miss, delta=50)) / (fixed + 0.1)
    return (weights * (optax.huber_loss(q - expected, delta=50) + deviation * slope)).mean(1).sum()


def _split(outputs: Array) -> tuple[Array, Array]:
    return outputs[..., 0], jax.nn.softplus(outputs[..., 1])
