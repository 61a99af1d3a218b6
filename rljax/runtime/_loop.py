"""Beginning or resuming a run in its workdir."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from rljax import hosts, watchdog
from rljax import mesh as meshes
from rljax.config import at_least, leaves, override, record
from rljax.errors import UsageError, require
from rljax.rewards.failures import Failure
from rljax.runtime import _cluster, _memory
from rljax.runtime._needs import lend_all
from rljax.runtime._training import Training
from rljax.runtime.logs.records import Records, UploadedRecords
from rljax.runtime.logs.writers import WeightsAndBiases, check
from rljax.runtime.pipeline import QUEUE
from rljax.runtime.process import prepare_process
from rljax.runtime.trained import is_control, learner_from, load_run, source_at
from rljax.runtime.workdir import formats
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir
from rljax.runtime.workdir.storage import is_remote
from rljax.types import Learner, Memory, State

log = logging.getLogger("rljax")
_PER_HOST = ("distributed.", "compile_cache", "data.path", "data.eval_path", "model.name")


@dataclasses.dataclass(frozen=True)
class _Start:
    learner: Learner
    state: State
    notes: dict[str, Any]  # what every checkpoint records of the run's inputs
    progress: dict[str, Any] | None  # of the checkpoint that it resumes from


def train(config: ConfigDict, workdir: epath.PathLike, *, origin: dict[str, Any] | None = None) -> State:
    """Runs an experiment to `config.steps`, from the latest checkpoint in `workdir` if there is one.

    An error saves the last whole step. So does SIGTERM, after which this raises `SystemExit(143)`.

    Args:
      config: from an experiment's `get_config`.
      workdir: a folder, or a gs:// path, for the checkpoints and logs.
      origin: the experiment, variant and overrides that made `config`, which are recorded for `rljax eval`.

    Returns:
      The learner's last state. `rljax.runtime.load_model(workdir)` gives the trained model.
    """
    config = override(config, {})  # env.name may have been assigned to
    at_least(config, 0, "seed", "steps", "eval.every", *(f"log.{key}" for key in config.log if key != "wandb"))
    at_least(config, 0, "checkpoint.every", "checkpoint.minutes")
    at_least(config, 1, "checkpoint.keep")
    require(
        not config.get("staleness") or config.distributed.num_processes <= 1,
        "Asynchronous RL (staleness) works only within one process.",
    )
    check(config.log.wandb)
    run = Workdir(workdir)
    prepare_process(config, run.path)
    with _cluster.catching_sigterm(), _cluster.failing_together(), run.held(), _memory.advising(config), _no_exit():
        training = _train(config, run, origin or {})
    if watchdog.terminated.is_set():
        saved = "before its first step" if training.saved is None else f"with step {training.saved} saved"
        log.info(f"Stopped by SIGTERM, {saved}. The same command resumes.")
        raise SystemExit(_cluster.STOPPED)
    return training.state


def _train(config: ConfigDict, run: Workdir, origin: dict[str, Any]) -> Training:
    _check_same("config", {k: v for k, v in leaves(record(config)) if not k.startswith(_PER_HOST)})
    _check_same("devices", {"their memory": meshes.memory(jax.local_devices()[0])})
    hosts.on_leader(lambda: run.check(config))
    checkpoints = Checkpoints(run.path)
    resuming = bool(hosts.on_leader(checkpoints.steps))
    if resuming:
        config = formats.with_kept_defaults(config, run.header())
    start = _resume(config, run, checkpoints) if resuming else _begin(config, run)
    _check_same("data", {"its fingerprint": start.notes["data"]})
    hosts.on_leader(lambda: run.write_header(config, origin, resuming))
    learner = start.learner
    if not resuming:
        hosts.on_leader(lambda: run.write_assets(learner.save_assets))
    progress = start.progress or {"step": 0, "logs": {}, "unlogged": {"metrics": {}, "samples": []}}
    with contextlib.ExitStack() as stack:
        records = None
        if hosts.is_leader():
            records = stack.enter_context(contextlib.closing(_records(config, run.path, progress["logs"], resuming)))
        training = Training(
            config,
            learner,
            checkpoints,
            records,
            start.notes,
            start.state,
            progress["step"],
            progress["unlogged"],
            saved=progress["step"] if resuming else None,
        )
        del start  # or the first state would stay in memory
        try:
            training.run()
        except KeyboardInterrupt:  # it also reaches a reward's child processes, so that step cannot be trusted
            log.info(
                f"The same command resumes from step {training.saved or 0}. To save the present step, stop a run "
                "with `kill` (SIGTERM); to save more often, lower checkpoint.minutes."
            )
            raise
    return training


@contextlib.contextmanager
def _no_exit() -> Iterator[None]:
    """A function of the user's that calls `sys.exit(0)` would make the run look finished."""
    try:
        yield
    except SystemExit as error:
        if error.code not in (0, None):
            raise
        raise UsageError(
            f"A function of this experiment tried to end the program: {Failure.of(error).cause}"
        ) from error


