"""Starting early episodes from the states of a teacher's."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from rljax.control import AgentState, Replay, within
from rljax.control.restarts import Progress, Restart, Restarting

_SNAPSHOTS = 4096  # that an agent keeps, as slots of the recorded episodes; a step of a small cluster has several
_LLOYD_STEPS = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Snapshots(Restarting):
    """Zhao et al. 2024, "Snapshot Reinforcement Learning: Leveraging Prior Trajectories for Efficiency" (S3RL).

    arXiv:2403.00673. Early in training, each episode starts from a state of the episodes in `data.path`, and is cut
    short. Those states are clustered by their value, and each cluster is drawn from equally often. An agent with a
    replay buffer also learns from the episodes themselves, unless `recipe.agent.data_share` is 0, as in the paper.

    A state's value is the discounted return that followed it, where the authors ask the teacher's critic. A state keeps
    its clock, so the environment's time limit may come before the cut-off. When the early phase ends, the episodes
    under way go on, where the authors reset them.

    Attributes:
      until: the environment steps of the early phase. Set it to about a tenth of the run, as the authors do.
      cutoff: the most steps of an episode in that phase.
      clusters: of k-means. With 1, every recorded step is as likely.
    """

    until: int = within(100_000, 0)
    cutoff: int = within(100, 1)
    clusters: int = within(6, 1)

    needs_data = True
    not_inherited = ("slots",)

    def _length_warnings(self, rounds: int, env_steps: int) -> list[str]:
        if self.until < env_steps:
            return []
        return [
            f"This run has {env_steps:,} environment steps, and starts episodes from snapshots for {self.until:,}, so "
            "the agent never trains on whole episodes. Set the wrapper's `until` to about a tenth of the run."
        ]

    def init(self, key: Array, returns: Array) -> AgentState:
        return super().init(key, returns) | {"slots": jnp.zeros(_SNAPSHOTS, int)}

    def with_data(self, state: AgentState, data: Replay) -> AgentState:
        values = _discounted_returns(data.steps.reward[0], data.steps.ended[0], self.gamma)
        slots = _evenly_by_cluster(_k_means(values, self.clusters), self.clusters, _SNAPSHOTS)
        return super().with_data(state, data) | {"slots": slots}

    def restart(self, state: AgentState, data: Replay | None, progress: Progress, key: Array) -> Restart:
        assert data is not None
        is_over = progress.ended | (progress.length >= self.cutoff)
        slots = jax.random.choice(key, state["slots"], is_over.shape)
        return Restart.recorded(is_over & (progress.env_steps < self.until), data, slots)


def _discounted_returns(rewards: Array, ended: Array, gamma: float) -> Array:
    """From each of [N] steps to the end of its episode."""

    def add(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, is_last = step
        total = reward + jnp.where(is_last, 0, gamma * later)
        return total, total

    return jax.lax.scan(add, jnp.zeros(()), (rewards, ended), reverse=True)[1]


def _k_means(values: Array, clusters: int) -> Array:
    """The cluster [N] of each number, by Lloyd's algorithm from evenly spaced centres. A cluster may stay empty."""

    def nearest(centres: Array) -> Array:
        return jnp.abs(values[:, None] - centres).argmin(1)

    def move(_: Array, centres: Array) -> Array:
        is_member = nearest(centres)[:, None] == jnp.arange(clusters)
        sizes = is_member.sum(0)
        return jnp.where(sizes > 0, (is_member * values[:, None]).sum(0) / jnp.maximum(sizes, 1), centres)

    return nearest(jax.lax.fori_loop(0, _LLOYD_STEPS, move, jnp.linspace(values.min(), values.max(), clusters)))


def _evenly_by_cluster(labels: Array, clusters: int, count: int) -> Array:
    """[count] places in `labels` [N]: as many from each cluster that has members, and evenly spread over those."""
    sizes = jnp.bincount(labels, length=clusters)
    ends = jnp.cumsum(1 / sizes[labels])
    # Equal strides could fall into step with the episodes' length, and find only a few moments of each.
    offsets = jax.random.uniform(jax.random.key(0), (count,))
    return jnp.searchsorted(ends, (jnp.arange(count) + offsets) / count * ends[-1])
