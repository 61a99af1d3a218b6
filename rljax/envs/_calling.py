"""Calling a user's code, which may be `async` and may hang."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from rljax.rewards.background_loop import event_loop

_Result = TypeVar("_Result")

# The coroutines that the present thread has started on the event loop, so that another thread can cancel them.
AWAITED = contextvars.ContextVar[list[concurrent.futures.Future[object]]]("awaited")


def call_blocking(fn: Callable[..., object], /, *arguments: object) -> Any:
    """Calls a function and returns its result. If it is `async`, this thread waits while the event loop runs it."""
    result = fn(*arguments)
    if not inspect.iscoroutine(result):
        return result
    future = asyncio.run_coroutine_threadsafe(result, event_loop())
    AWAITED.get([]).append(future)
    try:
        return future.result()
    finally:
        future.cancel()  # which has an effect only after an interrupt


def start_in_thread(call: Callable[[], _Result]) -> concurrent.futures.Future[_Result]:
    """Starts a call in a new daemon thread. In a pool, one that hung would keep the program from ending."""
    future: concurrent.futures.Future[_Result] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True, name="rljax-env").start()
    return future
