"""Action-level off-policy evaluation."""

import dataclasses

import jax
from jax import Array

from rljax.advantages.control import advantage_weights, td_target
from rljax.control import AgentState, Experience, Net, Report, Seen, Transitions, Tree, within
from rljax.recipes.control._critics import ChunkCritics, q_of_each


@dataclasses.dataclass(frozen=True, kw_only=True)
class ALOE(ChunkCritics):
    """Yang et al. 2026, "ALOE: Action-Level Off-Policy Evaluation for Vision-Language-Action Model Post-Training".

    arXiv:2602.12691. Critics of chunks bootstrap from the present policy's next chunk, so they judge that policy
    whoever acted. A flow policy, which starts from a `diffusion_bc` run, imitates each chunk by its advantage under
    the least of the critics.

    It is written from the paper's abstract, so the form of the weights and all defaults are rljax's. Nobody intervenes
    while it plays: give episodes with interventions as `data.path`.

    Attributes:
      samples: an observation's value is the mean over so many of the policy's chunks.
      beta: a chunk is imitated with the weight `exp(beta * advantage)`.
      most_weight: the largest weight.
    """

    critics: int = 5
    subset: int = dataclasses.field(default=1, init=False)  # not a setting here: it takes the least of all
    samples: int = within(4, 1)
    beta: float = within(3.0, 0)
    most_weight: float = within(20.0, 1)

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        action, plan = self.follow(memory, seen.first, lambda: self.proposals(state["actor"], seen.obs, key)[:, 0])
        return action, plan, {}

    def targets(self, state: AgentState, batch: Transitions, key: Array) -> Array:
        chunks = self.proposals(state["actor"], batch.next_obs, key)[:, 0]
        next_q = state["critic"].target(batch.next_obs, chunks)[..., 0].min(0)
        return td_target(batch.reward, batch.extras["discount"], next_q)

    def weights(self, state: AgentState, batch: Transitions, key: Array) -> Array:
        """How much [batch] each chunk is imitated."""
        q = state["critic"](batch.obs, batch.action)[..., 0].min(0)
        chunks = self.proposals(state["actor"], batch.obs, key, self.samples)
        values = q_of_each(state["critic"], batch.obs, chunks).min(0).mean(1)
        return advantage_weights(q, values, beta=self.beta, most=self.most_weight)

    def improve(
        self, state: AgentState, batch: Transitions, experience: Experience, key: Array
    ) -> tuple[AgentState, dict[str, Report]]:
        weights_key, noise_key = jax.random.split(key)
        weights = self.weights(state, batch, weights_key)

        def loss(actor: Net) -> tuple[Array, Report]:
            errors = self.denoising_loss(actor, batch.obs, batch.action, noise_key)
            return (weights * errors).mean(), {"weight": weights.mean()}

        actor, report = state["actor"].descend(loss, experience.optimizer)
        return state | {"actor": actor}, {"actor": report}
