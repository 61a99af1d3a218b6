"""The pool of a run: it says which task takes each place of the data's order, and learns from how they went.

The order (`data/order.py`) still says which set a place belongs to, so the sets keep their shares. Each set is then
gone through in passes, and a pass leaves out the tasks that are skipped.
"""

import functools
import json
import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import images
from rljax.collection import Rollout
from rljax.config import Stage, at_least
from rljax.data import sets
from rljax.data.json_rows import Row
from rljax.data.tasks import Task
from rljax.data.tokenized import Drawn
from rljax.data.values import last_text
from rljax.errors import require
from rljax.learners.task_pool import _writing, records
from rljax.learners.task_pool._passes import next_pass
from rljax.learners.task_pool.new_tasks import TaskMaker
from rljax.learners.task_pool.records import Pool
from rljax.types import HostData, Metrics

log = logging.getLogger("rljax")

DEFAULTS = dict(skip=False, streak=8, retry=0.2, choose=None, parents=None, write=None, keep=None, every=10, count=32)
_PASSES, _WRITING = 2, 3  # the streams of random numbers, after those of the collector and the schedule
_ENDLESS = -1  # in place of the index of a task that the pool does not hold
_LABEL = 200  # the characters of a task that a checkpoint keeps, for those who read its pool


def is_on(config: ConfigDict) -> bool:
    """Whether a run has a pool. It refuses settings that make no sense."""
    if "pool" not in config:
        return False
    settings = config.pool
    at_least(config, 2, "pool.streak")
    at_least(config, 1, "pool.every", "pool.count")
    require(0 <= settings.retry < 1, f"pool.retry must be from 0 to below 1, not {settings.retry}.")
    for key in ("choose", "parents", "write", "keep"):
        is_function = settings[key] is None or callable(settings[key]) or isinstance(settings[key], ConfigDict)
        require(is_function, f"pool.{key} is a function. Set it in an experiment file.")
    require(settings.write or not (settings.parents or settings.keep), "pool.parents and pool.keep need pool.write.")
    return bool(settings.skip or settings.choose or settings.write)


class TaskPool:
    """What does not change of a run's pool. Its state is `ActorState.pool`, which `opened` takes up for a step."""

    def __init__(self, config: ConfigDict, maker: TaskMaker):
        self.config = config
        self.maker = maker
        self.order = maker.order
        self.choose = Stage.of(config.pool.choose) if config.pool.choose else None
        if self.choose:
            self.choose.check(set(_writing.INPUTS))
        self.writing = None
        if config.pool.write:
            self.order.require_finite("pool.write", "Make the source end.")
            self.order.grows_by = "pool.write"
            self.writing = _writing.Writing(config, maker, self.order.tasks.rows)
        require(
            any(map(math.isfinite, self.order.sizes.values())),
            "The pool needs tasks that repeat, and the source is endless. Use a finite source, or switch the pool off.",
        )
        # A later step's tasks are asked for at each step, and an endless source can only go back to its start.
        self.endless_at = functools.lru_cache((config.rollout.carry_over + 2) * config.rollout.prompts)(self.order.at)

    def check_models(self, lent: Mapping[str, object]) -> None:
        """Refuses a writer that names no model, before any step is spent."""
        for name in sorted(self.writing.models if self.writing else ()):
            require(
                name not in lent or lent[name] is not None,
                f"The pool's {name} is not set. Give --config.needs.{name}.path, or its url and model.",
            )

    def opened(self, state: HostData, step: int) -> "OpenPool":
        return OpenPool(self, state or self._first_state(), step)

    def _first_state(self) -> HostData:
        table = np.zeros(len(self.order.tasks), records.RECORD)
        table["id"] = np.arange(len(table))
        table["set"] = -1
        for index, name in enumerate(self.order.names):
            if math.isfinite(self.order.sizes[name]):
                table["set"][self.order.ids_of(name)] = index
        passes = [dict(number=0, stage=0, left=np.zeros(0, int), new=[]) for _ in self.order.names]
        return dict(names=self.order.names, records=table, written=[], labels={}, passes=passes, planned={})


class OpenPool:
    """The pool during one step. It works on a copy of the state, so a step that fails leaves no trace.

    A task's *index* is its place in the records: the data's tasks come first, and then the written ones.
    """

    def __init__(self, pool: TaskPool, state: HostData, step: int):
        self._pool = pool
        self._order = pool.order
        self._settings = pool.config.pool
        self._step = step
        self._records: np.ndarray = state["records"].copy()
        self._written: list[Row] = list(state["written"])
        self._labels: dict[int, str] = dict(state["labels"])
        # Of each set: the present pass's number and stage of the curriculum, what is left of it, and the new tasks.
        self._passes = [each | {"new": list(each["new"])} for each in state["passes"]]
        self._planned: dict[int, list[int]] = dict(state["planned"])  # the indices of this step and later ones
        self._busy = {index for indices in self._planned.values() for index in indices} - {_ENDLESS}
        self._counts = dict.fromkeys(("retried", "woken"), 0)
        if pool.writing:
            self._counts |= {f"new/{name}": 0 for name in _writing.COUNTS}

    @property
    def state(self) -> HostData:
        """For the next step."""
        return dict(
            names=self._order.names,
            records=self._records,
            written=self._written,
            labels=self._labels,
            passes=self._passes,
            planned={step: indices for step, indices in self._planned.items() if step > self._step},
        )

    def draw_step(self, cursor: int, step: int) -> Drawn[Task]:
        """As `Order.draw_step`. A later step's tasks, once they have been drawn, stay as they are."""
        positions = self._order.positions_of_step(cursor, step)
        drawn, self._planned[step] = self._drawn(positions, self._planned.get(step))
        return drawn

    def draw(self, cursor: int, count: int) -> Drawn[Task]:
        """As `Order.draw`."""
        if not count:
            return Drawn([], cursor, 0)
        return self._drawn(range(cursor, cursor + count), None)[0]

    def _drawn(self, positions: Sequence[int], planned: Sequence[int] | None) -> tuple[Drawn[Task], list[int]]:
        tasks: list[Task] = []
        indices = []
        skipped = 0
        for place, position in enumerate(positions):
            name, earlier = self._order.place(position)
            found: list[Task] = []
            index = _ENDLESS
            if not math.isfinite(self._order.sizes[name]):
                found, unusable = self._pool.endless_at(position)
                skipped += unusable
            while not found:
                index = planned[place] if planned else self._next(name, earlier)
                found = self._tasks_at(index)
                if not found:  # a row of a large set, which is too long
                    self._records["set"][index] = -1
                    skipped += 1
            tasks += found
            indices.append(index)
        return Drawn(tasks, positions[-1] + 1, skipped), indices

    def _tasks_at(self, index: int) -> list[Task]:
        number = index - len(self._order.tasks)
        if number < 0:
            return self._order.tasks.at(index)[0]
        return [self._pool.maker.encoded(self._written[number], number)]

    def _next(self, name: str, earlier: int) -> int:
        """Returns the index of the task for a set's place, after so many `earlier` ones."""
        present = self._passes[self._order.names.index(name)]
        if present["new"] and earlier % 2:  # so new tasks are trained on soon, and never crowd out the data
            index = present["new"].pop(0)
        else:
            stage = self._order.stage_of(name, earlier)
            if not len(present["left"]) or stage != present["stage"]:
                present |= dict(number=present["number"] + 1, stage=stage)
                present["left"] = self._new_pass(name, earlier)
            index = int(present["left"][0])
            present["left"] = present["left"][1:]
        self._busy.add(index)
        return index

    def _new_pass(self, name: str, earlier: int) -> np.ndarray:
        which = self._order.names.index(name)
        present = self._passes[which]
        is_ready = self._records["written_at"] > 0
        is_ready[present["new"]] = False
        is_ready[self._order.ids_of(name, earlier)] = True
        indices = np.flatnonzero(is_ready & (self._records["set"] == which))
        require(len(indices), f"None of the training prompts of {name or 'the data'} at this stage can be used.")
        rng = np.random.default_rng([self._pool.config.seed, which, _PASSES, present["number"]])
        if self._pool.choose:
            chosen = np.asarray(self._pool.choose({"pool": self._view(indices), "step": self._step, "rng": rng}))
            require(
                chosen.shape == indices.shape and chosen.dtype == bool,
                f"pool.choose must give True or False for each of the {len(indices)} tasks.",
            )
            self._records["unchosen"][indices] = ~chosen
        skipped = self._skipped()[indices]
        taken = next_pass(
            self._records[indices],
            skipped,
            streak=self._settings.streak,
            retry=self._settings.retry,
            least=math.ceil(self._order.shares[name] * self._pool.config.rollout.prompts),
            step=self._step,
            busy=self._records["id"][sorted(self._busy)].tolist(),
            rng=rng,
        )
        if skipped.any() and present["number"].bit_count() == 1:  # passes may be short, so ever fewer are told of
            log.info(
                f"Step {self._step}: pass {present['number']} over {name or 'the tasks'} takes {(~skipped).sum()} of "
                f"{len(indices)}, and gives {skipped[taken].sum()} of the {skipped.sum()} skipped ones another chance."
            )
        return indices[taken]

    def _skipped(self) -> np.ndarray:
        return records.are_skipped(self._records, self._settings.skip, self._settings.streak)

    def _row(self, index: int) -> Row:
        data = self._order.tasks.rows
        return data[index] if index < len(data) else self._written[index - len(data)]

    def _view(self, indices: np.ndarray) -> Pool:
        return Pool.of(self._records[indices], self._order.names, lambda: list(map(self._row, indices.tolist())))

    def note(self, transcripts: Sequence[Row]) -> None:
        """Adds all that the step has scored to the records."""
        skipped = self._skipped()
        retried = []
        ids = self._records["id"]  # in rising order
        for task_id, outcomes in records.outcomes_by_task(transcripts, self._pool.config.correct.reward).items():
            index = int(np.searchsorted(ids, task_id))
            if index == len(ids) or ids[index] != task_id or self._records["set"][index] < 0:
                continue  # it is of an endless set, or the collector's own
            records.note(self._records[index], outcomes, self._step, self._settings.streak)
            if index not in self._labels and not self._records["written_at"][index]:
                self._labels[index] = _label(self._row(index), bool(self._pool.maker.encoder.env))
            if skipped[index]:
                retried.append(index)
        self._counts["retried"] = len(retried)
        self._counts["woken"] = int((~self._skipped()[retried]).sum())

    @property
    def writes_now(self) -> bool:
        return bool(self._pool.writing) and self._step % self._settings.every == 0

    def write(self, rollout: Rollout, models: Mapping[str, object]) -> None:
        """Adds a round of new tasks. What the filter has sampled of them is the start of their records."""
        assert self._pool.writing
        config = self._pool.config
        rng = np.random.default_rng([config.seed, self._step, _WRITING])
        view = self._view(np.flatnonzero(self._records["set"] >= 0))
        result = self._pool.writing(view, self._written, self._step, rng, {"rollout": rollout, "models": models})
        outcomes = records.outcomes_by_task(rollout.transcripts, config.correct.reward)
        added = np.zeros(len(result.tasks), records.RECORD)
        for place, task in enumerate(result.tasks):
            name = self._pool.maker.set_name(task.row)
            which = self._order.names.index(name)
            added["id"][place] = self._order.id_beyond(len(self._written), name)
            added["set"][place] = which
            added["written_at"][place] = self._step
            if task.id in outcomes:
                records.note(added[place], outcomes[task.id], self._step, self._settings.streak)
            self._passes[which]["new"].append(len(self._records) + place)
            self._written.append(task.row)
        self._records = np.concatenate([self._records, added])
        self._counts |= {f"new/{name}": count for name, count in result.counts.items()}

    def metrics(self) -> Metrics:
        """The shares are of all the pool's tasks."""
        held = self._records["set"] >= 0
        rates = self._records["rate"][held]
        seen = self._records["visits"][held] > 0
        metrics: Metrics = {
            "seen": float(seen.mean()),
            "always_solved": float((seen & (rates == 1)).mean()),
            "never_solved": float((seen & (rates == 0)).mean()),
            "skipped": float(self._skipped()[held].mean()),
            **self._counts,
        }
        if self._pool.writing:
            metrics["written"] = len(self._written)
        return {f"pool/{name}": value for name, value in metrics.items()}


def _label(row: Row, of_environment: bool) -> str:
    """The start of a task's last message. An environment's tasks may share theirs, so their columns come first."""
    text = last_text(row["prompt"] or "") or ""
    columns = {name: value for name, value in row.items() if name not in ("prompt", sets.COLUMN)}
    if of_environment and columns:
        text = f"{json.dumps(columns, ensure_ascii=False, default=lambda value: type(value).__name__)} {text}"
    return images.without_images(text, "[image]")[:_LABEL]
