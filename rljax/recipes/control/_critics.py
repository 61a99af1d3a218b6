"""Reading an ensemble of critics, and the base class of the methods whose critics value whole chunks."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax.control import (
    AgentState,
    Denoising,
    Experience,
    Net,
    Replay,
    Replaying,
    Report,
    Transitions,
    Tree,
    merge_reports,
    within,
)
from rljax.control.networks import Ensemble
from rljax.errors import require
from rljax.losses.control import squared_td_error


def repeated(obs: Tree, count: int) -> Tree:
    """Observations [N] as [N, count]."""
    return jax.tree.map(lambda array: array[:, None].repeat(count, 1), obs)


def q_of_each(critic: Net, obs: Tree, actions: Array) -> Array:
    """The values [critics, N, M] of M actions or chunks [N, M, ...] at each of N observations."""
    return critic(repeated(obs, actions.shape[1]), actions)[..., 0]


def least_of_subset(q: Array, key: Array, subset: int) -> Array:
    """The least [...] of `subset` random critics' values, from those of all [critics, ...], as in REDQ."""
    if subset < len(q):
        q = jax.random.permutation(key, q)[:subset]
    return q.min(0)


def critic_rounds_warnings(critic_rounds: int, rounds: int) -> list[str]:
    """The warning, if one is due, for an agent whose policy waits for `critic_rounds` in a run of `rounds`."""
    if critic_rounds < rounds:
        return []
    return [
        f"This run has {rounds:,} rounds, and recipe.agent.critic_rounds is {critic_rounds:,}, so the policy never "
        "learns. Lower that, or raise steps."
    ]


def best_of(candidates: Array, values: Array) -> Array:
    """Of each row's `candidates` [N, M, ...], the one with the most of `values` [N, M]."""
    return candidates[jnp.arange(len(values)), values.argmax(1)]


def mean_of_whole(losses: Array, batch: Transitions) -> Array:
    """The mean of `losses` [..., N] over the chunks that are whole, summed over any critics."""
    is_whole = batch.extras["whole"]
    return jnp.where(is_whole, losses, 0).sum() / jnp.maximum(is_whole.sum(), 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChunkCritics(Denoising, Replaying):
    """An agent with a denoising policy, and critics of an observation and a chunk. Its batches are of chunks.

    A subclass has `act`, `targets` and `improve`. Any run of consecutive actions serves as a chunk. One that a time
    limit or the buffer's end cuts short is imitated, but teaches the critics nothing. One that a true end cuts
    short repeats its last action, and a critic may learn that such repeats mean the end.

    Attributes:
      updates: how often the critics are updated in each round. The policy is updated once.
      critics: how many there are.
      subset: a pessimistic value is the least of this many random critics.
      layer_norm: whether the critics have it.
      polyak: the share of the way that the target critics move after each update.
    """

    warmup: int = 1000
    executed: int = dataclasses.field(default=0, init=False)  # not settings here
    n_steps: int = dataclasses.field(default=1, init=False)
    updates: int = within(1, 1)
    critics: int = within(10, 1)
    subset: int = within(2, 1)
    layer_norm: bool = True
    polyak: float = within(0.005, 0, 1)

    needs_data = True

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        require(self.subset <= self.critics, "recipe.agent.subset must be at most recipe.agent.critics.")

    def from_base(self) -> dict[str, str]:
        return {"actor": "actor"}

    def init(self, key: Array, returns: Array) -> AgentState:
        actor_key, critic_key = jax.random.split(key)
        return {"actor": self.policy_net(actor_key), "critic": self.critic(critic_key)}

    def critic(self, key: Array) -> Net:
        """All the critics as one net, from observations and chunks [N] to [critics, N, 1]."""
        critics = Ensemble(self.mlp(1, layer_norm=self.layer_norm), self.critics)
        return Net.of(critics, key, self.obs, jnp.zeros((1, *self.chunk_shape)), target=True)

    def least(self, q: Array, key: Array) -> Array:
        """The least [...] of `subset` random critics' values, from those of all [critics, ...]."""
        return least_of_subset(q, key, self.subset)

    def drawn(self, experience: Experience, source: Replay | None, key: Array, count: int) -> Transitions:
        return experience.chunks(source, key, count, self.model.chunk)

    def learn(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        def update(state: AgentState, keys: Array) -> tuple[AgentState, dict[str, Report]]:
            return self.update_critics(state, self.sample(experience, keys[0]), experience, keys[1])

        keys = jax.random.split(key, (self.updates + 1, 2))
        state, critic_reports = jax.lax.scan(update, state, keys[1:])
        state, reports = self.improve(state, self.sample(experience, keys[0, 0]), experience, keys[0, 1])
        return state, merge_reports(**critic_reports, **reports)

    def update_critics(
        self, state: AgentState, batch: Transitions, experience: Experience, key: Array
    ) -> tuple[AgentState, dict[str, Report]]:
        """Updates the critics once. It returns a report for each net that it has updated."""
        targets = self.targets(state, batch, key)

        def loss(critic: Net) -> tuple[Array, Report]:
            q = critic(batch.obs, batch.action)[..., 0]
            return mean_of_whole(squared_td_error(q, targets), batch), {"q": q.mean()}

        critic, report = state["critic"].descend(loss, experience.optimizer)
        return state | {"critic": critic.followed(self.polyak)}, {"critic": report}

    def targets(self, state: AgentState, batch: Transitions, key: Array) -> Array:
        """What the critics' values [batch] are trained towards."""
        raise NotImplementedError

    def improve(
        self, state: AgentState, batch: Transitions, experience: Experience, key: Array
    ) -> tuple[AgentState, dict[str, Report]]:
        """Updates the policy once. It returns a report for each net that it has updated."""
        raise NotImplementedError
