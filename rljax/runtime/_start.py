"""Beginning a run in its workdir, or resuming it from a checkpoint there."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import jax
from ml_collections import ConfigDict

from rljax import hosts
from rljax import mesh as meshes
from rljax.config import leaves, record
from rljax.errors import require
from rljax.runtime._needs import lend_all
from rljax.runtime.trained import is_control, learner_from, source_at
from rljax.runtime.workdir import format_1_data, formats
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir
from rljax.types import Learner, Memory, RunState, Stored

log = logging.getLogger("rljax")

_PER_HOST = ("distributed.", "compile_cache", "data.path", "data.eval_path", "model.name")
_QUEUE = "queue"  # the part of a checkpoint that holds the waiting batches

Train = Callable[[ConfigDict, str], object]  # runs another experiment to its end


@dataclasses.dataclass(frozen=True)
class Start:
    """Where a run goes on from."""

    config: ConfigDict  # with the defaults that a stored run keeps
    learner: Learner
    state: RunState
    notes: dict[str, Any]  # what every checkpoint records of the run's inputs
    progress: dict[str, Any] | None  # of the checkpoint that it resumes from


def start(config: ConfigDict, workdir: Workdir, origin: dict[str, object], train: Train) -> Start:
    """Checks that the run may use the workdir, and records its config there. `train` makes models that it needs."""
    _check_same("config", {key: value for key, value in leaves(record(config)) if not key.startswith(_PER_HOST)})
    _check_same("devices", {"their memory": meshes.memory(jax.local_devices()[0])})
    hosts.on_leader(lambda: workdir.check(config))
    checkpoints = Checkpoints(workdir.path)
    resuming = bool(hosts.on_leader(checkpoints.steps))
    if resuming:
        started = _resume(formats.with_kept_defaults(config, workdir.header()), workdir, checkpoints)
    else:
        started = _begin(config, workdir, train)
    _check_same("data", {"its fingerprint": started.notes["data"]})
    hosts.on_leader(lambda: workdir.write_header(started.config, origin, resuming))
    if not resuming:
        hosts.on_leader(lambda: workdir.write_assets(started.learner.save_assets))
    return started


def stored(config: ConfigDict, learner: Learner, state: RunState) -> Stored:
    """A run's state as its checkpoint holds it."""
    tree = learner.stored(state)
    if config.get("staleness"):
        tree[_QUEUE] = Memory({"batches": list(state.queue)})
    return tree


def _check_same(what: str, values: dict[str, Any]) -> None:
    """Processes that disagree would hang, or train on a mixture."""
    first, *others = hosts.gather(values)
    for process, other in enumerate(others, 1):
        for key in first | other:
            require(
                first.get(key) == other.get(key),
                f"Processes 0 and {process} do not have the same {what}: {key} is {first.get(key)!r} "
                f"and {other.get(key)!r}.",
            )


def _begin(config: ConfigDict, workdir: Workdir, train: Train) -> Start:
    earlier = Workdir(config.init_from) if config.init_from else None
    learner = learner_from(earlier, config) if earlier else config.recipe.learner(config)
    needs = lend_all(config, workdir.path, learner, {}, train)
    first = None
    if earlier:
        step = Checkpoints(earlier.path).latest()
        log.info(f"Starting from the model of {earlier.path}, at its step {step}")
        first = source_at(earlier.path, config, step)
        if not is_control(config):
            first = first(learner.mesh).model
    elif is_control(config):
        log.info(f"Training on {config.env.name}")
    elif not config.model.make:
        log.info(f"Loading {config.model.name}")
    return Start(config, learner, learner.init(first), {"data": learner.fingerprint(), "needs": needs}, None)


def _resume(config: ConfigDict, workdir: Workdir, checkpoints: Checkpoints) -> Start:
    step = checkpoints.latest()
    require(step <= config.steps, f"{workdir.path} is already at step {step}, beyond steps={config.steps}.")
    progress = hosts.on_leader(lambda: checkpoints.progress(step))
    learner = learner_from(workdir, format_1_data.with_conventions(config, workdir.header()))
    needs = lend_all(config, workdir.path, learner, progress["needs"])  # first, since one may hold the data
    data = format_1_data.check_data(progress, learner, lambda config: learner_from(workdir, config))
    require(
        data.same,
        f"The data has changed since the run in {workdir.path} began. Put it back, or choose a new workdir; "
        f"to start it from this run's weights, add --config.init_from={workdir.path}.",
    )
    log.info(f"Resuming from step {step}" if step < config.steps else f"The run has already finished its {step} steps")
    like = stored(config, learner, learner.abstract_state())
    if not step:  # nothing was waiting yet
        like.pop(_QUEUE, None)
    tree = checkpoints.restore(step, like)
    if data.mended:
        tree = format_1_data.with_mended_data(tree)
    queue = tuple(tree.pop(_QUEUE).value["batches"]) if _QUEUE in tree else ()
    hosts.on_leader(lambda: checkpoints.set_aside_after(step))
    fingerprint = progress["data"] if progress["format"] == formats.FORMAT else learner.fingerprint()
    state = learner.restored(tree).replace(queue=queue)
    return Start(config, learner, state, {"data": fingerprint, "needs": needs}, progress)
