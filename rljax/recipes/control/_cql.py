"""Conservative Q-learning, and its calibrated form for fine-tuning."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.advantages.control import td_target
from rljax.control import AgentState, Experience, Net, Replay, Report, Seen, Transitions, Tree, within
from rljax.control.networks import Gaussian
from rljax.errors import require
from rljax.losses.control import conservative_penalty
from rljax.recipes.control._critics import q_of_each
from rljax.recipes.control._sac import SAC


@dataclasses.dataclass(frozen=True, kw_only=True)
class CQL(SAC):
    """Kumar et al. 2020, "Conservative Q-Learning for Offline Reinforcement Learning", arXiv:2006.04779.

    It is `SAC` with a penalty on the values of actions that the data lack, and no entropy in the targets. The
    penalty's weight is fixed, where the authors can also tune it by a Lagrange multiplier, and the actor does not begin
    by cloning. `max_backup` takes the most of the critics' least, as Cal-QL's code does.

    Attributes:
      finetune: makes it learn offline in a run of its own, `needs.base`, and then go on in the environment.
      penalty: the weight of the penalty.
      samples: the penalty takes so many uniform actions, and as many of the policy's at each of the two observations.
      temperature: of the penalty's soft maximum.
      max_backup: a target takes the best of `samples` next actions, and not one.
      actor_scale: multiplies the learning rate of the actor and the entropy's weight.
      reward_scale: multiplies the rewards that it learns from. The penalty swamps small ones.
      reward_bias: is then added to them.
    """

    warmup: int = 1000
    finetune: bool = False
    penalty: float = within(5.0, 0)
    samples: int = within(10, 1)
    temperature: float = within(1.0, 1e-6)
    max_backup: bool = False
    actor_scale: float = within(1 / 3, 0)
    reward_scale: float = within(1.0, 0)
    reward_bias: float = within(0.0)

    needs_data = True

    @property
    def online(self) -> bool:  # type: ignore[override]
        """Whether it acts while it trains."""
        return self.finetune

    def from_base(self) -> dict[str, str]:
        return {name: name for name in ("actor", "critic", "log_alpha") if self.finetune}

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        policy = Gaussian.from_outputs(state["actor"](seen.obs))  # trained already, so the warm-up uses it too
        return jnp.tanh(policy.sample(key) if explore else policy.mean), memory, {}

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        def rescaled(steps: Transitions) -> Transitions:
            return steps._replace(reward=self.reward_scale * steps.reward + self.reward_bias)

        return super().learn(state, experience.relabelled(rescaled), key)

    def drawn_actions(self, actor: Net, obs: Tree, key: Array, count: int) -> tuple[Array, Array]:
        """The policy's actions [N, count, A], and their log-probabilities [N, count]."""
        return Gaussian.from_outputs(actor(obs)[:, None].repeat(count, 1)).squashed(key)

    def targets(self, state: AgentState, critic: Net, batch: Transitions, key: Array) -> Array:
        action_key, subset_key = jax.random.split(key)
        count = self.samples if self.max_backup else 1
        actions, _ = self.drawn_actions(state["actor"], batch.next_obs, action_key, count)
        next_q = self.least(q_of_each(critic.target, batch.next_obs, actions), subset_key).max(-1)
        return td_target(batch.reward, batch.extras["discount"], next_q)

    def critic_loss(
        self, state: AgentState, critic: Net, batch: Transitions, targets: Array, key: Array
    ) -> tuple[Array, Report]:
        uniform_key, now_key, next_key = jax.random.split(key, 3)
        now, now_logprobs = self.drawn_actions(state["actor"], batch.obs, now_key, self.samples)
        later, later_logprobs = self.drawn_actions(state["actor"], batch.next_obs, next_key, self.samples)
        uniform = jax.random.uniform(uniform_key, now.shape, minval=-1)
        uniform_logprobs = jnp.full_like(now_logprobs, -self.spec.actions * math.log(2))
        q = critic(batch.obs, batch.action)[..., 0]
        policy_q = self.calibrated(q_of_each(critic, batch.obs, jnp.concatenate([now, later], 1)), batch)
        sampled_q = jnp.concatenate([q_of_each(critic, batch.obs, uniform), policy_q], -1)
        logprobs = jnp.concatenate([uniform_logprobs, now_logprobs, later_logprobs], 1)
        gaps = conservative_penalty(q, sampled_q, logprobs, temperature=self.temperature)
        loss, report = super().critic_loss(state, critic, batch, targets, key)
        return loss + self.penalty * gaps.mean(1).sum(), report | {"penalty": gaps.mean()}

    def calibrated(self, policy_q: Array, batch: Transitions) -> Array:
        """What the penalty takes for the values [critics, N, M] of the policy's actions. Here, those themselves."""
        return policy_q

    def improve(
        self, state: AgentState, obs: Tree, experience: Experience, key: Array, alpha_scale: float = 1.0
    ) -> tuple[AgentState, dict[str, Report]]:
        slower = dataclasses.replace(experience, optimizer=experience.optimizer.scaled(self.actor_scale))
        return super().improve(state, obs, slower, key, alpha_scale)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalQL(CQL):
    """Nakamoto et al. 2023, "Cal-QL: Calibrated Offline RL Pre-Training for Efficient Online Fine-Tuning".

    arXiv:2303.05479. It is `CQL` whose penalty does not push the policy's values below the episode's own return. Where
    an episode does not terminate, its last reward is taken to go on for ever. The authors do that only for sparse
    rewards, and otherwise take nothing to follow.

    Attributes:
      horizon: how many rewards such a return adds up, at most.
    """

    finetune: bool = True
    max_backup: bool = True
    horizon: int = within(500, 1)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        require(self.gamma < 1, "Cal-QL needs a recipe.agent.gamma below 1.")

    def drawn(self, experience: Experience, source: Replay | None, key: Array, count: int) -> Transitions:
        batch = super().drawn(experience, source, key, count)
        return batch._replace(extras=batch.extras | {"return": experience.returns(source, key, count, self.horizon)})

    def calibrated(self, policy_q: Array, batch: Transitions) -> Array:
        """The values [critics, N, M] of the policy's actions, raised to at least the return."""
        return jnp.maximum(policy_q, batch.extras["return"][:, None])
