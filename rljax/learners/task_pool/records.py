"""What the pool remembers of each task, and the view of it that users' functions get."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rljax.data.json_rows import Row

# A task's record. These names are part of the stored format.
RECORD = np.dtype(
    [
        ("id", "i8"),
        ("set", "i4"),  # its index among the sets that are trained on; -1 for a task that is never drawn
        ("written_at", "i4"),  # the step; 0 for a row of the data
        ("last_step", "i4"),  # at which it was last sampled
        ("visits", "i4"),  # the steps at which it was
        ("responses", "i4"),
        ("solved", "i4"),
        ("rate", "f4"),
        ("best_rate", "f4"),
        ("rate_sum", "f4"),  # over visits
        ("rate_moment", "f4"),  # the sum of each visit's rate times its number, from 0
        ("score", "f4"),
        ("spread", "f4"),
        ("last_score", "f4"),
        ("streak", "i4"),  # the latest responses that all had that score
        ("unchosen", "?"),  # `pool.choose` left it out of the present pass
    ]
)
_PATIENCE = 4  # times as long a streak is asked of a task whose scores have ever differed
_NOT_THE_POLICYS = ("written", "another model")  # values of a transcript's "origin"


class Outcome(NamedTuple):
    """How one response did."""

    score: float
    reward: float
    correct: bool


@dataclasses.dataclass(frozen=True)
class Pool:
    """N tasks of a run with their statistics, as the functions of `config.pool` get them. Each array is [N].

    A rate or a score is NaN for a task that has not been sampled yet.

    Attributes:
      ids: the tasks' ids, as in `samples.jsonl` and a batch's `task_ids`.
      sets: the name of each task's dataset.
      written_at: the step at which each task was generated; 0 for a row of the data.
      responses: how many responses to each task have been scored.
      rates: the success rate in each task's last group. With groups smaller than `pool.streak`, it is a moving average.
      best_rates: the highest that each success rate has been.
      trends: the least-squares slope of the success rate from group to group; 0 after a single group.
      scores: the mean score of the same responses that give the success rate.
      spreads: the highest reward in each task's last group, minus the lowest.
    """

    ids: np.ndarray
    sets: np.ndarray
    written_at: np.ndarray
    responses: np.ndarray
    rates: np.ndarray
    best_rates: np.ndarray
    trends: np.ndarray
    scores: np.ndarray
    spreads: np.ndarray
    read_rows: Callable[[], list[Row]] = dataclasses.field(repr=False)  # internal

    @classmethod
    def of(cls, records: np.ndarray, names: Sequence[str], read_rows: Callable[[], list[Row]]) -> "Pool":
        """Internal: the view of some records. `names` are the sets that are trained on."""

        def if_seen(values: np.ndarray) -> np.ndarray:
            return np.where(records["visits"] > 0, values, np.nan)

        return cls(
            ids=records["id"].copy(),
            sets=np.array(names, object)[records["set"]],
            written_at=records["written_at"].copy(),
            responses=records["responses"].copy(),
            rates=if_seen(records["rate"]),
            best_rates=if_seen(records["best_rate"]),
            trends=if_seen(_slopes(records)),
            scores=if_seen(records["score"]),
            spreads=if_seen(records["spread"]),
            read_rows=read_rows,
        )

    @functools.cached_property
    def rows(self) -> list[Row]:
        """The row of each task. These are the run's own rows, so do not change them."""
        return self.read_rows()

    def __len__(self) -> int:
        return len(self.ids)


def _slopes(records: np.ndarray) -> np.ndarray:
    count = records["visits"].astype(float)
    covariance = records["rate_moment"] - (count - 1) / 2 * records["rate_sum"]
    variance = count * (count**2 - 1) / 12  # the sum of squares of 0, 1, ... about their mean
    return np.round(covariance / np.maximum(variance, 0.5), 5)


def outcomes_by_task(transcripts: Sequence[Row], deciding: str = "") -> dict[int, list[Outcome]]:
    """Returns the outcomes of all that a step has scored, whether or not its collector kept them.

    Written solutions and other models' replies count only in a step that has nothing else. `deciding` is
    `correct.reward`, whose score stands for the task's where it has one.
    """
    scored = [row for row in transcripts if row["reward"] is not None and row["score"] is not None]
    own = [row for row in scored if row.get("origin") not in _NOT_THE_POLICYS]
    by_task = collections.defaultdict(list)
    for row in own or scored:
        score = row["rewards"].get(deciding)
        by_task[row["task"]].append(Outcome(row["score"] if score is None else score, row["reward"], row["correct"]))
    return dict(by_task)


def note(record: np.void, outcomes: Sequence[Outcome], step: int, window: int) -> None:
    """Adds a step's outcomes to a task's record, in place. Its rate is that of about the last `window` responses."""
    scores, rewards, correct = np.array(outcomes, np.float32).T
    count = len(outcomes)
    earlier = min(int(record["responses"]), max(window - count, 0))
    record["rate"] = (earlier * record["rate"] + correct.sum()) / (earlier + count)
    record["score"] = (earlier * record["score"] + scores.sum()) / (earlier + count)
    record["best_rate"] = max(record["best_rate"], record["rate"])
    record["rate_sum"] += correct.mean()
    record["rate_moment"] += record["visits"] * correct.mean()
    record["spread"] = np.ptp(rewards)
    if np.ptp(scores) or np.ptp(correct):
        record["streak"] = 0
    elif scores[0] == record["last_score"]:
        record["streak"] += count
    else:
        record["streak"] = count
    record["last_score"] = scores[0]
    record["responses"] += count
    record["solved"] += correct.sum()
    record["visits"] += 1
    record["last_step"] = step


def evidence(records: np.ndarray, streak: int) -> np.ndarray:
    """Each task's run of equal scores, as a multiple of what it takes to be skipped.

    That is `streak` responses, or more for a task whose scores have ever differed. One that is solved a tenth of the
    time fails eight times running in two groups of five, and is just the kind that there is most to learn from.
    """
    has_varied = records["streak"] < records["responses"]
    return records["streak"] / (streak * np.where(has_varied, _PATIENCE, 1))


def are_skipped(records: np.ndarray, skip: bool, streak: int) -> np.ndarray:
    """Marks the tasks that `pool.choose` has left out, and with `skip` those whose scores have long been equal."""
    if skip:
        return records["unchosen"] | (evidence(records, streak) >= 1)
    return records["unchosen"].copy()
