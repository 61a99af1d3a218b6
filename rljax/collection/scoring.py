"""What all rollouts share: calling the rewards, and keeping the counts and transcripts for a step's log."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rljax.collection import transcripts
from rljax.collection.assembly import graded_extras
from rljax.data.json_rows import Row
from rljax.data.tasks import Task
from rljax.rewards.failures import Failure
from rljax.rewards.grading import Grader, Grades, Status
from rljax.rewards.scorer import Scorer, TrainerState
from rljax.rewards.shares import score_in_shares
from rljax.types import Metrics, Rollouts

Columns = dict[str, list[Any]]  # the arguments of reward functions, each with an item for every response


@dataclasses.dataclass
class Numbering:
    """The groups and the responses that a step has scored so far. A `Rollout` shares it with its copies."""

    groups: int = 0
    samples: int = 0


@dataclasses.dataclass(kw_only=True)
class Scoring:
    """The part of a rollout that does not depend on what is sampled. A new one is made for each step."""

    scorer: Scorer  # internal
    grader: Grader  # internal
    group_size: int
    key: jax.Array
    trainer_state: TrainerState  # internal
    rounds: int = 0  # internal: how many random keys have been drawn from `key`
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    logged: dict[str, list[float]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )  # internal
    transcripts: list[Row] = dataclasses.field(default_factory=list)  # internal
    numbering: Numbering = dataclasses.field(default_factory=Numbering)  # internal

    def __post_init__(self) -> None:
        if self.scorer.schedules:
            self.scorer = self.scorer.at(self.trainer_state)
            self.grader.scorer = self.scorer

    def next_key(self) -> jax.Array:
        """Returns a random key that this step has not used yet."""
        key = jax.random.fold_in(self.key, self.rounds)
        self.rounds += 1
        return key

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Adds the seconds that the block takes to the metric `name`."""
        started = time.perf_counter()
        yield
        self.counts.update({name: time.perf_counter() - started})

    def task_columns(self, tasks: Sequence[Task]) -> Columns:
        """Internal: returns the tasks' data as reward functions get it: a list for each column, with None for gaps."""
        names = dict.fromkeys(name for task in tasks for name in task.row)
        columns = {name: [task.row.get(name) for task in tasks] for name in names}
        columns["prompts"] = columns.pop("prompt")
        return columns

    def grade(
        self,
        tasks: Sequence[Task],
        columns: Columns,
        shown: list[Row],
        episodes: Mapping[int, Failure] | None = None,
        solved: Sequence[bool | None] | None = None,
    ) -> Grades:
        """Internal: calls the reward functions on N responses, and adds each to the step's transcripts.

        Args:
          tasks: those of the groups, which are equally large and follow each other.
          columns: what the reward functions get.
          shown: each response's `transcripts.of_reply` or `transcripts.of_episode`.
          episodes: the environment's failures, by the index of their response.
          solved: the environment's verdict on each response, where it has one.
        """
        group_size = len(shown) // len(tasks)
        with self.timed("time/score"), jax.profiler.TraceAnnotation("score"):
            scores = score_in_shares(self.scorer, columns, self.trainer_state, group_size)
        grades = self.grader(scores, columns, episodes, solved)
        self.counts["reward/errors"] += int((grades.status == Status.FAILED).sum())
        self.counts["reward/unavailable"] += int((grades.status == Status.UNAVAILABLE).sum())
        for name, logged in scores.metrics.items():
            self.logged[name] += logged
        of_groups = [transcripts.of_task(task, self.numbering.groups + p) for p, task in enumerate(tasks)]
        for i, row in enumerate(shown):
            row[transcripts.TOKENS]["sample_id"] = self.numbering.samples + i
            transcript = of_groups[i // group_size] | row | transcripts.of_grades(grades, i)
            transcript["finished"] = columns["finished"][i]
            self.transcripts.append(transcript | transcripts.of_logged(scores.extras[i]))
        self.numbering.groups += len(tasks)
        self.numbering.samples += len(shown)
        return grades

    def with_grades(self, batch: Rollouts, grades: Grades) -> Rollouts:
        """Internal: adds to the batch that was graded last each function's scores, and the ids of its transcripts."""
        shape = batch.valid.shape
        sample_ids = [row[transcripts.TOKENS]["sample_id"] for row in self.transcripts[-batch.valid.size :]]
        return batch.adding(**graded_extras(grades, shape), sample_ids=np.array(sample_ids, np.int32).reshape(shape))

    def note_origin(self, batch: Rollouts, origin: str) -> None:
        """Internal: says in the transcripts of the batch that was scored last where its rows came from."""
        for row in self.transcripts[-batch.valid.size :]:
            row["origin"] = origin

    def whole_set_reward(self, columns: Columns) -> float:
        """Internal: the weighted sum of the rewards of a whole set, or NaN if one fails. It logs nothing."""
        scorer = self.scorer.whole_set_scorer
        if scorer is None:
            return 0.0
        with self.timed("time/score"):
            scores = score_in_shares(scorer, columns, self.trainer_state, len(columns["completions"]))
        if any(scores.failures.values()):
            return float("nan")
        # A reward that is for some data sets has its score only on their rows.
        own = {name: values[~np.isnan(values)] for name, values in scores.values.items()}
        return sum(scorer.weights[name] * float(values[0]) for name, values in own.items() if len(values))

    def metrics(self, rollouts: Rollouts) -> Metrics:
        """Internal: returns the metrics of the batch that the collector made, and all that the step has counted."""
        sampled = rollouts.mask.any(-1)
        rewards = rollouts.rewards[rollouts.valid & sampled]
        by_function = {name: rollouts.extras[f"reward_{name}"] for name in self.scorer.stages}
        return {
            "reward/mean": mean(rewards),
            "reward/std": mean(np.square(rewards - mean(rewards))) ** 0.5,
            **{f"rewards/{name}": mean(values[~np.isnan(values)]) for name, values in by_function.items()},
            **{f"reward_weights/{name}": self.scorer.weights[name] for name in self.scorer.schedules},
            "reward/unscored": int((sampled & ~rollouts.valid).sum()),
            **self.counts,
            **self.logged_means(),
        }

    def logged_means(self) -> Metrics:
        """Internal: returns the mean of each metric that the rewards have given to `log_metric`."""
        return {f"logged/{name}": mean(np.array(values)) for name, values in sorted(self.logged.items())}


def mean(values: np.ndarray) -> float:
    """Returns the mean in float64, or NaN if there are no values."""
    return float(values.mean(dtype=np.float64)) if values.size else float("nan")
