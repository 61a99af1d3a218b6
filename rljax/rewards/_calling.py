"""Calling reward functions on one batch, so that a row on which a function fails costs only that row."""

import asyncio
import concurrent.futures
import copy
import dataclasses
import inspect
import math
from collections.abc import Awaitable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from rljax import watchdog
from rljax.config import Stage
from rljax.data.values import brief
from rljax.errors import UsageError
from rljax.rewards import parts
from rljax.rewards.background_loop import event_loop
from rljax.rewards.failures import CannotSee, Failure

# What every reward function may take as a parameter, besides the data's own columns.
SUPPLIED = frozenset(
    {
        "prompts", "completions", "completion_ids", "finished", "trainer_state", "log_metric", "log_extra",
        "models", "group_size", "training_set",
    }
)  # fmt: skip

Columns = Mapping[str, Sequence[Any]]  # each has an entry for each completion, of the type that the data gave it


@dataclasses.dataclass(frozen=True)
class Scores:
    """What the reward functions returned for a batch of N rows."""

    values: dict[str, np.ndarray]  # [N] for each function; NaN where it did not apply, or failed
    failures: dict[str, dict[int, Failure]]  # by function, then by row
    metrics: dict[str, list[float]]  # from `log_metric`
    extras: list[dict[str, Any]]  # from `log_extra` and `Parts`, a dict for each row


def required_inputs(stage: Stage) -> list[str]:
    """Returns the names of the values that a function cannot be called without."""
    required = []
    for parameter in inspect.signature(stage.fn).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        has_value = parameter.default is not parameter.empty or parameter.name in stage.settings
        if not is_variadic and not has_value:
            required.append(stage.inputs.get(parameter.name, parameter.name))
    return required


