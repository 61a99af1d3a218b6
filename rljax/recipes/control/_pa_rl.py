"""Policy-agnostic RL."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.advantages.control import climbed_actions, td_target
from rljax.control import AgentState, Experience, Net, Replay, Report, Seen, Transitions, Tree, within
from rljax.errors import require, unknown
from rljax.losses.control import conservative_penalty, expectile_regression, squared_td_error
from rljax.recipes.control._critics import ChunkCritics, best_of, mean_of_whole, q_of_each

_EVALUATIONS = ("iql", "cal_ql")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PARL(ChunkCritics):
    """Mark et al. 2024, "Policy Agnostic RL", arXiv:2412.06685.

    It acts by a search: it keeps the policy's best samples, and moves them up the gradient of the critics' mean. As in
    the authors' code, the policy stays a clone while the critics learn offline. Online, it imitates what is found.

    Departures: the critics regress on a number, and have no bins; the policy is updated in every round, and not
    between epochs; and Cal-QL's penalty trains all the critics. A policy of another class takes a subclass with its own
    `policy_net`, `proposals` and `denoising_loss`.

    Attributes:
      finetune: makes it learn offline in a run of its own, `needs.base`, and then go on in the environment. Without
        it, `needs.base` is the `diffusion_bc` run.
      evaluation: how the critics learn: "iql", or "cal_ql", which searches twice for each transition of a batch.
      samples: how many the policy proposes.
      kept: how many of those climb.
      climbs: the steps of gradient ascent.
      step_size: of those. It suits values in the tens or hundreds, so raise it for smaller ones.
      temperature: what is imitated is drawn by the softmax of Q over this. It too is in the units of Q.
      actor_scale: multiplies the learning rate of the policy.
      expectile: IQL's.
      penalty: Cal-QL's weight.
      horizon: how many rewards Cal-QL's returns add up, at most.
    """

    finetune: bool = True
    evaluation: str = "iql"
    samples: int = within(32, 1)
    kept: int = within(10, 1)
    climbs: int = within(10, 0)
    step_size: float = within(3e-4, 0)
    temperature: float = within(1.0, 1e-6)
    actor_scale: float = within(1 / 6, 0)
    expectile: float = within(0.7, 0, 1)
    penalty: float = within(0.005, 0)
    horizon: int = within(500, 1)

    @property
    def online(self) -> bool:  # type: ignore[override]
        """Whether it acts while it trains."""
        return self.finetune

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        if self.evaluation not in _EVALUATIONS:
            raise unknown("recipe.agent.evaluation", self.evaluation, _EVALUATIONS)
        require(self.kept <= self.samples, "recipe.agent.kept must be at most recipe.agent.samples.")
        require(self.evaluation == "iql" or self.gamma < 1, "Cal-QL needs a recipe.agent.gamma below 1.")

    def from_base(self) -> dict[str, str]:
        if not self.finetune:
            return super().from_base()
        names = ("actor", "critic", "value") if self.evaluation == "iql" else ("actor", "critic")
        return {name: name for name in names}

    def init(self, key: Array, returns: Array) -> AgentState:
        shared_key, value_key = jax.random.split(key)
        state = super().init(shared_key, returns)
        if self.evaluation == "iql":
            state["value"] = Net.of(self.mlp(1, layer_norm=self.layer_norm), value_key, self.obs)
        return state

    def search(self, state: AgentState, obs: Tree, key: Array, recorded: Tree | None = None) -> tuple[Array, Array]:
        """The chunks [N, kept, chunk, A] that are found, and their values. `recorded` replaces the worst one kept."""

        def values(chunks: Array) -> Array:
            return q_of_each(state["critic"], obs, chunks).mean(0)

        proposed = self.proposals(state["actor"], obs, key, self.samples)
        _, places = jax.lax.top_k(values(proposed), self.kept)
        kept = jnp.take_along_axis(proposed, places[..., None, None], 1)
        if recorded is not None:
            kept = kept.at[:, -1].set(recorded)
        return climbed_actions(values, kept, steps=self.climbs, step_size=self.step_size)

    def act(self, state: AgentState, memory: Tree, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        action, plan = self.follow(memory, seen.first, lambda: best_of(*self.search(state, seen.obs, key)))
        return action, plan, {}

    def drawn(self, experience: Experience, source: Replay | None, key: Array, count: int) -> Transitions:
        batch = super().drawn(experience, source, key, count)
        if self.evaluation == "iql":
            return batch
        return batch._replace(extras=batch.extras | {"return": experience.returns(source, key, count, self.horizon)})

    def targets(self, state: AgentState, batch: Transitions, key: Array) -> Array:
        """IQL's."""
        return td_target(batch.reward, batch.extras["discount"], state["value"](batch.next_obs)[:, 0])

    def update_critics(
        self, state: AgentState, batch: Transitions, experience: Experience, key: Array
    ) -> tuple[AgentState, dict[str, Report]]:
        if self.evaluation == "cal_ql":
            return self._update_by_cal_ql(state, batch, experience, key)
        q = self.least(state["critic"].target(batch.obs, batch.action)[..., 0], key)

        def value_loss(value: Net) -> tuple[Array, Report]:
            return mean_of_whole(expectile_regression(q - value(batch.obs)[:, 0], expectile=self.expectile), batch), {}

        value, value_report = state["value"].descend(value_loss, experience.optimizer)
        state, reports = super().update_critics(state | {"value": value}, batch, experience, key)
        return state, reports | {"value": value_report}

    def _update_by_cal_ql(
        self, state: AgentState, batch: Transitions, experience: Experience, key: Array
    ) -> tuple[AgentState, dict[str, Report]]:
        now_key, next_key, uniform_key, subset_key = jax.random.split(key, 4)
        now = best_of(*self.search(state, batch.obs, now_key))
        later = best_of(*self.search(state, batch.next_obs, next_key))
        next_q = self.least(state["critic"].target(batch.next_obs, later)[..., 0], subset_key)
        targets = td_target(batch.reward, batch.extras["discount"], next_q)
        uniform = jax.random.uniform(uniform_key, (len(now), self.kept, *self.chunk_shape), minval=-1)
        chunks = jnp.concatenate([jnp.stack([now, later, jnp.asarray(batch.action)], 1), uniform], 1)
        # A search has no density. As in the authors' code, each one counts as much as all the uniform chunks.
        logprobs = jnp.zeros(chunks.shape[:2]).at[:, :2].set(-math.log(self.kept))

        def loss(critic: Net) -> tuple[Array, Report]:
            sampled_q = q_of_each(critic, batch.obs, chunks)
            q = sampled_q[..., 2]
            searched_q = jnp.maximum(sampled_q[..., :2], batch.extras["return"][:, None])
            gaps = conservative_penalty(q, sampled_q.at[..., :2].set(searched_q), logprobs)
            return mean_of_whole(squared_td_error(q, targets) + self.penalty * gaps, batch), {"q": q.mean()}

        critic, report = state["critic"].descend(loss, experience.optimizer)
        return state | {"critic": critic.followed(self.polyak)}, {"critic": report}

    def improve(
        self, state: AgentState, batch: Transitions, experience: Experience, key: Array
    ) -> tuple[AgentState, dict[str, Report]]:
        if not self.finetune:
            return state, {}
        search_key, choice_key, noise_key = jax.random.split(key, 3)
        found, values = self.search(state, batch.obs, search_key, batch.action)
        chosen = found[jnp.arange(len(found)), jax.random.categorical(choice_key, values / self.temperature)]

        def loss(actor: Net) -> tuple[Array, Report]:
            return self.denoising_loss(actor, batch.obs, chosen, noise_key).mean(), {}

        actor, report = state["actor"].descend(loss, experience.optimizer, self.actor_scale)
        return state | {"actor": actor}, {"actor": report}
