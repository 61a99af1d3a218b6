"""What a collector does with the steps of solutions: finding them, scoring them, and sampling on from them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from rljax.collection.assembly import SAMPLER_SCORES
from rljax.collection.reader import Reader
from rljax.collection.rollout import Rollout
from rljax.data.tasks import Task
from rljax.errors import require
from rljax.sampling import Boundaries, Brancher, Samples, Solution
from rljax.types import Rollouts


class Steps:
    """Lets a collector split solutions into steps, score the steps, and sample continuations from any step.

    Make one for each step of training, from its `rollout` and `tasks`. A `Solution`'s `task` is an index into `tasks`.
    """

    def __init__(self, rollout: Rollout, tasks: Sequence[Task], boundaries: Boundaries | None = None):
        self.rollout = rollout
        self.tasks = tasks
        self.starts = [Solution(i) for i in range(len(tasks))]  # the empty solution of each task
        prompts = [task.tokens for task in tasks]
        self.boundaries = boundaries or rollout.boundaries
        self.brancher = Brancher(rollout.sampler, rollout.model, prompts, rollout.next_key(), self.boundaries)
        self.texts = self.brancher.texts

    def of(self, batch: Rollouts) -> list[Solution]:
        """Splits the responses of a sampled batch into steps. Returns them flat, group after group."""
        arrays = batch.named()
        measures = np.stack([arrays[name] for name in SAMPLER_SCORES], -1)
        solutions = []
        for p, g in np.ndindex(batch.valid.shape):
            unpadded = batch.turn_ids[p, g] >= 0
            tokens = batch.tokens[p, g, unpadded].tolist()
            solutions.append(self.brancher.extended(self.starts[p], tokens, measures[p, g, unpadded]))
        return solutions

    def generate(self, prefixes: Sequence[Solution], count: int, whole: bool) -> list[list[Solution]]:
        """Samples `count` continuations of each prefix: to the end if `whole`, and otherwise by one step.

        This is the `generate` that the searches of `rljax.sampling` take.
        """
        before = self.brancher.sampled
        with self.rollout.timed("time/sample"), self.rollout.device_lock():
            found = self.brancher(prefixes, count, whole)
        self.rollout.counts["sampled_tokens"] += self.brancher.sampled - before
        return found

    def scores(self, verifier: Reader, solutions: Sequence[Solution]) -> list[np.ndarray]:
        """Returns, after each step of each solution, the verifier's probability that it is correct so far."""
        rows = [self.tasks[solution.task].row for solution in solutions]
        with self.rollout.timed("time/verify"):
            return verifier.step_scores([row["prompt"] for row in rows], list(map(self.texts, solutions)), rows)

    def batch(self, groups: Sequence[Sequence[Solution]]) -> Rollouts:
        """Scores whole solutions, and returns their batch. The groups must be of one size, and each for one task."""
        samples = as_samples(groups, self.rollout.sampler.max_new_tokens)
        return self.rollout.scored([self.tasks[group[0].task] for group in groups], samples)

    def outcomes(self, prefixes: Sequence[Solution], count: int) -> tuple[np.ndarray, np.ndarray]:
        """Samples `count` completions of each of N prefixes, and scores them with the run's rewards.

        A prefix that is already a whole solution is scored as it is. Equal prefixes share their completions.

        Returns:
          The rewards, and 1 or 0 for whether each is correct. Both are [N, count], with NaN where unscored.
        """
        require(count >= 1, f"A prefix needs at least one completion, not {count}.")
        distinct = list(dict.fromkeys(prefixes))
        done = [prefix for prefix in distinct if prefix.done]
        unfinished = [prefix for prefix in distinct if not prefix.done]
        completions = self.generate(unfinished, count, True)
        results = self._results(done, [[prefix] for prefix in done], count)
        results |= self._results(unfinished, completions, count)
        rewards, correct = np.stack([results[prefix] for prefix in prefixes], 1)
        return rewards, correct

    def _results(
        self, prefixes: Sequence[Solution], groups: Sequence[Sequence[Solution]], count: int
    ) -> dict[Solution, np.ndarray]:
        """Scores each prefix's group, of one or of `count`, and gives the prefix its `outcomes` as [2, count]."""
        if not prefixes:
            return {}
        batch = self.batch(groups)
        results = np.where(batch.valid, [batch.rewards, batch.correct], np.nan).swapaxes(0, 1)
        return dict(zip(prefixes, np.broadcast_to(results, (len(prefixes), 2, count)), strict=True))

    def outcomes_by_step(self, solutions: Sequence[Solution], count: int, first: int = 1) -> list[np.ndarray]:
        """Returns each solution's `outcomes` after its `first` steps and after each further one, [steps, 2, count]."""
        by_step: list[list[np.ndarray]] = [[] for _ in solutions]
        # A few solutions at a time, so that each step's prefixes can continue from the caches of the step before.
        at_once = max(self.brancher.room // count, 1)
        for start in range(0, len(solutions), at_once):
            wave = range(len(solutions))[start : start + at_once]
            most_steps = max(len(solutions[i].ends) for i in wave)
            for steps in range(first, most_steps + 1):
                long_enough = [i for i in wave if len(solutions[i].ends) >= steps]
                outcomes = self.outcomes([solutions[i].first(steps) for i in long_enough], count)
                for i, outcome in zip(long_enough, np.stack(outcomes, 1), strict=True):
                    by_step[i].append(outcome)
        return [np.array(outcomes) for outcomes in by_step]


def as_samples(groups: Sequence[Sequence[Solution]], width: int, skipped: Sequence[int] = ()) -> Samples:
    """Pads groups of solutions to `width` tokens. `skipped` counts each group's first tokens that are left out."""
    shape = (len(groups), len(groups[0]))
    tokens = np.zeros((*shape, width), np.int32)
    measures = np.zeros((*shape, width, 3), np.float32)
    lengths = np.zeros(shape, int)
    finished = np.zeros(shape, bool)
    for p, g in np.ndindex(shape):
        solution = groups[p][g]
        start = skipped[p] if skipped else 0
        lengths[p, g] = len(solution.tokens) - start
        finished[p, g] = solution.finished
        tokens[p, g, : lengths[p, g]] = solution.tokens[start:]
        measures[p, g, : lengths[p, g]] = solution.measures[start:]
    return Samples.of(tokens, measures, lengths, finished)


def on_step_ends(batch: Rollouts, solutions: Sequence[Solution], values: Sequence[ArrayLike]) -> np.ndarray:
    """Puts each step's value on its last token, in an array [P, G, T] that is zero elsewhere."""
    placed = np.zeros((len(solutions), batch.tokens.shape[-1]), np.float32)
    for row, solution, step_values in zip(placed, solutions, values, strict=True):
        row[np.array(solution.ends) - 1] = step_values
    return placed.reshape(batch.tokens.shape)
