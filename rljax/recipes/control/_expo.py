"""Expressive policy optimisation."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.control import td_target
from rljax.control import AgentState, Experience, Net, Report, Seen, Transitions, Tree, within
from rljax.control.networks import Gaussian, Scalar
from rljax.losses.control import sac_actor, sac_temperature
from rljax.recipes.control._critics import ChunkCritics, best_of, q_of_each, repeated


@dataclasses.dataclass(frozen=True, kw_only=True)
class EXPO(ChunkCritics):
    """Dong et al. 2025, "EXPO: Stable Reinforcement Learning with Expressive Policies", arXiv:2507.07986.

    The diffusion policy only imitates the buffer and the data. A small Gaussian policy edits its samples towards more
    Q, and both acting and the critics' targets take the best of the samples and their edits.

    Departures: an edited action is clipped to its bounds, and the noise has a cosine schedule. The entropy is that of
    an edit before it is scaled by `reach`. That is an option of the authors' code; under their default, the entropy
    that is aimed at cannot be reached with a small `reach`, and its weight grows without end.

    Attributes:
      pretrained: whether the diffusion policy starts from a `diffusion_bc` run, `needs.base`.
      samples: how many it proposes. Each is also edited.
      reach: the most that an edit moves each number.
      entropy_scale: the entropy aimed at is minus this for each of a chunk's numbers.
      actor_polyak: the share of the way that the acting copy of the diffusion policy moves after each update.
    """

    updates: int = 20
    pretrained: bool = True
    samples: int = within(8, 1)
    reach: float = within(0.05, 0)
    entropy_scale: float = within(0.5, 0)
    actor_polyak: float = within(0.001, 0, 1)

    def from_base(self) -> dict[str, str]:
        return super().from_base() if self.pretrained else {}

    def init(self, key: Array, returns: Array) -> AgentState:
        actor_key, editor_key, critic_key = jax.random.split(key, 3)
        chunk = jnp.zeros((1, *self.chunk_shape))
        return {
            "actor": self.policy_net(actor_key, target=True),
            "editor": Net.of(self.mlp(2 * chunk.size, gain=0.01), editor_key, self.obs, chunk),
            "critic": self.critic(critic_key),
            "log_alpha": Net.of(Scalar(), key),
        }

    def edited(self, editor: Net, obs: Tree, chunks: Array, key: Array) -> tuple[Array, Array]:
        """An edit of each of `chunks` [..., chunk, A], and its log-probability [...]."""
        change, logprobs = Gaussian.from_outputs(editor(obs, chunks)).squashed(key)
        return jnp.clip(chunks + self.reach * change.reshape(chunks.shape), -1, 1), logprobs

    def best(self, state: AgentState, actor: Net, obs: Tree, key: Array) -> Array:
        """The chunks [N, chunk, A] that the target critics prefer, among the samples of `actor` and their edits."""
        sample_key, edit_key, subset_key = jax.random.split(key, 3)
        plain = self.proposals(actor, obs, sample_key, self.samples)
        edits, _ = self.edited(state["editor"], repeated(obs, self.samples), plain, edit_key)
        candidates = jnp.concatenate([plain, edits], 1)
        return best_of(candidates, self.least(q_of_each(state["critic"].target, obs, candidates), subset_key))

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        action, plan = self.follow(memory, seen.first, lambda: self.best(state, state["actor"].target, seen.obs, key))
        return action, plan, {}

    def targets(self, state: AgentState, batch: Transitions, key: Array) -> Array:
        best_key, subset_key = jax.random.split(key)
        chunks = self.best(state, state["actor"], batch.next_obs, best_key)
        next_q = self.least(state["critic"].target(batch.next_obs, chunks)[..., 0], subset_key)
        return td_target(batch.reward, batch.extras["discount"], next_q)

    def improve(
        self, state: AgentState, batch: Transitions, experience: Experience, key: Array
    ) -> tuple[AgentState, dict[str, Report]]:
        noise_key, edit_key = jax.random.split(key)

        def actor_loss(actor: Net) -> tuple[Array, Report]:
            return self.denoising_loss(actor, batch.obs, batch.action, noise_key).mean(), {}

        def editor_loss(editor: Net) -> tuple[Array, Report]:
            chunks, logprobs = self.edited(editor, batch.obs, jnp.asarray(batch.action), edit_key)
            q = state["critic"](batch.obs, chunks)[..., 0].mean(0)
            return sac_actor(logprobs, q, jnp.exp(state["log_alpha"]())).mean(), {"entropy": -logprobs.mean()}

        actor, actor_report = state["actor"].descend(actor_loss, experience.optimizer)
        editor, editor_report = state["editor"].descend(editor_loss, experience.optimizer)

        def alpha_loss(log_alpha: Net) -> tuple[Array, Report]:
            alpha = jnp.exp(log_alpha())
            target_entropy = -self.entropy_scale * self.model.chunk * self.spec.actions
            return sac_temperature(alpha, editor_report["entropy"], target_entropy=target_entropy), {"alpha": alpha}

        log_alpha, alpha_report = state["log_alpha"].descend(alpha_loss, experience.optimizer)
        state = state | {"actor": actor.followed(self.actor_polyak), "editor": editor, "log_alpha": log_alpha}
        return state, {"actor": actor_report, "editor": editor_report, "alpha": alpha_report}
