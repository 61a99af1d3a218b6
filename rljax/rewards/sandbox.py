"""Running Python that a model wrote, inside bubblewrap."""

import contextlib
import dataclasses
import functools
import inspect
import os
import pathlib
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO

from rljax.cores import usable_cores
from rljax.errors import Unavailable, UsageError, require
from rljax.rewards import _sandbox_supervisor
from rljax.rewards._sandbox_supervisor import MOST_FILES, TOO_MANY_FILES

OUTPUT_BYTES = 1 << 20  # and the size of any file
_PROCESSES = 16
_START_SECONDS = 60.0
_STOP_SECONDS = 10.0
_POLL_SECONDS = 0.1
_SUPERVISOR = inspect.getsource(_sandbox_supervisor)
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_ADVICE = "Install bubblewrap, which needs Linux. To run a model's code without a sandbox, set `unsafe`."
# A time limit means little while more programs run than there are cores.
WORKERS = usable_cores()
CORES = threading.BoundedSemaphore(WORKERS)


@dataclasses.dataclass(frozen=True)
class Program:
    """A program that is running in a sandbox."""

    process: subprocess.Popen[bytes]
    control: socket.socket  # to its supervisor
    output: IO[bytes]

    def wait(self, seconds: float, cancelled: threading.Event | None = None) -> int | None:
        """Waits for the program. Returns its exit status, or None if the time ran out or the wait was cancelled."""
        deadline = time.monotonic() + seconds
        self.control.settimeout(_POLL_SECONDS)
        while time.monotonic() < deadline and not (cancelled and cancelled.is_set()):
            with contextlib.suppress(TimeoutError):
                self.control.recv(1)  # which returns when the supervisor has gone
                return self.process.wait()
        return None

    def stop(self) -> int:
        """Ends the program and all that it has started, and returns the exit status."""
        # Killing it from here would leave its children to the machine's first process, which may never reap them.
        with contextlib.suppress(OSError):
            self.control.shutdown(socket.SHUT_WR)
        try:
            self.wait(_STOP_SECONDS)
        finally:
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
        return self.process.wait()

    def printed(self) -> str:
        return os.pread(self.output.fileno(), OUTPUT_BYTES, 0).decode(errors="replace").strip()


@dataclasses.dataclass(frozen=True)
class Sandbox:
    """Runs programs with no network and none of the user's files.

    It limits their time, each process's memory, their processes, their files and their output. If it is `unsafe`,
    there is no isolation, and only the limits on time, memory and output hold.
    """

    seconds: float = 10.0
    megabytes: int = 512
    unsafe: bool = False

    def check(self) -> None:
        """Raises a UsageError unless a program can be run with these settings on this machine."""
        require(
            self.seconds > 0 and self.megabytes >= 64, "The sandbox needs `seconds` above 0, and at least 64 megabytes."
        )
        require(self.unsafe or _bubblewrap(), f"There is no sandbox: bwrap was not found. {_ADVICE}")
        try:
            works, output = dataclasses.replace(self, seconds=_START_SECONDS).run("")
        except Unavailable as error:
            raise UsageError(f"{error} {_ADVICE}") from error
        require(works, f"The sandbox does not work here: {output}. {_ADVICE}")

    def run(self, source: str) -> tuple[bool, str]:
        """Runs a program. Returns whether it exited with status 0, and what it printed."""
        with CORES, self.started(source) as program:
            status = program.wait(self.seconds)
            text = program.printed()
        if status is None:
            text = f"Stopped after {self.seconds:g} seconds. {text}"
        elif status == TOO_MANY_FILES:
            text = f"Stopped for making over {MOST_FILES} files. {text}"
        return status == 0, text.strip()

    @contextlib.contextmanager
    def started(self, source: str, *fds: int) -> Iterator[Program]:
        """Starts a program, which inherits `fds`. On leaving, it is stopped with all that it has started.

        Raises Unavailable if the sandbox fails before the program has begun.
        """
        with contextlib.ExitStack() as stack:
            try:
                program = self._start(source, fds, stack)
                program.control.settimeout(_START_SECONDS)
                begun = program.control.recv(1)
            except OSError as error:
                raise Unavailable(f"The sandbox did not start: {error}.") from error
            if not begun:
                raise Unavailable(f"The sandbox did not start: {program.printed()}.")
            yield program

    def _start(self, source: str, fds: tuple[int, ...], stack: contextlib.ExitStack) -> Program:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        output = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        control, their_control = socket.socketpair()
        stack.enter_context(control)
        with their_control, tempfile.TemporaryFile() as file:
            file.write(source.encode(errors="replace"))
            file.seek(0)
            own_fds = (their_control.fileno(), file.fileno())
            user = 0  # which leaves the user as it is
            if os.geteuid() == 0 and not self.unsafe:  # root's programs run as a random user with no other processes
                user = 1_000_000 + secrets.randbelow(1 << 24)
            processes = 0 if self.unsafe else _PROCESSES
            arguments = (*own_fds, user, self.megabytes << 20, OUTPUT_BYTES, processes)  # of the supervisor's `main`
            wrapper = [] if self.unsafe else [_bubblewrap() or "bwrap", *_bubblewrap_flags()]
            process = subprocess.Popen(
                [*wrapper, _PYTHON, "-s", "-u", "-c", _SUPERVISOR, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=own_fds + fds,
                start_new_session=True,
            )
            program = Program(process, control, output)
            stack.callback(program.stop)
        return program


def _bubblewrap() -> str | None:
    return shutil.which("bwrap", path=os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)]))


@functools.cache
def _bubblewrap_flags() -> list[str]:
    """The flags that isolate a program. It sees a small /tmp of its own, and read-only, Python and the libraries."""
    # Bubblewrap does not wait for a first process of its own, which would be left as a zombie.
    command = ["--as-pid-1", "--die-with-parent", "--cap-drop", "ALL"]
    command += [f"--unshare-{name}" for name in ("net", "pid", "ipc", "uts", "cgroup-try")]
    if os.geteuid() == 0:  # the supervisor needs these to stop being root
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        command += ["--unshare-user"]
    command += ["--perms", "1777", "--size", str(16 * OUTPUT_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    library = os.path.realpath(os.path.join(sys.base_prefix, "lib"))
    for path in ("/usr", "/lib", "/lib64", library, _PYTHON):
        for parent in reversed(pathlib.Path(path).parents[:-1]):  # or only root could enter them
            command += ["--perms", "0755", "--dir", str(parent)]
        command += ["--ro-bind-try", path, path]
    return [*command, "--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"]
