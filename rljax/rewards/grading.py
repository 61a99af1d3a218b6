"""Turning the reward functions' scores into each reply's reward, and into its part in a reported score.

A failure never pays: a reply that a reward or an environment fails on gets the lowest score of its batch, or 0 if that
is lower. Only a failure that says nothing of the reply, such as an outage, leaves its row out.
"""

import copy
import dataclasses
import enum
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from rljax.data import sets
from rljax.rewards._calling import Columns, Scores
from rljax.rewards.failures import Failure
from rljax.rewards.scorer import Scorer

log = logging.getLogger("rljax")

ENVIRONMENT = "env"  # the name of the reward that an environment gives


class Status(enum.IntEnum):
    """What became of a row. The last three are left out of a reported score."""

    SCORED = 0
    FAILED = 1  # a reward or the environment failed on it, perhaps through the reply's fault
    UNSCORED = 2  # no reward gave a score for its task, which a reported score counts as a failure
    UNAVAILABLE = 3  # a failure that says nothing of the reply
    UNREADABLE_GOLD = 4  # its gold answer cannot be read
    OTHER_TASK = 5  # it is scored only by another reward than the one that the config names


class Grades(NamedTuple):
    """The grades of a batch of N rows. Each array is [N]."""

    parts: dict[str, np.ndarray]  # each function's score; NaN where it has none
    total: np.ndarray  # their weighted sum
    valid: np.ndarray  # whether the row is trained on
    correct: np.ndarray
    task_scores: np.ndarray  # what a reported score is the mean of; NaN where the row is left out
    status: np.ndarray  # a `Status`
    causes: dict[int, str]  # of the failures, by row


class _TaskScores(NamedTuple):
    """How N rows did at their tasks, before failures are taken into account."""

    scores: np.ndarray
    rewards: np.ndarray  # the name of the reward that gave each score, or ""
    status: np.ndarray


@dataclasses.dataclass
class History:
    """What earlier batches have shown of the rewards. A run's checkpoints keep it."""

    # Pairs (the task's reward, another reward) that have both scored one row. The second is then known to be a bonus,
    # such as for format, and not the main reward of another task.
    bonuses: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    reached: bool = False  # some reply was correct
    lowest: float = math.inf  # of the scores that were held against `correct.at`
    highest: float = -math.inf


