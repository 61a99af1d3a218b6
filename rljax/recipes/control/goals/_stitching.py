"""Goal-conditioned cloning with temporal data augmentation, which joins episodes where they meet."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from rljax.control import AgentState, Replay, Tree, within
from rljax.control.goals import Futures, achieved_goal, rules_of
from rljax.control.rows import where_rows
from rljax.recipes.control.goals._gcbc import GCBC

_CLUSTERED = 10_000  # the most states that k-means is run on
_ITERATIONS = 25


def _nearest(centres: Array, points: Array) -> Array:
    """The cluster [N] of each of `points` [N, D]."""
    return jnp.square(points[:, None] - centres).sum(-1).argmin(1)


def _k_means(points: Array, count: int, key: Array) -> Array:
    """The centres [count, D] of `points` [N, D], by Lloyd's algorithm from a random choice of them."""

    def move(_: int, centres: Array) -> Array:
        members = jax.nn.one_hot(_nearest(centres, points), count)
        sizes = members.sum(0)[:, None]
        return jnp.where(sizes > 0, members.T @ points / jnp.maximum(sizes, 1), centres)

    first = jax.random.choice(key, points, (count,), replace=count > len(points))
    return jax.lax.fori_loop(0, _ITERATIONS, move, first)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StitchedGCBC(GCBC):
    """Ghugare et al. 2024, "Closing the Gap between TD Learning and Supervised Learning", arXiv:2401.11237.

    Some goals are only a waypoint. A recorded state in the waypoint's cluster takes its place, and the goal is a later
    state of that one's episode. A cluster that spans a wall joins episodes that never met.

    It clusters achieved goals, as the authors do for their transformer; for their MLP they cluster whole states. The
    other state is drawn from a second batch, and a waypoint whose cluster is not in that batch stays the goal.

    Attributes:
      stitched: the share of the goals that are replaced.
      clusters: how many k-means finds.
    """

    stitched: float = within(0.5, 0, 1)
    clusters: int = within(40, 1)

    not_inherited = ("centres",)  # they belong to the data

    def init(self, key: Array, returns: Array) -> AgentState:
        centres = jnp.zeros((self.clusters, self._points(self.obs).size))
        return super().init(key, returns) | {"centres": centres}

    def with_data(self, state: AgentState, data: Replay) -> AgentState:
        points_key, centres_key = jax.random.split(jax.random.key(0))
        count = data.steps.reward.size
        slots = jax.random.choice(points_key, count, (min(count, _CLUSTERED),), replace=False)
        return state | {"centres": _k_means(self._points(data.at(slots).next_obs), self.clusters, centres_key)}

    def goals(self, state: AgentState, futures: Futures, key: Array) -> Array:
        waypoint_key, others_key, partner_key, goal_key, choice_key = jax.random.split(key, 5)
        data = cast(Replay, futures.experience.data)
        ahead = futures.uniform(waypoint_key)
        others = self.futures(futures.experience, others_key, self.batch)
        waypoints = self._points(data.at(futures.steps.extras["slot"], ahead - 1).next_obs)
        meetings = self._points(data.at(others.steps.extras["slot"]).obs)
        meets = _nearest(state["centres"], waypoints)[:, None] == _nearest(state["centres"], meetings)
        # The others are in a random order, so the first match after a random place is any match.
        order = (jnp.arange(self.batch) - jax.random.randint(partner_key, (len(meets), 1), 0, self.batch)) % self.batch
        partners = jnp.where(meets, order, self.batch).argmin(1)
        further = others.goal(jax.random.randint(goal_key, (self.batch,), 0, others.left + 1))[partners]
        is_stitched = meets.any(1) & jax.random.bernoulli(choice_key, self.stitched, ahead.shape)
        return where_rows(is_stitched, further, futures.goal(ahead))

    def _points(self, obs: Tree) -> Array:
        """The achieved goals of N recorded observations as vectors, in the environment's units."""
        goals = rules_of(self.spec, type(self).__name__).newest(achieved_goal(obs))
        return goals.reshape(len(goals), -1).astype(jnp.float32)