@dataclasses.dataclass
class _Call:
    """One call of a reward function on some rows. An `async` one may still be running."""

    name: str
    rows: Sequence[int]
    result: concurrent.futures.Future[object] = dataclasses.field(default_factory=concurrent.futures.Future)
    # What it logs is held here, and counts only if the call succeeds.
    metrics: list[tuple[str, float]] = dataclasses.field(default_factory=list)
    extras: dict[str, list[object]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class BatchCalls:
    """A batch that is being scored. Finishing a call writes its results into `scores`."""

    stages: Mapping[str, Stage]  # the reward functions, by name
    data_columns: set[str]  # the columns of the whole data, some of which this batch may lack
    columns: Columns
    trainer_state: object
    on_request: Mapping[str, object]  # only for a function that names them, and not for its **columns
    watch: watchdog.Watch
    scores: Scores

    def start(self, name: str, rows: Sequence[int], group_size: int) -> _Call:
        """Calls one function on some rows. A plain function runs to its end, and an `async` one is only started."""
        call = _Call(name, rows)
        arguments = self._arguments(call, group_size)
        self.watch.what = f"The reward {name!r}"
        try:
            result = self.stages[name].fn(**arguments)
            if inspect.iscoroutine(result):
                self.watch.coroutines.append(result)
                call.result = asyncio.run_coroutine_threadsafe(_await_list(result), event_loop())
            else:
                call.result.set_result(_as_list(result))
        except (Exception, SystemExit) as error:
            call.result.set_exception(error)
        return call

    def finish(self, call: _Call) -> Failure | None:
        """Waits for a call and stores its scores. If the call failed as a whole, it returns why instead."""
        name = call.name
        self.watch.what = f"The reward {name!r}"
        error = call.result.exception()
        if isinstance(error, SystemExit):
            raise UsageError(f"The reward {name!r} tried to end the program: {Failure.of(error).cause}")
        if isinstance(error, CannotSee):
            raise CannotSee(f"In the reward {name!r}: {error}") from error
        if error is not None:
            return Failure.of(error)
        values = call.result.result()
        if not isinstance(values, list):
            raise UsageError(
                f"The reward {name!r} returned {type(values).__name__} {brief(values)}. It must return a list with a "
                "number or None for each completion."
            )
        if len(values) != len(call.rows):
            return Failure(f"it returned {len(values)} rewards for {len(call.rows)} completions")

        for row, value in zip(call.rows, values, strict=True):
            if isinstance(value, Mapping):
                raise UsageError(
                    f"The reward {name!r} gave the dict {brief(value)} for a completion. It must give a number or "
                    "None. Other metrics can go to `log_metric`."
                )
            score = _as_score(value)
            if isinstance(score, Failure):
                self.scores.failures[name][row] = score
            else:
                self.scores.values[name][row] = score
            if isinstance(value, parts.Parts):
                self.scores.extras[row].setdefault(parts.COLUMN, {})[name] = list(map(dataclasses.asdict, value.parts))
        for key, value in call.metrics:
            self.scores.metrics[key].append(value)
        for key, column in call.extras.items():
            for row, value in zip(call.rows, column, strict=False):
                self.scores.extras[row][key] = value
        return None

    def retry_in_parts(self, whole: _Call, group_size: int) -> list[int]:
        """Scores what it can after a call on the whole batch has failed. Returns the rows that fail even alone."""
        failed = self._call_on_parts(whole.name, whole.rows, group_size)
        if group_size > 1:
            failed = self._call_on_parts(whole.name, list(failed), 1)
        failures = self.scores.failures[whole.name]
        failures.update(failed)
        # A function may compare the replies of a group, so what is left of each group is scored together again.
        for group in sorted({row // group_size for row in failed}):
            rest = [row for row in range(group * group_size, (group + 1) * group_size) if row not in failures]
            if len(rest) > 1:
                self.finish(self.start(whole.name, rest, len(rest)))
        return list(failed)

    def _call_on_parts(self, name: str, rows: Sequence[int], size: int) -> dict[int, Failure]:
        """Calls a function on each `size` rows apart. Returns the rows of the calls that failed, and why."""
        calls = [self.start(name, rows[first : first + size], size) for first in range(0, len(rows), size)]
        failed: dict[int, Failure] = {}
        for call in calls:
            failure = self.finish(call)
            if failure is not None:
                failed |= dict.fromkeys(call.rows, failure)
        return failed

    def _arguments(self, call: _Call, group_size: int) -> dict[str, object]:
        stage = self.stages[call.name]
        parameters = inspect.signature(stage.fn).parameters
        arguments: dict[str, Any] = {key: [values[row] for row in call.rows] for key, values in self.columns.items()}
        for column in self.data_columns.intersection(required_inputs(stage)):
            arguments.setdefault(column, [None] * len(call.rows))  # this batch may have no row of the sets that have it
        for key in ("prompts", "completions"):  # a function that edits its chats must not change the data set
            arguments[key] = list(map(_copied, arguments[key]))
        arguments["trainer_state"] = self.trainer_state
        arguments["log_metric"] = lambda name, value: call.metrics.append((name, float(value)))
        arguments["log_extra"] = lambda column, values: call.extras.update({column: list(values)})
        # `rljax.use` can feed a parameter from a column of another name.
        arguments |= {key: arguments[source] for key, source in stage.inputs.items() if source in arguments}
        for key, value in stage.settings.items():
            if value is not None or key not in arguments:  # a setting that is None gives way to a column
                arguments[key] = value
        on_request = {**self.on_request, "group_size": group_size}
        arguments |= {key: value for key, value in on_request.items() if key in parameters}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return arguments
        return {key: value for key, value in arguments.items() if key in parameters}


def _copied(value: object) -> object:
    """A chat with copies of its messages, or a copy of an image or an array. Text cannot be changed."""
    if isinstance(value, list | tuple):
        return list(map(copy.copy, value))
    return value if isinstance(value, str) else value.copy()  # type: ignore[attr-defined]


def _as_score(value: Any) -> float | Failure:
    """Reads what a function gave for one completion. None, for "does not apply", becomes NaN."""
    if value is None:
        return math.nan
    if isinstance(value, Exception):
        return Failure.of(value)
    try:
        score = float(value)
    except (TypeError, ValueError, OverflowError):
        return Failure(f"it gave {brief(value)}, which is not a number")
    if abs(score) <= np.finfo(np.float32).max:
        return score
    return Failure(f"it gave {score}, which is not finite")


def _as_list(result: Any) -> object:
    """Makes a list of a result that has its scores in order, such as an array. A generator's code runs only now."""
    if isinstance(result, Mapping | Set | str | bytes) or not np.iterable(result):
        return result
    return list(result)


async def _await_list(result: Awaitable[object]) -> object:
    return _as_list(await result)
