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
    """A solution with its score, which is -inf in place of NaN."""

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

    Here and in every search, a solution that was cut off at the limit on length is chosen only if all were.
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
        voters = [each for each in found.candidates if each.solution.finished and each.score > -math.inf]
        require(
            all(voter.score >= 0 for voter in voters),
            "A weighted vote needs scores of 0 or more, such as probabilities.",
        )
        sides = collections.defaultdict(list)
        for answer, voter in zip(answers([voter.solution for voter in voters]), voters, strict=True):
            if answer is not None:
                sides[answer].append(voter)
        winners = max(sides.values(), key=lambda side: sum(voter.score for voter in side), default=found.candidates)
        return dataclasses.replace(found, best=max(winners, key=_merit).solution)

    return list(map(vote, best_of_n(generate, score, starts, budget=budget)))


def beam_search(
    generate: Generate, score: Score, starts: Sequence[Solution], *, budget: int = 16, width: int = 4, rounds: int = 40
) -> list[Found]:
    """Beam search: each round samples `budget` steps, and keeps the best `budget // width` different prefixes.

    Snell et al. 2024, arXiv:2408.03314. Whole solutions are set aside, and a task's search ends once it has `budget` of
    them. The last of the `rounds` samples to the end.
    """
    count = _beam_count(budget, width, rounds)
    spent = [0] * len(starts)
    beams = [[start] * count for start in starts]
    pools = [list[Scored]() for _ in starts]
    for number in range(1, rounds + 1):
        groups, tokens = branched(generate, score, beams, width, whole=number == rounds)
        for task, pool in enumerate(pools):
            branches = list(itertools.chain(*groups[task]))
            spent[task] += tokens[task]
            pool += [branch for branch in branches if branch.solution.done]
            if len(pool) >= budget:
                beams[task] = []
                continue
            growing = [branch for branch in dict.fromkeys(branches) if not branch.solution.done]
            ranked = sorted(growing, key=lambda branch: -branch.score)
            # If there are too few different prefixes, the best are repeated.
            beams[task] = [branch.solution for branch in itertools.islice(itertools.cycle(ranked), count)]
    return list(map(best_among, pools, spent))


def dvts(
    generate: Generate, score: Score, starts: Sequence[Solution], *, budget: int = 16, width: int = 4, rounds: int = 40
) -> list[Found]:
    """Diverse verifier tree search: `budget // width` greedy searches that never compete.

    Each samples `width` next steps and keeps the best, until that one ends its solution.

    Beeching et al. 2024, "Scaling test-time compute with open models". Their searches end on a boxed answer too, and
    return their last round's steps, whole or not. Here the candidates are all the whole solutions that were met.
    """
    count = _beam_count(budget, width, rounds)
    spent = [0] * len(starts)
    tips = [[start] * count for start in starts]
    pools = [list[Scored]() for _ in starts]
    for number in range(1, rounds + 1):
        groups, tokens = branched(generate, score, tips, width, whole=number == rounds)
        for task, pool in enumerate(pools):
            spent[task] += tokens[task]
            pool += [branch for branch in itertools.chain(*groups[task]) if branch.solution.done]
            best = [max(group, key=lambda branch: branch.score).solution for group in groups[task]]
            tips[task] = [solution for solution in best if not solution.done]
    return list(map(best_among, pools, spent))


def branched(
    generate: Generate, score: Score, prefixes: Sequence[Sequence[Solution]], count: int, whole: bool
) -> tuple[list[list[list[Scored]]], list[int]]:
    """Samples and scores `count` branches of each task's prefixes, in one call of `generate` and one of `score`.

    Returns the branches by task and by prefix, and the number of tokens that each task sampled.
    """
    all_prefixes = list(itertools.chain(*prefixes))
    all_groups = generate(all_prefixes, count, whole) if all_prefixes else []
    distinct = list(dict.fromkeys(itertools.chain(*all_groups)))
    scores = {}
    if distinct:
        for solution, value in zip(distinct, map(float, score(distinct)), strict=True):
            scores[solution] = -math.inf if math.isnan(value) else value
    remaining = iter(all_groups)
    branches = []
    spent = []
    for task_prefixes in prefixes:
        groups = []
        tokens = 0
        for prefix in task_prefixes:
            group = next(remaining)
            groups.append([Scored(solution, scores[solution]) for solution in group])
            tokens += sum(len(solution.tokens) - len(prefix.tokens) for solution in group)
        branches.append(groups)
        spent.append(tokens)
    return branches, spent


def best_among(candidates: list[Scored], tokens: int) -> Found:
    """The result of a search that met these whole solutions, and sampled so many tokens."""
    return Found(max(candidates, key=_merit).solution, candidates, tokens)


def _merit(candidate: Scored) -> tuple[bool, float]:
    return candidate.solution.finished, candidate.score


def _beam_count(budget: int, width: int, rounds: int) -> int:
    require(1 <= width <= budget, f"The width of a search must be from 1 to its budget of {budget}, not {width}.")
    require(rounds >= 1, f"A search needs at least one round, not {rounds}.")
    return budget // width
