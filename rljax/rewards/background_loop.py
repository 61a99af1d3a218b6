"""The one event loop on which all `async` reward functions and environments run.

It has a thread of its own, since a notebook's main thread is already running a loop. It lasts as long as the program,
since an HTTP client is bound to the loop on which it was first used.
"""

import asyncio
import contextlib
import functools
import threading

_STARTING = threading.Lock()


def event_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop, which the first call starts."""
    with _STARTING:  # many threads may be the first to ask
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit):  # a task that exits stops the loop, which others are waiting on
                loop.run_forever()

    threading.Thread(target=run, daemon=True, name="rljax-rewards").start()
    return loop