def _records(config: ConfigDict, workdir: epath.Path, sizes: dict[str, int], resuming: bool) -> Records:
    project = config.log.wandb
    writers = [WeightsAndBiases(project, workdir, record(config), resuming)] if project else []
    return (UploadedRecords if is_remote(workdir) else Records)(workdir, sizes, writers)


def _check_same(what: str, values: dict[str, Any]) -> None:
    """Processes that disagree would hang, or train on a mixture."""
    first, *others = hosts.gather(values)
    for process, other in enumerate(others, 1):
        for key in (key for key in first | other if first.get(key) != other.get(key)):
            raise UsageError(
                f"Processes 0 and {process} do not have the same {what}: {key} is {first.get(key)!r} "
                f"and {other.get(key)!r}."
            )


def _begin(config: ConfigDict, run: Workdir) -> _Start:
    earlier = Workdir(config.init_from) if config.init_from else None
    learner = learner_from(earlier, config) if earlier else config.recipe.learner(config)
    needs = lend_all(config, run.path, learner, {}, train)
    if earlier:
        step = Checkpoints(earlier.path).latest()
        log.info(f"Starting from the model of {earlier.path}, at its step {step}")
        if is_control(config):
            state = learner.init(source_at(earlier.path, config, step))
        else:
            state = learner.init(load_run(earlier.path, learner.mesh, step)[0])
    else:
        log.info(f"Training on {config.env.name}" if is_control(config) else f"Loading {config.model.name}")
        state = learner.init()
    return _Start(learner, state, {"data": learner.fingerprint(), "needs": needs}, None)


def _resume(config: ConfigDict, run: Workdir, checkpoints: Checkpoints) -> _Start:
    step = checkpoints.latest()
    require(step <= config.steps, f"{run.path} is already at step {step}, beyond steps={config.steps}.")
    progress = hosts.on_leader(lambda: checkpoints.progress(step))
    learner = learner_from(run, formats.with_conventions(config, run.header()))
    needs = lend_all(config, run.path, learner, progress["needs"])  # first, since one may hold the data
    data = formats.check_data(progress, learner, lambda config: learner_from(run, config))
    require(
        data.same,
        f"The data has changed since the run in {run.path} began. Put it back, or choose a new workdir; "
        f"to start it from this run's weights, add --config.init_from={run.path}.",
    )
    log.info(f"Resuming from step {step}" if step < config.steps else f"The run has already finished its {step} steps")
    waiting = {QUEUE: Memory({})} if config.get("staleness") and step else {}
    state = checkpoints.restore(step, learner.abstract_state() | waiting)
    if data.mended:
        state = formats.with_mended_data(state)
    hosts.on_leader(lambda: checkpoints.set_aside_after(step))
    fingerprint = progress["data"] if progress["format"] == formats.FORMAT else learner.fingerprint()
    return _Start(learner, state, {"data": fingerprint, "needs": needs}, progress)
