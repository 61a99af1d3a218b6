"""Making many requests to one server at once, without waiting on a server that is down."""

import queue
import random
import threading
from collections.abc import Callable
from typing import TypeVar

from rljax.errors import Unavailable

_FEWEST_FAILURES = 3  # in a row, before a server counts as down
_Result = TypeVar("_Result")


def ask_all(ask: Callable[[int, threading.Event], _Result], count: int, concurrency: int) -> list[_Result]:
    """Returns `ask(i, abandoned)` for each i below `count`. The event is set once no result is wanted any more.

    When a whole round of requests has returned `Unavailable`, all that are left get that result too. The threads are
    daemons, unlike an executor's, so neither an interrupt nor the end of the program waits for them.
    """
    # Neighbours share a prompt. They are shuffled, so that one prompt that fails does not look like an outage.
    order = random.Random(0).sample(range(count), count)
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    finished: queue.SimpleQueue[tuple[int, _Result] | BaseException] = queue.SimpleQueue()
    abandoned = threading.Event()

    def work() -> None:
        for index in iter(waiting.get, None):
            if abandoned.is_set():
                return
            try:
                finished.put((index, ask(index, abandoned)))
            except BaseException as error:
                finished.put(error)

    threads = [threading.Thread(target=work, daemon=True, name="rljax-judge") for _ in range(min(concurrency, count))]
    for index in order:
        waiting.put(index)
    for _ in threads:
        waiting.put(None)  # ends one thread

    results: dict[int, _Result] = {}
    failures_in_a_row = 0
    try:
        for thread in threads:
            thread.start()
        while len(results) < count:
            outcome = finished.get()
            if isinstance(outcome, BaseException):
                raise outcome
            done, result = outcome
            results[done] = result
            failures_in_a_row = failures_in_a_row + 1 if isinstance(result, Unavailable) else 0
            if failures_in_a_row == max(concurrency, _FEWEST_FAILURES):
                return [results.get(i, result) for i in range(count)]
    finally:
        abandoned.set()
    return [results[i] for i in range(count)]
