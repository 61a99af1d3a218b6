"""What a collector does with the steps of solutions: finding them, scoring them, and sampling on from them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from rljax.collection.reader import Reader
from rljax.collection.rollout import Rollout
from rljax.data.tasks import Task
from rljax.errors import require
from rljax.sampling import Boundaries, Brancher, Samples, Solution
from rljax.types import Rollouts


class Steps:
    """For some tasks of one `rollout`. A solution's `task` is its place among them."""

    def __init__(self, rollout: Rollout, tasks: Sequence[Task], boundaries: Boundaries | None = None):
        self.rollout = rollout
        self.tasks = tasks
        self.starts = [Solution(i) for i in range(len(tasks))]
        prompts = [task.tokens for task in tasks]
        self.boundaries = boundaries or rollout.boundaries
        self.brancher = Brancher(rollout.sampler, rollout.model, prompts, rollout.next_key(), self.boundaries)
        self.texts = self.brancher.texts

    def of(self, batch: Rollouts) -> list[Solution]:
        """The responses of a sampled batch, group after group."""
        names = ("sampler_logprobs", "unfiltered_logprobs", "sampler_entropy")
        measures = np.stack([batch.named()[name] for name in names], -1)
        found = []
        for at in np.ndindex(batch.valid.shape):
            real = batch.turn_ids[at] >= 0
            found.append(
                self.brancher.extended(self.starts[at[0]], batch.tokens[at][real].tolist(), measures[at][real])
            )
        return found

    def generate(self, prefixes: Sequence[Solution], count: int, whole: bool) -> list[list[Solution]]:
        """As a search needs it."""
        before = self.brancher.sampled
        with self.rollout.timed("time/sample"), self.rollout.turn():
            found = self.brancher(prefixes, count, whole)
        self.rollout.counts["sampled_tokens"] += self.brancher.sampled - before
        return found

    def scores(self, verifier: Reader, solutions: Sequence[Solution]) -> list[np.ndarray]:
        """A process reward model's probability after each step."""
        rows = [self.tasks[solution.task].row for solution in solutions]
        with self.rollout.timed("time/verify"):
            return verifier.step_scores([row["prompt"] for row in rows], list(map(self.texts, solutions)), rows)

    def batch(self, groups: Sequence[Sequence[Solution]]) -> Rollouts:
        """Whole solutions as a scored batch. The groups are of one size, and each is for one task."""
        samples = as_samples(groups, self.rollout.sampler.max_new_tokens)
        return self.rollout.scored([self.tasks[group[0].task] for group in groups], samples, [0] * len(groups))

    def outcomes(self, prefixes: Sequence[Solution], count: int) -> tuple[np.ndarray, np.ndarray]:
        """The rewards of `count` completions of each prefix, and whether they are correct: [N, count], NaN if unscored.

        A prefix that is done stands for itself, and equal ones share their completions.
        """
        require(count >= 1, f"A prefix needs at least one completion, not {count}.")
        distinct = list(dict.fromkeys(prefixes))
        found: dict[Solution, np.ndarray] = {}
        done, waiting = ([x for x in distinct if x.done == side] for side in (True, False))
        for part, groups in ((done, [[x] for x in done]), (waiting, self.generate(waiting, count, True))):
            if part:
                batch = self.batch(groups)
                results = np.where(batch.valid, [batch.rewards, batch.correct], np.nan).swapaxes(0, 1)
                found |= dict(zip(part, np.broadcast_to(results, (len(part), 2, count)), strict=True))
        rewards, correct = np.stack([found[x] for x in prefixes], 1)
        return rewards, correct

    def outcomes_by_step(self, solutions: Sequence[Solution], count: int, first: int = 1) -> list[np.ndarray]:
        """For each solution, `outcomes` after `first` of its steps and after each further one: [steps, 2, count]."""
        found: list[list[np.ndarray]] = [[] for _ in solutions]
        size = max(self.brancher.room // count, 1)  # so that each step's prefixes follow on the caches of the last
        for start in range(0, len(solutions), size):
            part = list(enumerate(solutions[start : start + size], start))
            for steps in range(first, max(len(x.ends) for _, x in part) + 1):
                places, prefixes = zip(*((i, x.first(steps)) for i, x in part if len(x.ends) >= steps), strict=True)
                for i, result in zip(places, np.stack(self.outcomes(prefixes, count), 1), strict=True):
                    found[i].append(result)
        return list(map(np.array, found))


def as_samples(groups: Sequence[Sequence[Solution]], width: int, skipped: Sequence[int] = ()) -> Samples:
    """The solutions of each group, without so many of their first tokens."""
    shape = (len(groups), len(groups[0]))
    tokens = np.zeros((*shape, width), np.int32)
    measures = np.zeros((*shape, width, 3), np.float32)
    lengths = np.zeros(shape, int)
    finished = np.zeros(shape, bool)
    for p, g in np.ndindex(shape):
        x = groups[p][g]
        start = skipped[p] if skipped else 0
        lengths[p, g] = len(x.tokens) - start
        finished[p, g] = x.finished
        tokens[p, g, : lengths[p, g]] = x.tokens[start:]
        measures[p, g, : lengths[p, g]] = x.measures[start:]
    return Samples.of(tokens, measures, lengths, finished)


def on_step_ends(batch: Rollouts, solutions: Sequence[Solution], values: Sequence[ArrayLike]) -> np.ndarray:
    """[P, G, T]: each step's value on its last token, and zeros elsewhere."""
    placed = np.zeros((len(solutions), batch.tokens.shape[-1]), np.float32)
    for row, solution, own in zip(placed, solutions, values, strict=True):
        row[np.array(solution.ends) - 1] = own
    return placed.reshape(batch.tokens.shape)
