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
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from rljax.errors import UsageError

log = logging.getLogger("rljax")

terminated = threading.Event()  # set by SIGTERM; one for the process, since a run can hold another
last_resorts: list[Callable[[str], None]] = []  # the newest is called, in another thread, if no interruption works

_TICK = 0.5  # seconds
_GRACE = 5.0  # seconds that a call may still take after SIGTERM
_PATIENCE = 10.0  # seconds for which a call may ignore interruptions
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Stuck(UsageError):
    """A call was interrupted."""


class _Interruption(BaseException):
    """Not an Exception, which the user's code might catch."""


class Watch:
    """One watched block. Its owner keeps `what` up to date, and adds the coroutines that it waits for."""

    def __init__(self, what: str, seconds: float, heeds_sigterm: bool):
        self.what = what
        self.coroutines: list[Any] = []
        self.message = ""  # set once it is overdue
        self._seconds = seconds
        self._heeds_sigterm = heeds_sigterm
        self._started = time.monotonic()
        self._told_at: float | None = None
        self._thread = threading.get_ident()

    def is_overdue(self, frame: FrameType | None = None) -> bool:
        now = time.monotonic()
        if self._heeds_sigterm and terminated.is_set() and self._told_at is None:
            self._told_at = now
        if self._seconds and now - self._started >= self._seconds:
            why = f"has taken over {self._seconds:g} s on one batch (scoring.timeout)"
        elif self._told_at is not None and now - self._told_at >= _GRACE:
            why = f"was still running {_GRACE:g} s after SIGTERM"
        else:
            return False
        if not self.message:
            self.message = f"{self.what} {why}. It was at:\n{self._where(frame)}"
        return True

    def _where(self, frame: FrameType | None) -> str:
        frames = sys._current_frames()
        stack = list(traceback.extract_stack(frame or frames[self._thread]))
        stack = stack[max((i + 1 for i, x in enumerate(stack) if x.name in ("_call", "_run")), default=0) :]
        helpers = [thread.ident for thread in threading.enumerate() if thread.name.startswith("rljax-env")]
        for ident in [ident for ident in helpers if ident in frames][:1]:
            stack += traceback.extract_stack(frames[ident])
        for coroutine in self.coroutines:
            while getattr(coroutine, "cr_frame", None):
                stack += traceback.extract_stack(coroutine.cr_frame, limit=1)
                coroutine = coroutine.cr_await
        own = [x for x in stack if "site-packages" in x.filename or not x.filename.startswith(_STANDARD_LIBRARY)]
        return "".join(traceback.format_list(own if len(own) <= 12 else own[:6] + own[-6:])).rstrip()


_interruptible: list[Watch] = []


@contextlib.contextmanager
def watching(what: str, seconds: float, heeds_sigterm: bool = True) -> Iterator[Watch]:
    """Raises `Stuck` if the block takes more than `seconds` (0 for any), or does not end soon after SIGTERM."""
    watch = Watch(what, seconds, heeds_sigterm)
    ended = threading.Event()
    signals = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGVTALRM")
    guard = threading.Thread(target=_guard, args=(watch, ended, signals), daemon=True, name="rljax-watchdog")
    if signals:
        signal.signal(signal.SIGVTALRM, _interrupt)  # it stays, since a late signal would otherwise end the process
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK, _TICK)
        _interruptible.append(watch)
    try:
        try:
            guard.start()
            yield watch
        finally:
            if signals:
                _interruptible.remove(watch)
                if not _interruptible:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            ended.set()
            guard.join()  # which waits for any last resort
    except _Interruption:
        raise Stuck(watch.message) from None
    if watch.message:  # it caught the interruption, so what it returned cannot be trusted
        raise Stuck(watch.message)


def _interrupt(_: int, frame: FrameType | None) -> None:
    if _interruptible and _interruptible[-1].is_overdue(frame):
        raise _Interruption


def _guard(watch: Watch, ended: threading.Event, signals: bool) -> None:
    ignored = 0.0
    while not ended.wait(_TICK):
        if not watch.is_overdue():
            continue
        if signals:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
        ignored += _TICK
        if ignored > _PATIENCE:
            (last_resorts[-1] if last_resorts else log.warning)(watch.message)
            return
