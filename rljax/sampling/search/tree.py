"""Monte-Carlo tree search over steps, guided by a value."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from rljax.errors import require
from rljax.sampling.search._solutions import Solution
from rljax.sampling.search._strategies import Found, Generate, Score, Scored, best_among, branched


@dataclasses.dataclass(eq=False)
class Node:
    solution: Solution
    value: float = 0.0  # its score, until its children have had visits
    visits: int = 0
    children: list["Node"] = dataclasses.field(default_factory=list)
    open: bool = True  # a prefix at or below it has yet to be expanded

    def walk(self) -> Iterator["Node"]:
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
    leaves = ([Scored(x.solution, x.value) for x in root.walk() if x.solution.done] for root in roots)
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
    """Each task's tree, and the tokens that it took."""
    require(min(budget, width) >= 1, f"The budget and the width of a search must be at least 1: {budget}, {width}.")
    roots = [Node(start) for start in starts]
    spent = [0] * len(starts)
    paths = [[root] for root in roots]  # down to the node that is expanded next
    for expansions in itertools.count(1):
        groups, tokens = branched(generate, score, [[x.solution for x in path[-1:]] for path in paths], width, False)
        for i, path in ((i, path) for i, path in enumerate(paths) if path):
            spent[i] += tokens[i]
            path[-1].children = [Node(x, value, open=not x.done) for x, value in dict.fromkeys(groups[i][0])]
            path.append(max(path[-1].children, key=lambda child: child.value))
            if path[-1].solution.done:
                _back_up(path)
                solved = any(x.solution.finished and x.value >= enough for x in roots[i].walk())
                paths[i] = [] if solved or expansions >= budget else _selected(roots[i], exploration)
        if not any(paths):
            break
    return roots, spent


def _selected(root: Node, exploration: float) -> list[Node]:
    def promise(child: Node) -> float:
        bonus = exploration * math.sqrt(2 * math.log(path[-1].visits) / child.visits) if child.visits else 1.0
        return child.value + bonus

    path = [root] * root.open
    while path and path[-1].children:
        path.append(max((child for child in path[-1].children if child.open), key=promise))
    return path


def _back_up(path: list[Node]) -> None:
    for node in reversed(path):
        node.visits += 1
        if node.children:
            visited = [child for child in node.children if child.visits]
            node.value = sum(x.value * x.visits for x in visited) / sum(x.visits for x in visited)
            node.open = any(child.open for child in node.children)
