"""The first process of a sandbox. It starts the program under its limits, and sees that nothing outlives it.

It runs from its source text, in a Python that has only the standard library.
"""

import contextlib
import os
import resource
import select
import sys

MOST_FILES = 1000
TOO_MANY_FILES = 153  # the exit status for that
_STOPPED = 137
_POLL_SECONDS = 0.005
_SIGKILL = 9  # `signal` is slow to import
_PR_SET_CHILD_SUBREAPER = 36


def main(control: int, program: int, user: int, memory: int, output: int, processes: int) -> None:
    """Runs the program in a child process, and exits with its status.

    Args:
      control: a socket. A byte on it says that the program is starting, and closing its other end stops the program.
      program: an open file with the program's source.
      user: the id of the user to become, or 0 to stay the same.
      memory: the limit on each process, in bytes.
      output: the limit on each file, in bytes.
      processes: the limit on their number, or 0 for none.
    """
    isolated = os.getpid() == 1
    if not isolated:
        _adopt_orphans()
    child = os.fork()
    if child == 0:
        os.setpgid(0, 0)
        _confine(user, memory, output, processes)
        _run(control, program)
        return
    with contextlib.suppress(OSError):  # Both set it, since either may run first.
        os.setpgid(child, child)
    status = _watch(child, control, isolated)
    if not isolated:  # Inside bubblewrap, the kernel ends and reaps every other process when this one exits.
        _end_group(child)
    os._exit(TOO_MANY_FILES if isolated and _has_too_many_files() else status)


def _confine(user: int, memory: int, output: int, processes: int) -> None:
    if user:  # The limit on processes does not bind root, which therefore becomes a user of its own.
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    limits = {
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: output,
        resource.RLIMIT_NOFILE: 64,
        resource.RLIMIT_CORE: 0,
    }
    if processes:
        limits[resource.RLIMIT_NPROC] = processes
    for limit, most in limits.items():
        resource.setrlimit(limit, (most, most))


def _run(control: int, program: int) -> None:
    import random

    with open(program, "rb") as file:
        source = file.read()
    random.seed(0)
    os.write(control, b".")
    os.close(control)
    exec(compile(source, "program.py", "exec"), {"__name__": "__main__"})


def _watch(child: int, control: int, isolated: bool) -> int:
    """Reaps processes until the program ends or must be stopped, and returns the status to exit with."""
    poller = select.poll()
    poller.register(control, select.POLLIN)
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code  # as a shell reports a signal
        if isolated and _has_too_many_files():
            return TOO_MANY_FILES
        if poller.poll(0 if ended else 1000 * _POLL_SECONDS):
            return _STOPPED


def _has_too_many_files() -> bool:
    # An empty file takes none of /tmp's size but does take the kernel's memory, and bubblewrap cannot limit them.
    usage = os.statvfs("/tmp")
    return usage.f_files - usage.f_ffree - 1 > MOST_FILES


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _end_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError, ChildProcessError):  # None is left.
        os.killpg(leader, _SIGKILL)
        while True:
            os.waitpid(-leader, 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