@dataclasses.dataclass
class Grader:
    """Grades all that is scored in one step, or in one evaluation.

    Attributes:
      scorer: the reward functions whose scores are graded.
      score_from: the reward that gives the task's score; by default, the first that applies to a row.
      correct_from: the one that decides `correct`; by default, the same. Either holds only for the sets that it scores.
      correct_at: the score from which a reply is correct.
      history: what earlier batches have shown. Grading updates it in place.
    """

    scorer: Scorer
    score_from: str
    correct_from: str
    correct_at: float
    history: History
    rows: int = 0  # graded so far
    causes: list[str] = dataclasses.field(default_factory=list)  # of the failures in those, but for mere cut-offs
    _lowest: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, config: ConfigDict, scorer: Scorer, history: Mapping[str, Any] | None) -> "Grader":
        """Returns the grader that a config describes. It works on a copy of the stored fields of a `History`."""
        own_history = History(**copy.deepcopy(history or {}))
        return cls(scorer, config.eval.reward, config.correct.reward, config.correct.at, own_history)

    def __call__(
        self,
        scores: Scores,
        columns: Columns,
        episodes: Mapping[int, Failure] | None = None,
        solved: Sequence[bool | None] | None = None,
    ) -> Grades:
        """Grades a batch.

        Args:
          scores: what the scorer returned for it.
          columns: what the scorer was given.
          episodes: the environment's failures, by row.
          solved: the environment's own verdict on each row, or None where it gives none.
        """
        count = len(columns["completions"])
        self.rows += count
        failed, unavailable, causes = self._failures(scores, episodes or {}, count)

        given = {name: np.where(unavailable, np.float32("nan"), values) for name, values in scores.values.items()}
        parts = {name: self._part(name, given[name], failed, scores.failures[name]) for name in given}
        total, valid = self._total(given, parts, failed)
        set_names = np.array(list(map(sets.as_name, columns.get(sets.COLUMN, [None] * count))), object)
        task = self._task_scores_by_set(given, columns, set_names)
        correct = self._correct(given, self._deciding(given, task.rewards, set_names), failed, solved)

        task.status[failed] = Status.FAILED
        task.status[unavailable] = Status.UNAVAILABLE
        counts_as_failure = (task.status == Status.FAILED) | (task.status == Status.UNSCORED)
        for key, rows in self._scales(set_names).items():
            task.scores[counts_as_failure & rows] = self._floor(key, task.scores[rows])
        return Grades(parts, total, valid, correct, task.scores, task.status, causes)

    def _failures(
        self, scores: Scores, episodes: Mapping[int, Failure], count: int
    ) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        """Logs new failures. Returns which rows failed, which only met an outage, and the first cause for each."""
        sources: dict[str, Mapping[int, Failure]] = {"The environment": episodes}
        for name, failures in scores.failures.items():  # a reward's error on a broken episode tells nothing new
            sources[f"The reward {name!r}"] = {row: failures[row] for row in failures if row not in episodes}

        failed = np.zeros(count, bool)
        unavailable = np.zeros(count, bool)
        causes: dict[int, str] = {}
        for source, by_row in sources.items():
            self._report(source, by_row, count)
            for row, failure in by_row.items():
                if failure.of_reply:
                    failed[row] = True
                else:
                    unavailable[row] = True
                causes.setdefault(row, f"{source} failed: {failure.cause}")
        unavailable &= ~failed  # one outage must not hide what another reward has found

        cut_off = {row for row, failure in episodes.items() if failure.at_limit}
        self.causes += [cause for row, cause in causes.items() if row not in cut_off]
        return failed, unavailable, causes

    def _floor(self, key: str, values: np.ndarray) -> np.float32:
        """The score for a failure: the lowest of 0, these values, and all earlier ones under this key."""
        self._lowest[key] = float(np.min(values, where=~np.isnan(values), initial=self._lowest.get(key, 0.0)))
        return np.float32(self._lowest[key])

    def _scales(self, set_names: np.ndarray) -> dict[str, np.ndarray]:
        """Marks the rows whose task scores share a floor. One set's reward must not lower another set's score."""
        if not any(self.scorer.sets.values()):
            return {"task": np.ones(len(set_names), bool)}
        return {f"task/{name}": set_names == name for name in dict.fromkeys(set_names)}

    def _part(self, name: str, values: np.ndarray, failed: np.ndarray, failures: Mapping[int, Failure]) -> np.ndarray:
        """One function's scores, with its worst on failed replies. Some methods weigh each function by itself."""
        sign = -1 if self.scorer.weights[name] < 0 else 1  # under a negative weight, the highest is the worst
        worst = sign * self._floor(f"part/{name}", sign * values) + 0  # adding 0 turns -0.0 into 0.0
        applies = ~np.isnan(values)
        applies[list(failures)] = True
        return np.where(failed & applies, worst, values)

    def _total(
        self, given: dict[str, np.ndarray], parts: dict[str, np.ndarray], failed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's weighted sum, and whether it has one to train on."""
        # A failed reply's own sum counts towards the floor, so that failing does not rid it of another's penalty.
        values = np.stack([np.where(np.isnan(given[name]), parts[name], given[name]) for name in given])
        valid = failed | ~np.isnan(values).all(0)
        weights = np.array(list(self.scorer.weights.values()), np.float32)
        total = weights @ np.nan_to_num(values)
        return np.where(failed, self._floor("total", total), total), valid

    def _task_scores_by_set(self, given: dict[str, np.ndarray], columns: Columns, set_names: np.ndarray) -> _TaskScores:
        """Picks each row's task score from among the rewards of its own set."""
        if not any(self.scorer.sets.values()):
            return self._task_scores(given, columns, self.score_from or next(iter(given)))
        count = len(set_names)
        whole = _TaskScores(
            np.full(count, np.nan, np.float32), np.full(count, "", object), np.full(count, Status.UNSCORED, np.int8)
        )
        mains = {name: self.scorer.task_reward(name, self.score_from) for name in dict.fromkeys(set_names)}
        for main in filter(None, mains.values()):  # over all rows, so that the order of the sets does not matter
            self._note_bonuses(given, main)
        for set_name, main in mains.items():
            rows = np.flatnonzero(set_names == set_name)
            # Where the main reward gives None, one that names the set comes before one that scores every set.
            applying = sorted(self.scorer.applying_to(set_name), key=lambda name: not self.scorer.sets[name])
            own = {name: given[name][rows] for name in applying}
            own_columns = {name: [values[row] for row in rows.tolist()] for name, values in columns.items()}
            if own:
                part = self._task_scores(own, own_columns, main)
                for array, values in zip(whole, part, strict=True):
                    array[rows] = values
        return whole

    def _note_bonuses(self, given: dict[str, np.ndarray], main: str) -> None:
        """Adds to the history each reward that scores a row which the `main` one scores too."""
        for name, values in given.items():
            is_new = name != main and (main, name) not in self.history.bonuses
            if is_new and (~np.isnan(values) & ~np.isnan(given[main])).any():
                self.history.bonuses.append((main, name))

    def _task_scores(self, given: dict[str, np.ndarray], columns: Columns, main: str) -> _TaskScores:
        """Picks each row's task score: from the `main` reward, or in a mixture of tasks, from its own task's."""
        applies = {name: ~np.isnan(values) for name, values in given.items()}
        self._note_bonuses(given, main)
        other_tasks = [name for name in given if name != main and (main, name) not in self.history.bonuses]

        scores = given[main].copy()
        rewards = np.where(applies[main], main, "").astype(object)
        status = np.where(applies[main], Status.SCORED, Status.UNSCORED).astype(np.int8)
        for name in other_tasks:
            rows = applies[name] & (status == Status.UNSCORED)
            if main == self.score_from:
                status[rows] = Status.OTHER_TASK
            else:
                scores[rows] = given[name][rows]
                rewards[rows] = name
                status[rows] = Status.SCORED

        # A reward with a gold column leaves a row of its own task unscored only if it cannot read the gold answer.
        for name in (main, *other_tasks):
            golds = self.scorer.gold_answers(name, columns)
            if golds is None:
                continue
            unreadable = status == Status.UNSCORED
            if other_tasks:  # then a row without a gold answer belongs to one of those
                unreadable &= np.array([gold not in (None, "") for gold in golds], bool)
            status[unreadable] = Status.UNREADABLE_GOLD
        return _TaskScores(scores, rewards, status)

    def _deciding(self, given: dict[str, np.ndarray], task_rewards: np.ndarray, set_names: np.ndarray) -> np.ndarray:
        """Returns the name of the reward that decides whether each reply is correct, or ""."""
        if not self.correct_from:
            return task_rewards
        named = np.where(np.isnan(given[self.correct_from]), "", self.correct_from)
        applies = [self.correct_from in self.scorer.applying_to(name) for name in set_names]
        return np.where(applies, named, task_rewards)

    def _correct(
        self,
        given: dict[str, np.ndarray],
        deciding: np.ndarray,
        failed: np.ndarray,
        solved: Sequence[bool | None] | None,
    ) -> np.ndarray:
        """Decides which replies are correct. An environment's own verdict comes before the threshold."""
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
        """Logs the first failure of each kind in a run. The metrics count the rest."""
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
