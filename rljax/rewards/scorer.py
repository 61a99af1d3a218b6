"""The reward functions of a run: checking them at set-up, and scoring a batch with all of them."""

import collections
import copy
import dataclasses
import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rljax import hosts, watchdog
from rljax.config import Stage
from rljax.data import sets as data_sets
from rljax.errors import require
from rljax.rewards._calling import SUPPLIED, BatchCalls, Columns, Scores, required_inputs
from rljax.rewards.weights import WeightSchedule, sets_of, weight_of

log = logging.getLogger("rljax")


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name that TRL's reward functions read."""

    global_step: int  # the steps that have been trained so far
    max_steps: int
    epoch: float


class Scorer:
    """The reward functions of a run.

    Args:
      config: `config.rewards`: for each name, a function or a node from `weighted`.
      columns: the names of the data's columns, which the functions may ask for.
      timeout: the seconds that all functions together may take on a batch; 0 for no limit.
      optional: whether the run can do without any function.
    """

    def __init__(
        self, config: Mapping[str, object] | ConfigDict, columns: set[str], timeout: float = 0.0, optional: bool = False
    ):
        require(config or optional, "config.rewards is empty. Give it at least one reward function.")
        self.stages = {name: Stage.of(node) for name, node in config.items()}
        self.weights = {name: weight_of(node) for name, node in config.items()}
        self.schedules = {name: schedule for name, node in config.items() if (schedule := WeightSchedule.of(node))}
        self.sets = {name: sets_of(node) for name, node in config.items()}  # empty for a function that scores all
        self.columns = set(columns)
        self.timeout = timeout
        self.models: dict[str, Any] = {}  # of `config.needs`; the learner fills it
        self.training_set: object = None  # a denoiser's `Examples`; its source sets it
        self.reported: set[object] = set()  # the kinds of failure that the user has been told of
        for name, stage in self.stages.items():
            if hasattr(stage.fn, "check"):
                stage.fn.check(**stage.settings)
            _check_parameters(name, stage, columns, "the data")

    @property
    def uses_models(self) -> bool:
        return any("models" in stage.needs for stage in self.stages.values())

    @property
    def has_whole_set_rewards(self) -> bool:
        """Whether any function scores a batch as one set, which must then not be split."""
        return any(hasattr(stage.fn, "of_whole_set") for stage in self.stages.values())

    @functools.cached_property
    def whole_set_scorer(self) -> "Scorer | None":
        """A scorer with only those functions, each giving every row the whole set's score. None if there are none."""
        if not self.has_whole_set_rewards:
            return None
        scorer = copy.copy(self)
        scorer.stages = {
            name: dataclasses.replace(stage, fn=stage.fn.of_whole_set)
            for name, stage in self.stages.items()
            if hasattr(stage.fn, "of_whole_set")
        }
        return scorer

    def at(self, state: TrainerState) -> "Scorer":
        """Returns a scorer with the weights of one step. It shares all else with this one."""
        scorer = copy.copy(self)
        scheduled = {name: each(state.global_step, state.max_steps) for name, each in self.schedules.items()}
        scorer.weights = self.weights | scheduled
        return scorer

    def applying_to(self, set_name: str) -> list[str]:
        """Returns the names of the functions that score a data set."""
        return [name for name, own in self.sets.items() if not own or set_name in own]

    def task_reward(self, set_name: str, preferred: str = "") -> str:
        """Returns the name of the function that says how well a set's tasks are solved, or "" if none scores it.

        That is the `preferred` one, or else the run's first, if it scores this set. If not, it is the first that names
        the set, since one that scores every set is likely to be a bonus.
        """
        applying = self.applying_to(set_name)
        candidates = [preferred, next(iter(self.stages)), *(name for name in applying if self.sets[name]), *applying]
        return next((name for name in candidates if name in applying), "")

    def check_columns(self, name: str, columns: Collection[str], of: str) -> None:
        """Refuses a function that needs another column than these, which are those `of` some part of the data."""
        _check_parameters(name, self.stages[name], columns, of)

    def gold_answers(self, name: str, columns: Columns) -> Sequence[object] | None:
        """Returns the column that a function is marked with by `marks.grades_against`, or None if it is not."""
        stage = self.stages[name]
        parameter = getattr(stage.fn, "gold_column", "")
        return columns.get(stage.inputs.get(parameter, parameter))

    def __call__(self, columns: Columns, state: TrainerState, group_size: int = 1) -> Scores:
        """Calls every function on a batch, in which each `group_size` consecutive rows share a prompt."""
        count = len(columns["completions"])
        scores = Scores(
            values={name: np.full(count, np.nan, np.float32) for name in self.stages},
            failures={name: {} for name in self.stages},
            metrics=collections.defaultdict(list),
            extras=[{} for _ in range(count)],
        )
        if not count:
            return scores
        # A process that left a model's computation would keep the others waiting in it.
        may_leave = not self.uses_models or hosts.count() == 1
        with watchdog.watching("A reward", self.timeout, heeds_sigterm=may_leave) as watch:
            on_request = {"models": self.models, "training_set": self.training_set}
            batch = BatchCalls(self.stages, self.columns, columns, state, on_request, watch, scores)
            # Everything is started before anything is awaited, so that async functions overlap.
            own_rows = {name: self._own_rows(name, columns) for name in self.stages}
            calls = [batch.start(name, rows, group_size) for name, rows in own_rows.items() if rows]
            for call in calls:
                failure = batch.finish(call)
                if failure is None:
                    continue
                if hasattr(self.stages[call.name].fn, "of_whole_set"):  # a part of a set has another score
                    scores.failures[call.name] |= dict.fromkeys(call.rows, failure)
                    continue
                failed_rows = batch.retry_in_parts(call, group_size)
                if not failed_rows and call.name not in self.reported:
                    self.reported.add(call.name)
                    log.warning(
                        f"The reward {call.name!r} failed on a batch, but on none of its parts when they were "
                        f"retried: {failure.cause}"
                    )
        return scores

    def _own_rows(self, name: str, columns: Columns) -> Sequence[int]:
        if not self.sets[name]:
            return range(len(columns["completions"]))
        cells = columns.get(data_sets.COLUMN, ())
        return [row for row, cell in enumerate(cells) if data_sets.as_name(cell) in self.sets[name]]


def _check_parameters(name: str, stage: Stage, columns: Collection[str], of: str) -> None:
    """Refuses a function with a required parameter that nothing will supply."""
    known = {*columns, *SUPPLIED}
    for column in required_inputs(stage):
        require(
            column in known,
            f"The reward {name!r} needs {column!r}, which is not a column of {of}. "
            f"It can have: {', '.join(sorted(known))}.",
        )
