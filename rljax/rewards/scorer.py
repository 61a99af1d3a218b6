"""Calling users' reward functions, so that one bad row costs that row and nothing more."""

import asyncio
import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import inspect
import logging
import math
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import watchdog
from rljax.config import Stage, bind
from rljax.data.values import brief
from rljax.errors import require
from rljax.rewards.failures import Failure

log = logging.getLogger("rljax")

# What every reward function may ask for, besides the data's own columns.
ROW_NAMES = ("prompts", "completions", "completion_ids", "finished")
_CALL_NAMES = ("trainer_state", "log_metric", "log_extra")
_ON_REQUEST = ("models", "group_size")  # only for a function that names them, and not for its **columns


def weighted(fn: Callable[..., Any], weight: float = 1.0, **settings: Any) -> ConfigDict:
    """A config node for a reward function, with its weight in the sum of rewards and its keyword-only settings."""
    result = bind(fn, **settings)
    require("weight" not in result, "A reward function may not have a setting named 'weight'.")
    for name in {*ROW_NAMES, *_CALL_NAMES, *_ON_REQUEST} & set(result):
        del result[name]
    result.weight = float(weight)
    return result


@dataclasses.dataclass(frozen=True)
class TrainerState:
    global_step: int  # updates made so far
    max_steps: int
    epoch: float


@dataclasses.dataclass(frozen=True)
class Scores:
    """What the reward functions said of some rows."""

    values: dict[str, np.ndarray]  # NaN where a function did not apply, or failed
    failures: dict[str, dict[int, Failure]]  # by function, then by row
    metrics: dict[str, list[float]]  # from `log_metric`
    extras: list[dict[str, Any]]  # from `log_extra`, a dict for each row


