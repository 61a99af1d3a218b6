"""Choosing how many processes step an environment's copies.

The choice rests on a timing, so it must not be able to change a result. A copy gives the same in any process unless it
shares something with the other copies or with the user's program. So workers are chosen only for an installed
package's environment, and only if a short trial finds that it leaves the global random generators alone and gives the
same in a worker.
"""

import contextlib
import copy
import logging
import pathlib
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.utils.env_checker import data_equivalence

from rljax.cores import usable_cores
from rljax.stepping import global_generators
from rljax.stepping.copies import Copies

log = logging.getLogger("rljax")

_STEPS = 16
_LEAST_SECONDS = 250e-6  # of work for each process at each step; a message there and back takes a fraction of that
_LEAST_STEP_SECONDS = 50e-6  # of one copy, or sending its action and its result would eat the gain
_MOST_PROCESSES = 16


def is_installed(env: gymnasium.Env) -> bool:
    """Whether the environment and all its wrappers come from installed packages, and not from the user's own files."""
    if isinstance(env, gymnasium.Wrapper) and not is_installed(env.env):
        return False
    file = getattr(sys.modules.get(type(env).__module__), "__file__", None)
    return file is not None and not {"site-packages", "dist-packages"}.isdisjoint(pathlib.Path(file).parts)


def processes_for(make: Callable[[], gymnasium.Env], actions: gymnasium.Space, count: int) -> int:
    """How many processes should step `count` copies, this one included. It plays a few steps of spare copies."""
    if count == 1:
        return 1
    try:
        with global_generators.kept():
            before = global_generators.state()
            expected, seconds = _play(make, actions, processes=1)
            processes = min(int(count * seconds / _LEAST_SECONDS), count, usable_cores(), _MOST_PROCESSES)
            if processes < 2 or seconds < _LEAST_STEP_SECONDS or global_generators.state() != before:
                return 1
            found, _ = _play(make, actions, processes=2)
            return processes if data_equivalence(found, expected, exact=True) else 1
    except Exception as error:  # if the run meets it too, it is reported there
        log.info(f"The environment stays in this process, since a trial of it failed: {error!r}")
        return 1


def _play(make: Callable[[], gymnasium.Env], actions: gymnasium.Space, processes: int) -> tuple[list[Any], float]:
    """All that two copies give for fixed random actions, and the seconds that a step of one takes."""
    actions = copy.deepcopy(actions)
    actions.seed(0)
    seconds = []
    with contextlib.closing(Copies(make, 2, processes=processes)) as copies:
        results = copies.reset([0, 1])
        for _ in range(_STEPS):
            pair = [actions.sample(), actions.sample()]
            started = time.perf_counter()
            results += copies.step(pair)
            seconds.append((time.perf_counter() - started) / 2)
    return results, statistics.median(seconds)
