"""What the processes of one run tell each other. With a single process, each of these is a plain call.

They are collectives: every process must make the same calls in the same order.
"""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from rljax.errors import UsageError

T = TypeVar("T")


class SharedError(UsageError):
    """An error that every process raises at the same point, so that they can still save a checkpoint together."""


def is_leader() -> bool:
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Returns every process's `value`, in order of process. It travels as JSON, so tuples arrive as lists."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value, default=jsonable).encode()
    with jax.set_mesh(None):
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        padded = text.ljust(max(1 << longest.bit_length(), 1024))  # few sizes, since each is compiled
        rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def gather_results(fn: Callable[[], T]) -> list[T]:
    """Calls `fn` in every process, and returns all the results. A UsageError in any is raised in all."""
    if jax.process_count() == 1:
        return [fn()]
    outcome: dict[str, Any]
    try:
        outcome = {"result": fn()}
    except UsageError as error:
        outcome = {"error": str(error)}
    outcomes = gather(outcome)
    for process, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise SharedError(f"In process {process}: {outcome['error']}")
    return [outcome["result"] for outcome in outcomes]


def on_leader(fn: Callable[[], T]) -> T:
    """Calls `fn` in the first process only. All wait for it, and get its result or its error."""
    if jax.process_count() == 1:
        return fn()
    outcome: dict[str, Any]
    try:
        outcome = {"result": fn() if is_leader() else None}
    except (UsageError, OSError) as error:
        outcome = {"error": str(error)}
    outcome = gather(outcome)[0]
    if "error" in outcome:
        raise UsageError(outcome["error"])
    return outcome["result"]


def jsonable(value: object) -> object:
    """The `default` for `json.dumps`: an array becomes a list, and anything else its text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
