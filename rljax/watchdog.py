"""Interrupting a reward or an environment that does not return.

The user's code stays on the main thread, and keeps SIGALRM, since many rewards set their own alarms. It is interrupted
by a handler of SIGVTALRM. A thread sends that signal to code that waits. A timer of CPU time sends it to code that
computes without ever letting that thread run, as a regular expression can.
"""

import contextlib
import logging
import signal
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any

from rljax.errors import UsageError

log = logging.getLogger("rljax")

terminated = threading.Event()  # set by SIGTERM; one for the process, since a run can hold another
# If a call cannot be interrupted, the newest of these is called with the message, in another thread.
last_resorts: list[Callable[[str], None]] = []

_TICK = 0.5  # seconds
_GRACE = 5.0  # seconds that a call may still take after SIGTERM
_PATIENCE = 10.0  # seconds for which a call may ignore interruptions
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Stuck(UsageError):
    """A watched block took too long, and was interrupted."""


class _Interruption(BaseException):
    """Raised inside the user's code. It is no Exception, since that code might catch those."""


class Watch:
    """One watched block. Its owner keeps `what` up to date, and adds the coroutines that it waits for."""

    def __init__(self, what: str, seconds: float, heeds_sigterm: bool):
        self.what = what
        self.coroutines: list[Awaitable[object]] = []
        self.message = ""  # set once it is overdue
        self._seconds = seconds
        self._heeds_sigterm = heeds_sigterm
        self._started = time.monotonic()
        self._sigterm_seen_at: float | None = None
        self._thread = threading.get_ident()

    def is_overdue(self, frame: FrameType | None = None) -> bool:
        """Whether the block should be interrupted. The first time, notes in `message` why, and where it was."""
        now = time.monotonic()
        if self._heeds_sigterm and terminated.is_set() and self._sigterm_seen_at is None:
            self._sigterm_seen_at = now
        if self._seconds and now - self._started >= self._seconds:
            why = f"has taken over {self._seconds:g} s on one batch (scoring.timeout)"
        elif self._sigterm_seen_at is not None and now - self._sigterm_seen_at >= _GRACE:
            why = f"was still running {_GRACE:g} s after SIGTERM"
        else:
            return False
        if not self.message:
            self.message = f"{self.what} {why}. It was at:\n{self._where(frame)}"
        return True

    def _where(self, frame: FrameType | None) -> str:
        """Returns a short traceback of the user's code: in this thread, an environment's thread, and any coroutines."""
        frames = sys._current_frames()
        stack = list(traceback.extract_stack(frame or frames[self._thread]))
        # The scorer and the pool of environments enter the user's code through functions of these names.
        entry_points = [i for i, entry in enumerate(stack) if entry.name in ("_call", "_run")]
        if entry_points:
            stack = stack[entry_points[-1] + 1 :]

        for thread in threading.enumerate():
            if thread.name.startswith("rljax-env") and thread.ident in frames:
                stack += traceback.extract_stack(frames[thread.ident])
                break
        awaited: Any
        for awaited in self.coroutines:
            while getattr(awaited, "cr_frame", None):
                stack += traceback.extract_stack(awaited.cr_frame, limit=1)
                awaited = awaited.cr_await

        shown = [entry for entry in stack if not _is_standard_library(entry.filename)]
        if len(shown) > 12:
            shown = shown[:6] + shown[-6:]
        return "".join(traceback.format_list(shown)).rstrip()


def _is_standard_library(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) and "site-packages" not in filename


_interruptible: list[Watch] = []  # the main thread's watches, innermost last


@contextlib.contextmanager
def watching(what: str, seconds: float, heeds_sigterm: bool = True) -> Iterator[Watch]:
    """Raises `Stuck` if the block takes more than `seconds` (0 is no limit), or does not end soon after SIGTERM.

    `what` names the block in that error's message.
    """
    watch = Watch(what, seconds, heeds_sigterm)
    ended = threading.Event()
    can_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGVTALRM")
    guard = threading.Thread(target=_guard, args=(watch, ended, can_signal), daemon=True, name="rljax-watchdog")
    if can_signal:
        signal.signal(signal.SIGVTALRM, _interrupt)  # it stays, since a late signal would otherwise end the process
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK, _TICK)
        _interruptible.append(watch)
    try:
        try:
            guard.start()
            yield watch
        finally:
            if can_signal:
                _interruptible.remove(watch)
                if not _interruptible:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            ended.set()
            guard.join()  # which waits for any last resort
    except _Interruption:
        raise Stuck(watch.message) from None
    if watch.message:  # the block caught the interruption, so what it returned cannot be trusted
        raise Stuck(watch.message)


def _interrupt(_: int, frame: FrameType | None) -> None:
    if _interruptible and _interruptible[-1].is_overdue(frame):
        raise _Interruption


def _guard(watch: Watch, ended: threading.Event, can_signal: bool) -> None:
    """The watchdog's thread. Signals an overdue block at each tick, and calls the last resort if that does nothing."""
    overdue_seconds = 0.0
    while not ended.wait(_TICK):
        if not watch.is_overdue():
            continue
        if can_signal:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
        overdue_seconds += _TICK
        if overdue_seconds > _PATIENCE:
            if last_resorts:
                last_resorts[-1](watch.message)
            else:
                log.warning(watch.message)
            return