class Scorer:
    """The reward functions of a run. Together they may take `timeout` seconds on a batch; with 0, any time."""

    def __init__(self, config: Mapping[str, Any] | ConfigDict, columns: set[str], timeout: float = 0.0):
        require(config, "config.rewards is empty. Give it at least one reward function.")
        self.stages = {name: Stage.of(node) for name, node in config.items()}
        self.weights = {name: 1.0 if callable(node) else node.get("weight", 1.0) for name, node in config.items()}
        self.timeout = timeout
        known = {*columns, *ROW_NAMES, *_CALL_NAMES, *_ON_REQUEST}
        for name, stage in self.stages.items():
            if hasattr(stage.fn, "check"):
                stage.fn.check(**stage.settings)
            for parameter in inspect.signature(stage.fn).parameters.values():
                column = stage.inputs.get(parameter.name, parameter.name)
                optional = parameter.default is not parameter.empty or parameter.name in stage.settings
                require(
                    optional or column in known or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL),
                    f"The reward {name!r} needs {column!r}, which is not a column of the data. "
                    f"It can have: {', '.join(sorted(known))}.",
                )
        self.models: dict[str, Any] = {}  # of `config.needs`
        self.reported: set[Any] = set()  # the kinds of failure that the user has been told of

    @property
    def uses_models(self) -> bool:
        return any("models" in stage.needs for stage in self.stages.values())

    def gold_answers(self, name: str, columns: Mapping[str, Sequence[Any]]) -> Sequence[Any] | None:
        """Those of a function that gives None only where it cannot read them."""
        stage = self.stages[name]
        parameter = getattr(stage.fn, "gold_column", "")
        return columns.get(stage.inputs.get(parameter, parameter))

    def __call__(self, columns: Mapping[str, list[Any]], state: TrainerState, group_size: int = 1) -> Scores:
        count = len(columns["completions"])
        scores = Scores(
            {name: np.full(count, np.nan, np.float32) for name in self.stages},
            {name: {} for name in self.stages},
            collections.defaultdict(list),
            [{} for _ in range(count)],
        )
        if not count:
            return scores
        # A process that left a model's computation would keep the others waiting in it.
        alone = not self.uses_models or jax.process_count() == 1
        with watchdog.watching("A reward", self.timeout, heeds_sigterm=alone) as watch:
            start = functools.partial(self._start, columns, state, scores, watch)
            # Everything is started before anything is awaited, so that async functions overlap.
            whole = {name: start(name, range(count), group_size) for name in self.stages}
            for name, finish in whole.items():
                if (failure := finish()) is None:
                    continue
                # To find the rows that it fails on, it is called again for each group, and then for each row.
                failed = dict.fromkeys(range(count), failure)
                for size in dict.fromkeys((group_size, 1)):
                    parts = [range(i, i + size) for i in failed if i % size == 0]
                    calls = [(rows, start(name, rows, size)) for rows in parts]
                    failed = {i: failure for rows, call in calls if (failure := call()) for i in rows}
                scores.failures[name].update(failed)
                # A function may compare the replies of a group, so what is left of one is scored together.
                for first in {row - row % group_size for row in failed}:
                    rest = [row for row in range(first, first + group_size) if row not in scores.failures[name]]
                    if len(rest) > 1:
                        start(name, rest, len(rest))()
                if not failed and name not in self.reported:
                    self.reported.add(name)
                    log.warning(f"The reward {name!r} failed on a batch, but on none of its parts: {finish().cause}")
        return scores

    def _start(
        self,
        columns: Mapping[str, list[Any]],
        state: TrainerState,
        scores: Scores,
        watch: watchdog.Watch,
        name: str,
        rows: Sequence[int],
        group_size: int,
    ) -> Callable[[], Any]:
        """Calls one function on some rows. The result waits for it, stores what it gave, and returns any `Failure`."""
        stage = self.stages[name]
        metrics: list[tuple[str, float]] = []
        extras: dict[str, list[Any]] = {}
        arguments: dict[str, Any] = {key: [values[i] for i in rows] for key, values in columns.items()}
        for key in ("prompts", "completions"):  # a function that edits its chats must not change the data set
            arguments[key] = [chat if isinstance(chat, str) else list(map(copy.copy, chat)) for chat in arguments[key]]
        arguments |= {
            "trainer_state": state,
            "log_metric": lambda name, value: metrics.append((name, float(value))),
            "log_extra": lambda column, values: extras.update({column: list(values)}),
        }
        arguments |= {key: arguments[source] for key, source in stage.inputs.items() if source in arguments}
        arguments |= {key: value for key, value in stage.settings.items() if value is not None or key not in arguments}
        parameters = inspect.signature(stage.fn).parameters
        on_request = {"models": self.models, "group_size": group_size}
        arguments |= {key: value for key, value in on_request.items() if key in parameters}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in parameters}
        watch.what = f"The reward {name!r}"
        future = _call(stage.fn, arguments, watch)

        def finish() -> Failure | None:
            watch.what = f"The reward {name!r}"
            error = future.exception()
            require(
                not isinstance(error, SystemExit),
                f"The reward {name!r} tried to end the program: {Failure.of(error).cause if error else ''}",
            )
            if error:
                return Failure.of(error)
            given = future.result()
            require(
                isinstance(given, list),
                f"The reward {name!r} returned {type(given).__name__} {brief(given)}. It must return a list with a "
                "number or None for each completion.",
            )
            if len(given) != len(rows):
                return Failure(f"it returned {len(given)} rewards for {len(rows)} completions")
            for row, value in zip(rows, given, strict=True):
                require(
                    not isinstance(value, Mapping),
                    f"The reward {name!r} gave the dict {brief(value)} for a completion. It must give a number or "
                    "None. Other figures can go to `log_metric`.",
                )
                score = _number(value)
                if isinstance(score, Failure):
                    scores.failures[name][row] = score
                else:
                    scores.values[name][row] = score
            for key, value in metrics:
                scores.metrics[key].append(value)
            for key, column in extras.items():
                for i, value in zip(rows, column, strict=False):
                    scores.extras[i][key] = value
            return None

        return finish


def _number(value: Any) -> float | Failure:
    """One completion's score; NaN where the function does not apply."""
    if value is None:
        return math.nan
    if isinstance(value, Exception):
        return Failure.of(value)
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError):
        return Failure(f"it gave {brief(value)}, which is not a number")
    return score if abs(score) <= np.finfo(np.float32).max else Failure(f"it gave {score}, which is not finite")


def _call(fn: Callable[..., Any], arguments: dict[str, Any], watch: watchdog.Watch) -> concurrent.futures.Future[Any]:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    try:
        result = fn(**arguments)
        if inspect.iscoroutine(result):
            watch.coroutines.append(result)
            return asyncio.run_coroutine_threadsafe(_awaited(result), event_loop())
        future.set_result(_listed(result))
    except (Exception, SystemExit) as error:
        future.set_exception(error)
    return future


async def _awaited(coroutine: Any) -> Any:
    return _listed(await coroutine)


def _listed(result: Any) -> Any:
    """A list, if it is anything that has its scores in order. A generator's own code runs only now."""
    unordered = isinstance(result, Mapping | Set | str | bytes)
    return result if unordered or not np.iterable(result) else list(result)


def event_loop() -> asyncio.AbstractEventLoop:
    with _STARTING:  # many threads may be the first to ask
        return _started_loop()


_STARTING = threading.Lock()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    # Its own thread, since a notebook's is already running a loop; and one for good, since clients bind to theirs.
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit):  # a task that exits stops the loop, which others are waiting on
                loop.run_forever()

    threading.Thread(target=run, daemon=True, name="rljax-rewards").start()
    return loop
