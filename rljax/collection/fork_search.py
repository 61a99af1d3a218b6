"""Best-first search over the forks of episodes."""

import dataclasses
import heapq
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax.collection.fork import Fork
from rljax.collection.forks import Forks
from rljax.config import Stage
from rljax.errors import require

Priority = Callable[[Sequence[Fork]], Sequence[float] | np.ndarray]
Goal = Callable[[Sequence[Fork]], Sequence[bool]]

INPUTS = frozenset({"nodes", "forks"})  # that a priority in a config may ask for, beside other models


def likelihood(nodes: Sequence[Fork], *, depth_power: float = 1.0) -> list[float]:
    """A priority: the sum over a fork's turns of their mean log-probability, over its depth to the `depth_power`.

    This is the priority in the code of BFS-Prover-V2, arXiv:2509.06493. A higher power favours deeper forks.
    """
    totals = [sum(float(turn.logprobs.mean()) for turn in node.path if turn.logprobs.size) for node in nodes]
    return [total / max(node.depth, 1) ** depth_power for total, node in zip(totals, nodes, strict=True)]


def priority_of(
    fn: Callable[..., object] | ConfigDict, forks: Forks, models: Mapping[str, object] | None = None
) -> Priority:
    """Makes a priority of a function, or its config node, that asks by name for `nodes`, `forks` or any of `models`."""
    stage = Stage.of(fn)
    return lambda nodes: stage({**(models or {}), "nodes": nodes, "forks": forks})


@dataclasses.dataclass
class _Search:
    """That of one tree."""

    root: Fork
    queue: list[tuple[float, int, Fork]] = dataclasses.field(default_factory=list)  # a heap; the older wins a tie
    priorities: dict[Fork, float] = dataclasses.field(default_factory=dict)  # of all its forks but the root
    states: set[str | None] = dataclasses.field(default_factory=set)  # their anchors
    result: Fork | None = None

    def add(self, fork: Fork, priority: float, is_queued: bool) -> None:
        self.priorities[fork] = priority
        if is_queued:
            heapq.heappush(self.queue, (-priority, len(self.priorities), fork))

    def best(self) -> Fork:
        """A finished episode if there is one; or else one that can go on, before one that cannot."""

        def merit(fork: Fork) -> tuple[bool, bool, bool, float]:
            priority = self.priorities[fork]
            return priority > -math.inf, fork.finished, not fork.over, priority

        leaves = [fork for fork in self.priorities if not any(child in self.priorities for child in fork.children)]
        return self.result or max(leaves, key=merit, default=self.root)


def best_first(
    forks: Forks,
    priority: Priority = likelihood,
    *,
    budget: int = 16,
    width: int = 4,
    goal: Goal | None = None,
    distinct_states: bool = False,
) -> list[Fork]:
    """Searches each tree by always expanding the fork with the highest priority. Returns each tree's best fork.

    Without a `goal`, a search ends when a finished episode has the highest priority, as in A*. If the budget runs out
    first, the result is the best finished episode, or else the best unfinished one. The trees share each call of the
    sampler, of `priority` and of `goal`.

    Args:
      forks: whose roots the searches start from.
      priority: gives a number to each of some new forks. One that gets -inf or NaN is not expanded.
      budget: the most forks of a tree that are expanded.
      width: the replies that are sampled for each. Those with the same action are played once.
      goal: says of some episodes that are over whether each is what is sought, as `forks.correct` does. The first that
        is ends its search, and no other does.
      distinct_states: expands only the first fork with each `anchor`, which by default is the last observation.
    """
    require(
        min(budget, width) >= 1, f"The budget and the width of a search must be at least 1, not {budget} and {width}."
    )
    searches = [_Search(root, states={root.step.anchor}) for root in forks.roots]
    tips = [root for root in forks.roots if not root.over]
    for expansion in range(1, budget + 1):
        if not tips:
            break
        children = [child for group in forks.expand(tips, width, merge=True, keep=False) for child in group]
        for child, value in zip(children, _priorities(priority, children), strict=True):
            search = searches[child.tree]
            if distinct_states and not child.over and value > -math.inf:
                value = -math.inf if child.step.anchor in search.states else value
                search.states.add(child.step.anchor)
            can_end_it = child.finished and not goal
            search.add(child, value, is_queued=value > -math.inf and (can_end_it or not child.over))
        ended = [child for child in children if child.over]
        if goal and ended:
            for child, is_sought in zip(ended, goal(ended), strict=True):
                if is_sought and not searches[child.tree].result:
                    searches[child.tree].result = child

        going = [searches[tip.tree] for tip in tips]
        tips = []
        spare = []
        for search in going:
            if search.queue and not search.result and search.queue[0][-1].finished:
                search.result = search.queue[0][-1]
            if search.queue and not search.result and expansion < budget:
                tips.append(heapq.heappop(search.queue)[-1])
            else:
                best = search.best()
                spare += [fork for fork in search.priorities if fork is not best]
        forks.release(spare)
    return [search.best() for search in searches]


def _priorities(priority: Priority, nodes: Sequence[Fork]) -> list[float]:
    values = np.asarray(priority(nodes), float)
    require(
        values.shape == (len(nodes),),
        f"A priority must give a number for each of its {len(nodes)} forks, and gave the shape {values.shape}.",
    )
    return np.where(np.isnan(values), -math.inf, values).tolist()
