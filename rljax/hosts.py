"""What the processes of one run tell each other. With a single process, each of these is a plain call.

They are collectives: every process must make the same calls in the same order.
"""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from rljax.errors import UsageError


class SharedError(UsageError):
    """One that every process raises at the same point, so that they can still save a checkpoint together."""


def is_leader() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's `value`, in order of process. It travels as JSON."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value, default=jsonable).encode()
    with jax.set_mesh(None):
        longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
        padded = text.ljust(max(1 << longest.bit_length(), 1024))  # few sizes, since each is compiled
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))]


def gather_results(fn: Callable[[], Any]) -> list[Any]:
    """What `fn` returns in every process. If it is refused in any, all raise that."""
    if jax.process_count() == 1:
        return [fn()]
    try:
        outcome = {"result": fn()}
    except UsageError as error:
        outcome = {"error": str(error)}
    outcomes = gather(outcome)
    for process, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise SharedError(f"In process {process}: {outcome['error']}")
    return [outcome["result"] for outcome in outcomes]


def on_leader(fn: Callable[[], Any]) -> Any:
    """Calls `fn` in the first process only. All wait for it, and get its result or its refusal."""
    if jax.process_count() == 1:
        return fn()
    try:
        outcome = {"result": fn() if is_leader() else None}
    except (UsageError, OSError) as error:
        outcome = {"error": str(error)}
    outcome = gather(outcome)[0]
    if "error" in outcome:
        raise UsageError(outcome["error"])
    return outcome["result"]


def jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
