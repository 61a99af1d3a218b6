"""How many programs this process can run at once."""

import contextlib
import math
import os
import pathlib

_CGROUPS = pathlib.Path("/sys/fs/cgroup")
# The files that hold a container's CPU time and the period that it is for, in versions 2 and 1 of cgroups.
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has less CPU time than that."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
            text = " ".join((_CGROUPS / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores
