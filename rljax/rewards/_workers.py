"""Processes for work that can stall in C code, where no thread could interrupt it. They exchange lines of JSON."""

import atexit
import contextlib
import json
import os
import pathlib
import selectors
import signal
import subprocess
import sys
import threading
from typing import Any

from rljax.errors import Unavailable

_START_SECONDS = 300.0


class Died(RuntimeError):
    """The worker ended while it was answering, for another reason than its time limit."""


class Worker:
    """A process that runs a script of this folder, which calls `serving.serve`.

    It starts on first use, and again if it has died. `package` is what to blame if it does not start.
    """

    def __init__(self, script: str, package: str):
        self.script = pathlib.Path(__file__).with_name(script)
        self.package = package
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._forget)

    def ask(self, *request: object, patience: float | None = None) -> Any:
        """Sends a request and returns the answer.

        The worker limits its own CPU time. `patience`, in seconds of the clock, only catches one that is not running.

        Raises:
          TimeoutError: the worker used up its CPU time.
          Died: it ended in another way.
          Unavailable: it cannot start, which says nothing of the request.
        """
        with self.lock:
            line = b""
            try:
                process = self._running()
                assert process.stdin
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(json.dumps(request).encode() + b"\n")
                    process.stdin.flush()
                line = _read_line(process, patience)
            finally:
                if not line:  # Also after Ctrl-C, when a late answer would be taken for the next request's.
                    self._stop()
        if line:
            return json.loads(line)
        if process.returncode == -signal.SIGPROF:
            raise TimeoutError
        raise Died(f"{self.script.name} died.")

    def _running(self) -> subprocess.Popen[bytes]:
        """Returns the process, started and ready."""
        if self.process is not None and self.process.poll() is None:
            return self.process
        self._stop()
        env = os.environ | {
            "PYTHONHASHSEED": "0",  # fixes the order of sets, and so the order in which SymPy tries things
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
        }
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", str(self.script)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=env,
                start_new_session=True,  # keeps Ctrl-C from it
            )
        except OSError as error:
            raise Unavailable(f"{self.script.name} did not start: {error}") from error
        if not _read_line(self.process, _START_SECONDS):
            raise Unavailable(f"{self.script.name} did not start. Is {self.package} installed?")
        return self.process

    def _stop(self) -> None:
        process = self.process
        self.process = None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:  # Closes the pipes and reaps the process.
                process.kill()

    def _forget(self) -> None:
        """Leaves the parent's worker to the parent: a forked child starts its own."""
        self.lock = threading.Lock()
        if self.process is not None:
            self.process.returncode = 0  # A process marked as ended is neither killed nor waited for.
            for pipe in (self.process.stdin, self.process.stdout):
                pipe.raw.close()  # type: ignore[union-attr]  # a buffer's lock may be held by a thread that is not here
        self.process = None


def _read_line(process: subprocess.Popen[bytes], seconds: float | None) -> bytes:
    """Returns the process's next line, or nothing if it has ended or stays silent for so long."""
    assert process.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        return process.stdout.readline() if selector.select(seconds) else b""
