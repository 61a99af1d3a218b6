"""Search for good solutions, over any `generate` and `score`. Each function works on many tasks at once.

`generate(prefixes, count, whole)` gives `count` longer solutions for each prefix: by a step, or whole. A `Brancher` is
one. `score(solutions)` gives a number for each, whole or not; higher is better, and NaN is the worst. `starts` are the
solutions to search from, as a rule `Solution(task)` for each task.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rljax.errors import require
from rljax.sampling.search._solutions import Solution

Generate = Callable[[Sequence[Solution], int, bool], list[list[Solution]]]
Score = Callable[[Sequence[Solution]], Sequence[float] | np.ndarray]
Answers = Callable[[Sequence[Solution]], Sequence[Hashable | None]]  # equal for equivalent answers; None abstains


class Scored(NamedTuple):
    solution: Solution
    score: float


@dataclasses.dataclass(frozen=True)
class Found:
    """The result of one task's search."""

    best: Solution
    candidates: list[Scored]  # the whole solutions that it was chosen from
    tokens: int  # that the policy sampled


def majority_vote(generate: Generate, answers: Answers, starts: Sequence[Solution], *, budget: int = 16) -> list[Found]:
    """The commonest answer of `budget` samples. Wang et al. 2023, "Self-Consistency", arXiv:2203.11171."""
    return weighted_vote(generate, lambda solutions: [1.0] * len(solutions), answers, starts, budget=budget)


def best_of_n(generate: Generate, score: Score, starts: Sequence[Solution], *, budget: int = 16) -> list[Found]:
    """The best of `budget` samples, for each of `starts`. Cobbe et al. 2021, arXiv:2110.14168.

    Here and in every search, one that was cut off is chosen only if all were.
    """
    require(budget >= 1, f"The budget of a search must be at least 1, not {budget}.")
    groups, spent = branched(generate, score, [[start] for start in starts], budget, whole=True)
    return [best_among(group, tokens) for (group,), tokens in zip(groups, spent, strict=True)]


def weighted_vote(
    generate: Generate, score: Score, answers: Answers, starts: Sequence[Solution], *, budget: int = 16
) -> list[Found]:
    """The answer whose samples have the highest sum of scores, which must not be negative. A tie goes to the first.

    Li et al. 2022, "Making Large Language Models Better Reasoners with Step-Aware Verifier", arXiv:2206.02336.
    """

    def vote(found: Found) -> Found:
        voters = [x for x in found.candidates if x.solution.finished and x.score > -math.inf]
        require(all(x.score >= 0 for x in voters), "A weighted vote needs scores of 0 or more, such as probabilities.")
        sides = collections.defaultdict(list)
        for answer, voter in zip(answers([x.solution for x in voters]), voters, strict=True):
            sides[answer].append(voter)
        sides.pop(None, None)
        winners = max(sides.values(), key=lambda side: sum(x.score for x in side), default=found.candidates)
        return dataclasses.replace(found, best=max(winners, key=_merit).solution)

    return list(map(vote, best_of_n(generate, score, starts, budget=budget)))


def beam_search(
    generate: Generate, score: Score, starts: Sequence[Solution], *, budget: int = 16, width: int = 4, rounds: int = 40
) -> list[Found]:
    """Each round samples `budget` steps, and keeps the best `budget // width` different prefixes.

    Snell et al. 2024, arXiv:2408.03314. Whole solutions are set aside, and a task's search ends once it has `budget` of
    them. The last of the `rounds` samples to the end.
    """
    count = _beams(budget, width, rounds)
    spent = [0] * len(starts)
    beams = [[start] * count for start in starts]
    pools = [list[Scored]() for _ in starts]
    for left in reversed(range(rounds)):
        groups, tokens = branched(generate, score, beams, width, whole=not left)
        for i, pool in enumerate(pools):
            grown = list(itertools.chain(*groups[i]))
            spent[i] = spent[i] + tokens[i]
            pool += [x for x in grown if x.solution.done]
            ranked = sorted((x for x in dict.fromkeys(grown) if not x.solution.done), key=lambda x: -x.score)
            kept = itertools.islice(itertools.cycle(ranked), count * (len(pool) < budget))
            beams[i] = [x.solution for x in kept]
    return list(map(best_among, pools, spent))


def dvts(
    generate: Generate, score: Score, starts: Sequence[Solution], *, budget: int = 16, width: int = 4, rounds: int = 40
) -> list[Found]:
    """`budget // width` searches that never compete. Each samples `width` steps and keeps the best, until that is done.

    Beeching et al. 2024, "Scaling test-time compute with open models". Their searches end on a boxed answer too, and
    return their last round's steps, whole or not. Here the candidates are all the whole solutions that were met.
    """
    count = _beams(budget, width, rounds)
    spent = [0] * len(starts)
    tips = [[start] * count for start in starts]
    pools = [list[Scored]() for _ in starts]
    for left in reversed(range(rounds)):
        groups, tokens = branched(generate, score, tips, width, whole=not left)
        for i, pool in enumerate(pools):
            spent[i] += tokens[i]
            pool += [x for x in itertools.chain(*groups[i]) if x.solution.done]
            tips[i] = [best for group in groups[i] if not (best := max(group, key=lambda x: x.score).solution).done]
    return list(map(best_among, pools, spent))


def branched(
    generate: Generate, score: Score, prefixes: Sequence[Sequence[Solution]], count: int, whole: bool
) -> tuple[list[list[list[Scored]]], list[int]]:
    """For each task's prefixes, in one call of each function: their scored branches, and the tokens that they took."""
    flat = list(itertools.chain(*prefixes))
    grown = generate(flat, count, whole) if flat else []
    distinct = list(dict.fromkeys(itertools.chain(*grown)))
    scores = dict(zip(distinct, map(float, score(distinct)), strict=True)) if distinct else {}
    groups = ([Scored(x, -math.inf if math.isnan(scores[x]) else scores[x]) for x in group] for group in grown)
    found = [[next(groups) for _ in own] for own in prefixes]
    return found, [
        sum(len(x.solution.tokens) - len(prefix.tokens) for prefix, group in zip(*own, strict=True) for x in group)
        for own in zip(prefixes, found, strict=True)
    ]


def best_among(candidates: list[Scored], tokens: int) -> Found:
    return Found(max(candidates, key=_merit).solution, candidates, tokens)


def _merit(x: Scored) -> tuple[bool, float]:
    return x.solution.finished, x.score


def _beams(budget: int, width: int, rounds: int) -> int:
    require(1 <= width <= budget, f"The width of a search must be from 1 to its budget of {budget}, not {width}.")
    require(rounds >= 1, f"A search needs at least one round, not {rounds}.")
    return budget // width
