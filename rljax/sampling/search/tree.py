"""Monte-Carlo tree search over steps, guided by a value."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from rljax.errors import require
from rljax.sampling.search._solutions import Solution
from rljax.sampling.search._strategies import Found, Generate, Score, Scored, best_among, branched


@dataclasses.dataclass(eq=False)
class Node:
    """A solution, or a prefix of one, in a search tree."""

    solution: Solution
    value: float = 0.0  # its score, until its children have had visits
    visits: int = 0
    children: list["Node"] = dataclasses.field(default_factory=list)
    open: bool = True  # a prefix at or below it has yet to be expanded

    def walk(self) -> Iterator["Node"]:
        """This node and all below it, depth first."""
        yield self
        for child in self.children:
            yield from child.walk()


def mcts(
    generate: Generate,
    score: Score,
    starts: Sequence[Solution],
    *,
    budget: int = 16,
    width: int = 4,
    exploration: float = 0.7,
    enough: float = 0.9,
) -> list[Found]:
    """The best whole solution in a tree that is expanded `budget` times, each by `width` steps. Scores lie in [0, 1].

    It selects and backs up as ReST-MCTS* does (Zhang et al. 2024, arXiv:2406.03816). After each expansion, theirs looks
    a few steps on from the best child, and forgets them. Here an iteration dives from the best child to the end, and
    its steps stay in the tree and count against the budget. So there is always a whole solution, and the last dive may
    overrun. A search ends early once a finished solution scores `enough`.
    """
    roots, spent = grown(generate, score, starts, budget, width, exploration, enough)
    leaves = [[Scored(node.solution, node.value) for node in root.walk() if node.solution.done] for root in roots]
    return list(map(best_among, leaves, spent))


def grown(
    generate: Generate,
    score: Score,
    starts: Sequence[Solution],
    budget: int,
    width: int,
    exploration: float,
    enough: float = math.inf,
) -> tuple[list[Node], list[int]]:
    """Grows a tree for each task, as `mcts` describes. Returns the roots, and the tokens that each tree sampled."""
    require(min(budget, width) >= 1, f"The budget and the width of a search must be at least 1: {budget}, {width}.")
    roots = [Node(start) for start in starts]
    spent = [0] * len(starts)
    paths = [[root] for root in roots]  # down to the node that is expanded next; empty once a search has ended
    expansions = 0
    while any(paths):
        expansions += 1
        tips = [[path[-1].solution] if path else [] for path in paths]
        groups, tokens = branched(generate, score, tips, width, whole=False)
        for task, path in enumerate(paths):
            if not path:
                continue
            spent[task] += tokens[task]
            branches = dict.fromkeys(groups[task][0])
            path[-1].children = [Node(solution, value, open=not solution.done) for solution, value in branches]
            path.append(max(path[-1].children, key=lambda child: child.value))
            if path[-1].solution.done:
                _back_up(path)
                solved = any(node.solution.finished and node.value >= enough for node in roots[task].walk())
                paths[task] = [] if solved or expansions >= budget else _selected(roots[task], exploration)
    return roots, spent


def _selected(root: Node, exploration: float) -> list[Node]:
    """The path to the next node to expand, by the upper confidence bound. It is empty if no node is left."""

    def upper_bound(child: Node) -> float:
        bonus = exploration * math.sqrt(2 * math.log(path[-1].visits) / child.visits) if child.visits else 1.0
        return child.value + bonus

    if not root.open:
        return []
    path = [root]
    while path[-1].children:
        path.append(max((child for child in path[-1].children if child.open), key=upper_bound))
    return path


def _back_up(path: list[Node]) -> None:
    """Counts a visit to each node of a path. A node's value becomes its children's mean, weighted by their visits."""
    for node in reversed(path):
        node.visits += 1
        if node.children:
            visited = [child for child in node.children if child.visits]
            node.value = sum(child.value * child.visits for child in visited) / sum(child.visits for child in visited)
            node.open = any(child.open for child in node.children)
