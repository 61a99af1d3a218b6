"""From what each reward function said to what a reply earns, and what it counts for in a reported score.

A failure never pays: a reply that a reward or an environment fails on gets the lowest score of its batch, or 0 if that
is lower. Only a failure that says nothing of the reply leaves its row out.
"""

import dataclasses
import enum
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rljax.rewards.failures import Failure
from rljax.rewards.scorer import Scorer, Scores

log = logging.getLogger("rljax")

ENVIRONMENT = "env"  # the name of the reward that an environment gives


class Status(enum.IntEnum):
    """What became of a row. The last three are left out of a reported score."""

    SCORED = 0
    FAILED = 1
    UNSCORED = 2  # no reward gave a score for its task, which a reported score counts as a failure
    UNAVAILABLE = 3
    UNREADABLE_GOLD = 4
    OTHER_TASK = 5  # another reward than the one that the config names applies to it


class Grades(NamedTuple):
    """Each array is [N]."""

    parts: dict[str, np.ndarray]  # each function's score; NaN where it has none
    total: np.ndarray  # their weighted sum
    valid: np.ndarray  # it is trained on
    correct: np.ndarray
    task_scores: np.ndarray  # what a reported score is the mean of; NaN where the row is left out
    status: np.ndarray
    causes: dict[int, str]  # of the failures


@dataclasses.dataclass
class History:
    """What earlier batches have shown of the rewards. A run's checkpoints keep it."""

    # Pairs of the task's reward and another that has scored one of its rows, and so is a bonus and no other task's.
    bonuses: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    reached: bool = False  # some reply was correct
    lowest: float = math.inf  # of the scores that were held against `correct.at`
    highest: float = -math.inf


