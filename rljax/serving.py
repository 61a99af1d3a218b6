"""The loop of a worker process, which answers a reward's requests. It imports nothing that is slow to load."""

import contextlib
import json
import os
import resource
import signal
import sys
from collections.abc import Callable

_MEMORY_BYTES = 2 << 30


def serve(answer: Callable[..., object], prepare: Callable[[], object]) -> None:
    """Answers requests until the parent closes the pipe or dies.

    A request is a line of standard input, with a JSON list of arguments for `answer`. The result goes out as a line of
    JSON. `prepare` runs once first, before the limit on memory is set.
    """
    answers = sys.stdout
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (some libraries print)
    prepare()
    with contextlib.suppress(ValueError, OSError):  # macOS refuses, as does a lower hard limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    # With no handler, the kernel ends this process when the timer fires, even inside C code or a bare `except`.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        result = answer(*json.loads(line))
        limit(0)
        print(json.dumps(result), file=answers, flush=True)


def limit(seconds: float) -> None:
    """Ends the process once it has used that much more CPU time, unless it has answered by then."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
