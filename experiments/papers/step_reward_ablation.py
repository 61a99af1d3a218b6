"""What Are Step-Level Reward Models Rewarding? Counterintuitive Findings from MCTS-Boosted Mathematical Reasoning.

arXiv:2412.15904. A script adds up even digits. Each of its steps is a thought, which names the next term in words, and
then an equation, as in "four 6+4=0". It sometimes takes the wrong term, and sometimes adds wrongly.
"""

import dataclasses
import functools
import itertools
import random
from collections.abc import Sequence

import numpy as np

import rljax
from rljax import sampling
from rljax.claims import Arm, Claim, Matches, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.sampling import Solution
from rljax.sampling.search.tree import grown
from rljax.types import Metrics

_WORDS = {0: "zero", 2: "two", 4: "four", 6: "six", 8: "eight"}
_DEPTH = 4
_MISTAKES = 0.15  # the chance of each kind, at each step
_COMPLETIONS = 8
_WIDTH = 4


@dataclasses.dataclass
class Solver:
    """Writes steps for `rljax.sampling`'s searches. A step is one token: ten times its term, plus its total."""

    sums: Sequence[Sequence[int]]
    rng: random.Random

    def __call__(self, prefixes: Sequence[Solution], count: int, whole: bool) -> list[list[Solution]]:
        return [[self.extended(prefix, whole) for _ in range(count)] for prefix in prefixes]

    def extended(self, prefix: Solution, whole: bool) -> Solution:
        steps = list(prefix.tokens)
        for term in self.sums[prefix.task][len(steps) : None if whole else len(steps) + 1]:
            if self.rng.random() < _MISTAKES:
                term = self.rng.choice([other for other in _WORDS if other != term])
            total = (steps[-1] if steps else 0) + term - (self.rng.random() < _MISTAKES)
            steps.append(10 * term + total % 10)
        done = len(steps) == _DEPTH
        return Solution(prefix.task, tuple(steps), tuple(range(1, len(steps) + 1)), done, done)

    def is_right(self, solution: Solution) -> bool:
        return solution.tokens[-1] % 10 == sum(self.sums[solution.task]) % 10

    def chances(self, solutions: Sequence[Solution]) -> list[float]:
        return [sum(map(self.is_right, ends)) / _COMPLETIONS for ends in self(solutions, _COMPLETIONS, True)]

    def shown(self, solution: Solution, view: str) -> tuple[str, str]:
        """The sum with all steps but the last, and that last step. A `view` is "both", "equations" or "words"."""
        lines = []
        for before, step in itertools.pairwise((0, *solution.tokens)):
            thought = "" if view == "equations" else _WORDS[step // 10] + " "
            equation = "" if view == "words" else f"{before % 10}+{step // 10}={step % 10}"
            lines.append(thought + equation + "\n")
        return "+".join(map(str, self.sums[solution.task])) + "\n" + "".join(lines[:-1]), lines[-1]


def _sums(split: str, validation: bool) -> list[tuple[int, ...]]:
    return [terms for terms in itertools.product(_WORDS, repeat=_DEPTH) if small.belongs(terms, split, validation)]


@functools.cache
def _siblings(split: str, validation: bool) -> list[tuple[Solution, Solution]]:
    """Pairs of sibling steps of Monte-Carlo search trees, whose values differ by a quarter or more; best first."""
    solver = Solver(_sums(split, validation), random.Random(split))
    roots, _ = grown(solver, solver.chances, list(map(Solution, range(len(solver.sums)))), _DEPTH, _WIDTH, 0.7)
    siblings = [pair for root in roots for node in root.walk() for pair in itertools.permutations(node.children, 2)]
    return [(better.solution, worse.solution) for better, worse in siblings if better.value - worse.value >= 0.25]


def preferences(split: str, *, validation: bool = False, view: str = "both") -> list[Row]:
    solver = Solver(_sums(split, validation), random.Random(0))
    rows = []
    for better, worse in _siblings(split, validation and split != "train"):
        prompt, chosen = solver.shown(better, view)
        _, rejected = solver.shown(worse, view)
        if chosen != rejected:
            rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return rows


def beam_search(trial: Trial, view: str) -> Metrics:
    """The share of held-out sums that are solved if the trial's model picks each step from four, or if none does."""
    reader = rljax.runtime.load_reader(trial.folder)
    solver = Solver(3 * _sums("test", trial.searching), random.Random(trial.seed))
    starts = list(map(Solution, range(len(solver.sums))))

    def score(solutions: Sequence[Solution]) -> np.ndarray:
        prompts, steps = zip(*(solver.shown(solution, view) for solution in solutions), strict=True)
        return reader.scores(prompts, steps)

    found = sampling.beam_search(solver, score, starts, budget=_WIDTH, width=_WIDTH)
    solved = np.mean([solver.is_right(each.best) for each in found])
    return {"solved": float(solved), "unguided": float(np.mean(solver.chances(starts)))}


def _arm(name: str, view: str) -> Arm:
    settings = {
        "model.alphabet": "0123456789+= \n",
        "model.words": tuple(_WORDS.values()),
        "model.scratch.rope_theta": 100.0,
        "steps": 120,
        "rollout.prompts": 24,
        "optimizer.learning_rate": 3e-3,
        "optimizer.schedule": "linear",
        "eval.tasks": 96,
    }
    source = rljax.bind(preferences, view=view)
    config = rljax.text_config(method="bradley_terry", source=source, settings=small.SMALL | settings)
    return Arm(name, config, measure=functools.partial(beam_search, view=view))


CLAIM = Claim(
    paper="Step reward ablation",
    statement=(
        "A step-level reward model guides search as well from the equations alone as when it also reads the "
        "natural-language thoughts."
    ),
    task="Sums of four even digits, with a thought before each equation. The preferences are between sibling steps of "
    "Monte-Carlo search trees.",
    arms=[_arm("equations only", "equations"), _arm("words and equations", "both")],
    beside=[_arm("words only", "words")],
    figure="Held-out sums that are solved when the model picks each step from four",
    metric="solved",
    rule=Matches(0.05, learns=0.45),
    shows=["unguided"],
    note=(
        "A script writes the steps. The equations contain everything that the thoughts do, and only the equations "
        "reveal an addition error, so the task favours the paper's finding. The seeds differ by more than the margin, "
        "so the match is loose."
    ),
)
