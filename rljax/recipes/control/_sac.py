"""Soft actor-critic."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.advantages.control import soft_q_target
from rljax.control import AgentState, Experience, Net, Replaying, Report, Seen, Transitions, Tree, merge_reports, within
from rljax.control.keys import spare_key
from rljax.control.networks import Ensemble, Gaussian, Scalar
from rljax.errors import require
from rljax.losses.control import sac_actor, sac_temperature, squared_td_error
from rljax.recipes.control._critics import least_of_subset


@dataclasses.dataclass(frozen=True, kw_only=True)
class SAC(Replaying):
    """Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", arXiv:1812.05905.

    Its log-probabilities are of actions scaled to [-1, 1]. With `data.path`, recorded episodes fill a share of each
    batch. `demonstrations.RLPD` has the settings that make the most of those.

    Attributes:
      updates: how often the critics are updated in each round. The actor is updated once.
      critics: how many there are.
      subset: a target takes the least of this many random critics. If that is not all, the actor follows their mean.
      layer_norm: whether the critics have it.
      polyak: the share of the way that the target critics move after each update.
      entropy_scale: the entropy aimed at is minus this for each of an action's numbers.
    """

    updates: int = within(1, 1)
    critics: int = within(2, 1)
    subset: int = within(2, 1)
    layer_norm: bool = False
    polyak: float = within(0.005, 0, 1)
    entropy_scale: float = within(1.0, 0)

    action_kinds = ("continuous",)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        require(self.subset <= self.critics, "recipe.agent.subset must be at most recipe.agent.critics.")

    def init(self, key: Array, returns: Array) -> AgentState:
        actor_key, critic_key = jax.random.split(key)
        actor = Net.of(self.mlp(2 * self.spec.actions, gain=0.01), actor_key, self.obs)
        return {"actor": actor, "critic": self.critic(critic_key), "log_alpha": Net.of(Scalar(), key)}

    def critic(self, key: Array, outputs: int = 1) -> Net:
        """All the critics as one net, from observations and actions [N] to [critics, N, outputs]."""
        critics = Ensemble(self.mlp(outputs, layer_norm=self.layer_norm), self.critics)
        return Net.of(critics, key, self.obs, self.action, target=True)

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        policy = Gaussian.from_outputs(state["actor"](seen.obs))
        if not explore:
            return jnp.tanh(policy.mean), memory, {}
        random = jax.random.uniform(key, policy.mean.shape, minval=-1)
        sampled, _ = policy.squashed(key)
        return jnp.where(seen.env_steps < self.warmup, random, sampled), memory, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        def update_critic(critic: Net, keys: Array) -> tuple[Net, tuple[Report, Transitions]]:
            batch_key, target_key = keys
            batch = self.sample(experience, batch_key)
            targets = self.targets(state, critic, batch, target_key)

            def loss(critic: Net) -> tuple[Array, Report]:
                return self.critic_loss(state, critic, batch, targets, spare_key(target_key))

            critic, report = critic.descend(loss, experience.optimizer)
            return critic.followed(self.polyak), (report, batch)

        keys = jax.random.split(key, (self.updates + 1, 2))
        critic, outputs = jax.lax.scan(update_critic, state["critic"], keys[1:])
        critic_report, batches = outputs
        last_obs = jax.tree.map(lambda array: array[-1], batches.obs)
        state, reports = self.improve(state | {"critic": critic}, last_obs, experience, keys[0, 0])
        return state, merge_reports(critic=critic_report, **reports)

    def targets(self, state: AgentState, critic: Net, batch: Transitions, key: Array) -> Array:
        """What the critics' values [batch] are trained towards."""
        action_key, subset_key = jax.random.split(key)
        action, logprobs = Gaussian.from_outputs(state["actor"](batch.next_obs)).squashed(action_key)
        next_q = self.least(critic.target(batch.next_obs, action)[..., 0], subset_key)
        return soft_q_target(batch.reward, batch.extras["discount"], next_q, logprobs, self._target_alpha(state))

    def _target_alpha(self, state: AgentState) -> Array | float:
        """The weight of the next action's entropy in the critics' targets."""
        return self.alpha(state)

    def critic_loss(
        self, state: AgentState, critic: Net, batch: Transitions, targets: Array, key: Array
    ) -> tuple[Array, Report]:
        """The sum of the critics' losses."""
        q = critic(batch.obs, batch.action)[..., 0]
        return squared_td_error(q, targets).mean(1).sum(), {"q": q.mean()}

    def least(self, q: Array, key: Array) -> Array:
        """The least [N] of `subset` random critics' values, from those of all [critics, N]."""
        return least_of_subset(q, key, self.subset)

    def alpha(self, state: AgentState) -> Array:
        """The temperature, which is the weight of the entropy."""
        return jnp.exp(state["log_alpha"]())

    def improve(
        self, state: AgentState, obs: Tree, experience: Experience, key: Array, alpha_scale: float = 1.0
    ) -> tuple[AgentState, dict[str, Report]]:
        """Updates the actor on `obs`, and then the temperature, at `alpha_scale` times the learning rate."""

        def actor_loss(actor: Net) -> tuple[Array, Report]:
            action, logprobs = Gaussian.from_outputs(actor(obs)).squashed(key)
            each_q = state["critic"](obs, action)[..., 0]
            q = each_q.min(0) if self.subset == self.critics else each_q.mean(0)
            return sac_actor(logprobs, q, self.alpha(state)).mean(), {"entropy": -logprobs.mean()}

        actor, actor_report = state["actor"].descend(actor_loss, experience.optimizer)

        def alpha_loss(log_alpha: Net) -> tuple[Array, Report]:
            alpha = jnp.exp(log_alpha())
            target_entropy = -self.entropy_scale * self.spec.actions
            return sac_temperature(alpha, actor_report["entropy"], target_entropy=target_entropy), {"alpha": alpha}

        log_alpha, alpha_report = state["log_alpha"].descend(alpha_loss, experience.optimizer, alpha_scale)
        return state | {"actor": actor, "log_alpha": log_alpha}, {"actor": actor_report, "alpha": alpha_report}
