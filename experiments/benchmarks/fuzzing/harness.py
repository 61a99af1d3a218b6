"""Runs a target's inputs under a limit on CPU time, and keeps the tally."""

import contextlib
import dataclasses
import math
import pathlib
import random
import re
import signal
import time
import traceback
from collections.abc import Callable, Iterator

import hypothesis
import psutil
from hypothesis.strategies import SearchStrategy

import rljax

SECONDS_PER_INPUT = 2.0  # of CPU time
MEMORY_BYTES = 2 << 30  # of the whole process's data

Case = dict[str, object]

_PACKAGE = str(pathlib.Path(rljax.__file__).parent)
_RANDOM_BYTES = 4096  # from which Hypothesis builds one input


class TooSlow(BaseException):
    """An input has used up its CPU time. This is no Exception, so that a parser cannot catch it."""


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise TooSlow(f"over {seconds} s of CPU time")

    previous = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def _cpu_seconds() -> float:
    """The CPU time of this process and its workers, whether those are running or have ended."""
    process = psutil.Process()
    total = sum(process.cpu_times()[:4])
    for child in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total


def _signature(error: BaseException) -> str:
    """Names a failure by its type and the last function of rljax that it passed through, or else by its line."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if frame.filename.startswith(_PACKAGE)]
    frame = (ours or frames)[-1]
    place = frame.name if ours else frame.lineno
    return re.sub(r"[^\w.-]", "", f"{type(error).__name__}-{pathlib.Path(frame.filename).stem}.{place}")


@dataclasses.dataclass
class Run:
    """The inputs that one target's `check` has been fed. Those that fail are saved in `folder`."""

    check: Callable[..., bool]
    folder: pathlib.Path
    results: int = 0
    refusals: int = 0
    failed_inputs: int = 0
    failures: dict[str, str] = dataclasses.field(default_factory=dict)  # the message of each distinct one
    seconds: float = 0.0
    slowest: float = 0.0
    _shortest: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def inputs(self) -> int:
        return self.results + self.refusals + self.failed_inputs

    def fuzz(self, cases: SearchStrategy[Case], seed: int, seconds: float = math.inf, inputs: float = math.inf) -> None:
        """Feeds new inputs until either limit is reached."""

        @hypothesis.settings(database=None, deadline=None)
        @hypothesis.given(cases)
        def feed(case: Case) -> None:
            self.feed(case)

        # Hypothesis's own loop stops at a failure, and its inputs depend on which modules have been imported.
        feed_from_bytes = feed.hypothesis.fuzz_one_input  # type: ignore[attr-defined]
        rng = random.Random(seed)
        start = _cpu_seconds()
        while self.seconds < seconds and self.inputs < inputs:
            for _ in range(20):
                feed_from_bytes(rng.randbytes(_RANDOM_BYTES))
            self.seconds = _cpu_seconds() - start

    def feed(self, case: Case) -> None:
        """Checks one input."""
        self.folder.mkdir(parents=True, exist_ok=True)
        text = ascii(case)
        current = self.folder / "current.txt"  # stays behind if the input kills the process, or stalls it in C code
        current.write_text(text)
        start = time.process_time()
        try:
            with _time_limit(SECONDS_PER_INPUT):
                has_result = self.check(**case)
        except (Exception, TooSlow) as error:
            self._save(text, error)
        else:
            self.results += has_result
            self.refusals += not has_result
        self.slowest = max(self.slowest, time.process_time() - start)
        current.unlink()

    def _save(self, text: str, error: BaseException) -> None:
        self.failed_inputs += 1
        name = _signature(error)
        if len(text) < self._shortest.get(name, math.inf):
            self._shortest[name] = len(text)
            self.failures[name] = ascii(str(error))[:200]
            (self.folder / f"{name}.txt").write_text(text)
            (self.folder / f"{name}.log").write_text(
                "".join(traceback.format_exception(error, limit=-20)), errors="replace"
            )

    def report(self) -> str:
        """A line of totals, and a line for each distinct failure."""
        total = max(self.inputs, 1)
        summary = (
            f"{self.inputs} inputs in {self.seconds:.0f} s of CPU time. {self.results / total:.1%} gave a result, "
            f"{self.refusals / total:.1%} were refused, and {self.failed_inputs} failed. "
            f"The slowest took {self.slowest:.2f} s."
        )
        return "\n  ".join([summary, *(f"{name}: {message}" for name, message in sorted(self.failures.items()))])
