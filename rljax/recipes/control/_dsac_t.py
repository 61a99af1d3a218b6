"""Distributional soft actor-critic with three refinements."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.advantages.control import dsac_t_targets
from rljax.control import AgentState, Experience, Net, Report, Transitions, merge_reports, within
from rljax.control.networks import Gaussian
from rljax.errors import require
from rljax.losses.control import dsac_t_critic
from rljax.recipes.control._sac import SAC


@dataclasses.dataclass(frozen=True, kw_only=True)
class DSACT(SAC):
    """Duan et al. 2023, "DSAC-T", arXiv:2310.05858. Each critic gives the mean and the deviation of the return.

    The critics' loss is that of the authors' code, which has Huber errors and bounded weights where the paper has
    neither. Unlike there, the temperature starts at 1 and is trained as in `SAC`.

    Attributes:
      updates: how often the critics are updated in each round. The actor and the target networks are updated once.
      alpha_scale: multiplies the learning rate of the temperature.
    """

    updates: int = 2
    alpha_scale: float = within(3.0, 0)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        require(self.subset == self.critics, "DSAC-T takes the least of all its critics, so subset must equal critics.")

    def init(self, key: Array, returns: Array) -> AgentState:
        state = super().init(key, returns)
        actor = dataclasses.replace(state["actor"], delayed=state["actor"].params)  # it has a target network too
        critic = self.critic(jax.random.fold_in(key, 2), outputs=2)
        # "spread" is each critic's running mean of its deviations, and 0 before the first update.
        return state | {"actor": actor, "critic": critic, "spread": jnp.zeros(self.critics)}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        def update_critic(state: AgentState, keys: Array) -> tuple[AgentState, tuple[Report, Transitions]]:
            batch_key, target_key = keys
            batch = self.sample(experience, batch_key)
            expected, drawn = self.both_targets(state, batch, target_key)

            def loss(critic: Net) -> tuple[Array, Report]:
                q, deviations = _mean_and_deviation(critic(batch.obs, batch.action))
                old = state["spread"]
                new = deviations.mean(1)
                spread = jnp.where(old > 0, old + self.polyak * (new - old), new)
                each = dsac_t_critic(q, deviations, expected, drawn, spread)
                return each.mean(1).sum(), {"q": q.mean(), "spread": spread}

            critic, report = state["critic"].descend(loss, experience.optimizer)
            return state | {"critic": critic, "spread": report["spread"]}, (report, batch)

        keys = jax.random.split(key, (self.updates + 1, 2))
        state, outputs = jax.lax.scan(update_critic, state, keys[1:])
        critic_report, batches = outputs
        last_obs = jax.tree.map(lambda array: array[-1], batches.obs)
        state, reports = self.improve(state, last_obs, experience, keys[0, 0], self.alpha_scale)
        state |= {name: state[name].followed(self.polyak) for name in ("actor", "critic")}
        return state, merge_reports(critic=critic_report, **reports)

    def both_targets(self, state: AgentState, batch: Transitions, key: Array) -> tuple[Array, Array]:
        """The expected return [batch] and a drawn one, under the target actor and the target critics."""
        action_key, noise_key = jax.random.split(key)
        action, logprobs = Gaussian.from_outputs(state["actor"].target(batch.next_obs)).squashed(action_key)
        q, deviations = _mean_and_deviation(state["critic"].target(batch.next_obs, action))
        noise = jax.random.normal(noise_key, logprobs.shape)
        return dsac_t_targets(batch.reward, batch.extras["discount"], q, deviations, logprobs, self.alpha(state), noise)


def _mean_and_deviation(outputs: Array) -> tuple[Array, Array]:
    return outputs[..., 0], jax.nn.softplus(outputs[..., 1])
