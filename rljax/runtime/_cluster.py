"""Joining the other processes of a run, stopping together when told to, and leaving when one of them fails."""

import atexit
import contextlib
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from rljax import hosts
from rljax.errors import LostProcess, UsageError, require
from rljax.watchdog import terminated

STOPPED = 128 + signal.SIGTERM  # the status of a run that has saved after SIGTERM, and is not finished
_HEARTBEAT_SECONDS = 45  # of silence, after which a process counts as dead and JAX ends the others
# Words by which JAX's errors show that another process is out of reach.
_LOST = re.compile(r"gloo|nccl|coordination|barrier|UNAVAILABLE|socket|connection", re.IGNORECASE)


def arguments(settings: ConfigDict, environ: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the arguments for `jax.distributed.initialize`; None for a lone process, which must contact nothing.

    `settings` is `config.distributed`. If that names no coordinator, `environ` shows whether this is a cluster.
    """
    address = settings.coordinator
    count = settings.num_processes
    index = settings.process_id
    require(count >= 0, f"distributed.num_processes must be 0 or more, not {count}.")
    if address:
        require(re.fullmatch(r".+:\d+", address), f"distributed.coordinator must be HOST:PORT, not {address!r}.")
        require(count, "distributed.coordinator needs distributed.num_processes and distributed.process_id.")
        require(0 <= index < count, f"distributed.process_id must be from 0 to {count - 1}, not {index}.")
    if count == 1:
        return None
    if address:
        given = dict(coordinator_address=address, num_processes=count, process_id=index)
        if address.startswith(("localhost:", "127.", "[::1]:")):  # or JAX would listen on every interface
            given["coordinator_bind_address"] = address
        return given | {"cluster_detection_method": "deactivate"}
    slurm_tasks = int(environ.get("SLURM_STEP_NUM_TASKS", environ.get("SLURM_NTASKS", 1)))
    if "SLURM_STEP_NODELIST" in environ and slurm_tasks > 1:
        return _slurm_arguments(slurm_tasks, environ)
    if count or _may_be_tpu_pod(environ):
        return {}  # JAX finds the other processes itself
    return None


def _slurm_arguments(tasks: int, environ: Mapping[str, str]) -> dict[str, Any]:
    """JAX gives each Slurm task one GPU. That is right only where several tasks see all the GPUs of one node."""
    tasks_share_nodes = tasks > int(environ.get("SLURM_STEP_NUM_NODES", 1))
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    sees_several_gpus = visible is None or "," in visible
    if tasks_share_nodes and sees_several_gpus:
        return {"num_processes": tasks}
    return {"num_processes": tasks, "local_device_ids": []}  # all the GPUs that the task sees


def _may_be_tpu_pod(environ: Mapping[str, str]) -> bool:
    """Whether this machine uses TPU chips, and may be one host of several."""
    workers = environ.get("TPU_PROCESS_ADDRESSES", environ.get("TPU_WORKER_HOSTNAMES"))
    if workers is None:  # a TPU VM, which learns its slice from the metadata server
        may_have_peers = "TPU_SKIP_MDS_QUERY" not in environ
    else:  # GKE or Colab
        may_have_peers = "," in workers or int(environ.get("MEGASCALE_NUM_SLICES", 1)) > 1
    has_chips = "TPU_ML_PLATFORM" in environ  # JAX sets this on import if it finds any
    return may_have_peers and has_chips and environ.get("JAX_PLATFORMS") != "cpu"


def join(settings: ConfigDict) -> None:
    """Connects to the run's other processes, if it has any and the user has not done so already."""
    given = arguments(settings, os.environ)
    if given is None or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    try:
        jax.distributed.initialize(**given, heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
    except ValueError as error:
        raise UsageError(
            f"JAX found no cluster here ({error}) Set distributed.coordinator and distributed.process_id."
        ) from error
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise UsageError(f"The processes of this run could not connect: {error}") from error
        require(  # a notebook on a TPU VM of one host has nobody to connect to
            not given and not settings.num_processes and jax.process_count() == 1,
            "JAX was used before the processes could connect. Make no JAX array while the experiment file is "
            "imported, or call jax.distributed.initialize() first.",
        )


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Lets a process that fails leave at once. The others then find it gone, and leave too."""
    try:
        yield
    except BaseException as error:
        if jax.process_count() == 1 or (isinstance(error, SystemExit) and terminated.is_set()):
            raise
        lost = was_lost(error)
        atexit.register(_leave, LostProcess.STATUS if lost else 1, hosts.is_leader())
        if lost:
            raise LostProcess(
                "Another process of this run has stopped; its own output says why. The same command resumes from "
                f"the last checkpoint. ({' '.join(str(error).split())[:200]})"
            ) from error
        raise


def was_lost(error: BaseException) -> bool:
    """Whether JAX raised this because it could not reach another process."""
    from_jax = isinstance(error, jax.errors.JaxRuntimeError) or str(error).startswith(("UNKNOWN:", "INTERNAL:"))
    return jax.process_count() > 1 and from_jax and bool(_LOST.search(str(error)))


def _leave(status: int, leader: bool) -> None:
    """Runs before JAX's own exit handler, which would wait for processes that are waiting for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    if leader:
        time.sleep(2)  # when the leader goes, JAX aborts the others, which may have a message to print
    os._exit(status)


def _note_sigterm(*_: object) -> None:
    if not terminated.is_set():  # `set` takes a lock, which the handler of an earlier signal may still hold
        terminated.set()


@contextlib.contextmanager
def catching_sigterm() -> Iterator[None]:
    """Within the block, SIGTERM sets `watchdog.terminated` in place of ending the process."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, _note_sigterm)
    try:
        yield
    finally:
        if not terminated.is_set():  # otherwise the process is on its way out, and a second signal must not spoil that
            signal.signal(signal.SIGTERM, signal.SIG_DFL if earlier is None else earlier)
