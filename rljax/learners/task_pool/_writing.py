"""One round of writing: parents are drawn, the writer gives rows, and the checks and the filter drop some."""

import collections
import copy
import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import hosts
from rljax.config import Stage, function_name
from rljax.data.json_rows import Row
from rljax.data.tasks import Task
from rljax.errors import Unavailable, require, unknown
from rljax.learners.task_pool._asking import POLICY, ask_model
from rljax.learners.task_pool._rules import evenly
from rljax.learners.task_pool.new_tasks import HELD_OUT, MALFORMED, TaskMaker
from rljax.learners.task_pool.records import Pool

log = logging.getLogger("rljax")

KEPT = "kept"
_DUPLICATE = "duplicate"
_FILTERED = "filtered"
_UNAVAILABLE = "unavailable"
COUNTS = (KEPT, MALFORMED, HELD_OUT, _DUPLICATE, _FILTERED, _UNAVAILABLE)
INPUTS = frozenset({"pool", "step", "rng"})  # of every function of `config.pool`
_WITH_MODELS = INPUTS | {"rollout", "models"}


@dataclasses.dataclass
class Round:
    """What came of one round."""

    tasks: list[Task] = dataclasses.field(default_factory=list)  # that were kept
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class Writing:
    """The functions `parents`, `write` and `keep` of `config.pool`, checked and ready to run."""

    def __init__(self, config: ConfigDict, maker: TaskMaker, rows: Sequence[Row]):
        settings = config.pool
        self._count = settings.count
        self._maker = maker
        self._parents = Stage.of(settings.parents or evenly)
        self._write = Stage.of(settings.write)
        self._keep = Stage.of(settings.keep) if settings.keep else None
        self._parents.check(set(INPUTS))
        self._write.check({*_WITH_MODELS, "parents"})
        if self._keep:
            self._keep.check({*_WITH_MODELS, "tasks"})
        require(
            "parents" in self._write.needs or not settings.parents,
            f"pool.parents is set, but {function_name(self._write.fn)} does not ask for `parents`.",
        )
        if hasattr(self._write.fn, "check_rows"):
            self._write.fn.check_rows(rows, **self._write.settings)
        others = {*config.needs, *config.recipe.models}
        self.models: set[str] = set()  # the names of the other models that it needs
        if self._write.fn is ask_model:
            self.models = {self._asked_model(others)} - {POLICY}
        elif "models" in self._write.needs:
            self.models = others
        if self._keep and "models" in self._keep.needs:
            self.models = others

    def _asked_model(self, others: set[str]) -> str:
        name = self._write.settings["model"]
        if name not in {POLICY, *others}:
            raise unknown("model in pool.write.model", name, {POLICY, *others})
        require(
            name != POLICY or self._maker.encoder.policy.tokenizer.chat_template,
            "ask_model puts its request in a chat, and the policy has no chat template. Name another model in "
            "pool.write.model, or give pool.write a function that uses `rollout.sample`.",
        )
        return name

    def __call__(
        self, pool: Pool, written: Sequence[Row], step: int, rng: np.random.Generator, given: Mapping[str, object]
    ) -> Round:
        """Runs a round. `written` are the rows of earlier ones, and `given` has `rollout` and `models`."""
        inputs = {"pool": pool, "step": step, "rng": rng, **given}
        result = Round()
        if "parents" in self._write.needs:
            inputs["parents"] = self._drawn_parents(pool, inputs, rng)
            if not inputs["parents"]:
                log.info(f"Step {step}: pool.parents gives no task any weight, so none is written.")
                return result
        try:
            rows = self._well_formed(self._write(inputs), len(written), result.counts, step)
            tasks = self._new(rows, written, result.counts)
            result.tasks = self._filtered(tasks, inputs) if tasks else []
        except Unavailable as error:
            log.warning(f"Step {step}: no tasks were written, since a model was unavailable. {error}")
            result.counts[_UNAVAILABLE] += 1
            return result
        result.counts[KEPT] = len(result.tasks)
        result.counts[_FILTERED] = len(tasks) - len(result.tasks)
        dropped = [f"{result.counts[name]} {name.replace('_', ' ')}" for name in COUNTS[1:] if result.counts[name]]
        log.info(f"Step {step}: {len(result.tasks)} new tasks join the pool. Dropped: {', '.join(dropped) or 'none'}.")
        return result

    def _drawn_parents(self, pool: Pool, inputs: Mapping[str, object], rng: np.random.Generator) -> list[Row]:
        weights = np.asarray(self._parents(inputs), float)
        require(
            weights.shape == (len(pool),) and np.isfinite(weights).all() and (weights >= 0).all(),
            f"pool.parents must give a number of 0 or more for each of the {len(pool)} tasks. Note that `pool.rates` "
            "is NaN for a task that has not been sampled.",
        )
        if not weights.any():
            return []
        drawn = rng.choice(len(pool), self._count, p=weights / weights.sum())
        return [copy.deepcopy(pool.rows[index]) for index in drawn.tolist()]

    def _well_formed(self, given: object, first: int, counts: collections.Counter[str], step: int) -> list[Row]:
        require(
            isinstance(given, Iterable) and not isinstance(given, str | Mapping),
            f"pool.write must return a list of rows, not a {type(given).__name__}.",
        )
        assert isinstance(given, Iterable)
        rows = []
        faults = []
        for each in given:
            try:
                row = self._maker.checked(each)
                self._maker.encoded(row, first)
                rows.append(row)
            except ValueError as error:
                faults.append(str(error))
        # A writer may call a service or a clock of its own, and the processes must not drift apart.
        rows, faults = hosts.gather((rows, faults))[0]
        counts[MALFORMED] = len(faults)
        if faults:
            level = logging.INFO if rows else logging.WARNING
            total = len(rows) + len(faults)
            log.log(level, f"Step {step}: {len(faults)} of {total} written rows are malformed. The first: {faults[0]}")
        return rows

    def _new(self, rows: Sequence[Row], written: Sequence[Row], counts: collections.Counter[str]) -> list[Task]:
        """The tasks of those rows that are neither held out nor in the pool."""
        checks = self._maker.rows
        known = set(map(checks.key, written))
        tasks: list[Task] = []
        for row in rows:
            key = checks.key(row)
            if key in known or key in checks.training_keys:
                counts[_DUPLICATE] += 1
            elif checks.is_held_out(row):
                counts[HELD_OUT] += 1
            else:
                known.add(key)
                tasks.append(self._maker.encoded(row, len(written) + len(tasks)))
        return tasks

    def _filtered(self, tasks: list[Task], inputs: Mapping[str, object]) -> list[Task]:
        if not self._keep:
            return tasks
        verdicts = np.asarray(self._keep({**inputs, "tasks": list(tasks)}))
        require(
            verdicts.shape == (len(tasks),) and verdicts.dtype == bool,
            f"pool.keep must give True or False for each of the {len(tasks)} tasks.",
        )
        return [task for task, kept in zip(tasks, hosts.gather(verdicts.tolist())[0], strict=True) if kept]