@dataclasses.dataclass
class Grader:
    """Grades all that is scored in one step, or in one evaluation.

    Attributes:
      scorer: whose scores it gets.
      score_from: the reward that gives the task's score; by default, the first that applies to a row.
      correct_from: the one that decides `correct`; by default, the same.
      correct_at: the score from which a reply is correct.
      history: it adds to this.
    """

    scorer: Scorer
    score_from: str
    correct_from: str
    correct_at: float
    history: History
    rows: int = 0  # graded so far
    causes: list[str] = dataclasses.field(default_factory=list)  # of those on which something broke
    _lowest: dict[Any, float] = dataclasses.field(default_factory=dict)

    def __call__(
        self,
        scores: Scores,
        columns: Mapping[str, Sequence[Any]],
        episodes: Mapping[int, Failure] | None = None,
        solved: Sequence[bool | None] | None = None,
    ) -> Grades:
        """`episodes` are the environment's failures, by row. `solved` is its own verdict, where it gives one."""
        episodes = episodes or {}
        sources: dict[str, Mapping[int, Failure]] = {"The environment": episodes}
        for name, failures in scores.failures.items():  # an error on a broken episode adds nothing to that one
            sources[f"The reward {name!r}"] = {row: x for row, x in failures.items() if row not in episodes}
        count = len(columns["completions"])
        failed = np.zeros(count, bool)
        unavailable = np.zeros(count, bool)
        causes: dict[int, str] = {}
        for source, by_row in sources.items():
            self._report(source, by_row, count)
            for row, failure in by_row.items():
                (failed if failure.of_reply else unavailable)[row] = True
                causes.setdefault(row, f"{source} failed: {failure.cause}")
        unavailable &= ~failed  # one outage must not hide what another reward has found
        self.rows += count
        self.causes += [x for row, x in causes.items() if row not in episodes or not episodes[row].at_limit]

        given = {name: np.where(unavailable, np.float32("nan"), values) for name, values in scores.values.items()}
        parts = {name: self._part(name, given[name], failed, scores.failures[name]) for name in given}
        total, valid = self._total(given, parts, failed)
        task_scores, deciding, status = self._task_scores(given, columns)
        correct = self._correct(given, deciding, failed, solved)
        status[failed] = Status.FAILED
        status[unavailable] = Status.UNAVAILABLE
        lowest = self._floor("task", task_scores)
        task_scores[(status == Status.FAILED) | (status == Status.UNSCORED)] = lowest
        return Grades(parts, total, valid, correct, task_scores, status, causes)

    def _floor(self, name: Any, values: np.ndarray) -> np.float32:
        """The lower of 0 and all the values of that name so far."""
        self._lowest[name] = float(np.min(values, where=~np.isnan(values), initial=self._lowest.get(name, 0.0)))
        return np.float32(self._lowest[name])

    def _part(self, name: str, values: np.ndarray, failed: np.ndarray, failures: Mapping[int, Failure]) -> np.ndarray:
        """A failed reply is worst by every function, for the methods that weigh each by itself."""
        sign = -1 if self.scorer.weights[name] < 0 else 1
        applies = ~np.isnan(values)
        applies[list(failures)] = True
        return np.where(failed & applies, sign * self._floor(("part", name), sign * values) + 0, values)

    def _total(
        self, given: dict[str, np.ndarray], parts: dict[str, np.ndarray], failed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        # A failed reply's own sum counts too, so that failing does not rid it of a penalty from another function.
        values = np.stack([np.where(np.isnan(given[name]), parts[name], given[name]) for name in given])
        valid = failed | ~np.isnan(values).all(0)
        total = np.array(list(self.scorer.weights.values()), np.float32) @ np.nan_to_num(values)
        return np.where(failed, self._floor("total", total), total), valid

    def _task_scores(
        self, given: dict[str, np.ndarray], columns: Mapping[str, Sequence[Any]]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's score for its task, the name of the reward that gave it, and its status but for failures."""
        first = self.score_from or next(iter(given))
        applies = {name: ~np.isnan(values) for name, values in given.items()}
        for name in given:
            if name != first and (applies[name] & applies[first]).any() and (first, name) not in self.history.bonuses:
                self.history.bonuses.append((first, name))
        others = [name for name in given if name != first and (first, name) not in self.history.bonuses]

        scores = given[first].copy()
        deciding = np.where(applies[first], first, "").astype(object)
        status = np.where(applies[first], Status.SCORED, Status.UNSCORED).astype(np.int8)
        for name in others:
            rows = applies[name] & (status == Status.UNSCORED)
            if self.score_from:
                status[rows] = Status.OTHER_TASK
            else:
                scores[rows] = given[name][rows]
                deciding[rows] = name
                status[rows] = Status.SCORED
        for name in (first, *others):
            golds = self.scorer.gold_answers(name, columns)
            if golds is not None:
                # Beside another task, a row without a gold answer is that task's.
                own = np.array([gold not in (None, "") or not others for gold in golds])
                status[own & (status == Status.UNSCORED)] = Status.UNREADABLE_GOLD
        return scores, deciding, status

    def _correct(
        self,
        given: dict[str, np.ndarray],
        deciding: np.ndarray,
        failed: np.ndarray,
        solved: Sequence[bool | None] | None,
    ) -> np.ndarray:
        if self.correct_from:
            deciding = np.where(np.isnan(given[self.correct_from]), "", self.correct_from)
        correct = np.zeros(len(failed), bool)
        for row in np.flatnonzero((deciding != "") & ~failed).tolist():
            if solved and deciding[row] == ENVIRONMENT and solved[row] is not None:
                correct[row] = solved[row]
                continue
            score = given[deciding[row]][row]
            correct[row] = score >= np.float32(self.correct_at)
            self.history.lowest = min(self.history.lowest, float(score))
            self.history.highest = max(self.history.highest, float(score))
        self.history.reached |= bool(correct.any())
        return correct

    def _report(self, source: str, failures: Mapping[int, Failure], count: int) -> None:
        """The first failure of each kind in a run. The metrics count the rest."""
        for of_reply in (True, False):
            causes = [failure.cause for _, failure in sorted(failures.items()) if failure.of_reply == of_reply]
            if not causes or (source, of_reply) in self.scorer.reported:
                continue
            self.scorer.reported.add((source, of_reply))
            if of_reply:
                what = f"failed on {len(causes)} of {count} replies. Those get the lowest score (reward/errors)"
            else:
                what = f"was unavailable for {len(causes)} of {count} replies. Those are left out (reward/unavailable)"
            log.warning(f"{source} {what}. The first: {causes[0]}")
