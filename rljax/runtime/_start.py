"""Beginning a run in its workdir, resuming it from a checkpoint there, or branching from another run's."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
from ml_collections import ConfigDict

from rljax import hosts
from rljax import mesh as meshes
from rljax.config import leaves, override, record
from rljax.errors import require
from rljax.learners import PolicyLearner, TextLearner
from rljax.models import precision
from rljax.policies import denoiser_making
from rljax.runtime import _branching
from rljax.runtime._needs import lend_all, with_earlier_phase
from rljax.runtime.trained import denoisers_of, is_control, is_denoiser, learner_from, roles_of, source_at
from rljax.runtime.workdir import format_1_data, formats, kept
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir
from rljax.types import Learner, Memory, RunState, Stored

log = logging.getLogger("rljax")

_PER_HOST = ("distributed.", "compile_cache", "data.path", "data.eval_path", "data.image_folder", "model.name")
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


def start(
    config: ConfigDict, workdir: Workdir, origin: dict[str, object], train: Train, steps_before: int = 0
) -> Start:
    """Checks that the run may use the workdir, and records its config there. `train` makes models that it needs.

    If the run is a phase, its messages count on from the `steps_before` it.
    """
    _check_same("config", {key: value for key, value in leaves(record(config)) if not key.startswith(_PER_HOST)})
    _check_same("devices", {"their memory": meshes.memory(jax.local_devices()[0])})
    hosts.on_leader(lambda: workdir.check(config))
    if hosts.on_leader(Checkpoints(workdir.path).steps):
        return _resume(config, workdir, origin, steps_before)
    if config.branch_from:
        return _branch(config, workdir, origin)
    started = _begin(config, workdir, train)
    _check_same_data(started)
    hosts.on_leader(lambda: workdir.write_header(started.config, origin, resuming=False))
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


def _check_same_data(started: Start) -> None:
    _check_same("data", {"its fingerprint": started.notes["data"]})


def _begin(config: ConfigDict, workdir: Workdir, train: Train) -> Start:
    init_from = with_earlier_phase(config, workdir.path).init_from
    earlier = kept.find(init_from) if init_from else None
    learner = learner_from(earlier.run, config) if earlier else config.recipe.learner(config)
    _describe_data(learner)
    if isinstance(learner, TextLearner) and config.model.dtype == precision.AUTO:
        train = functools.partial(_train_in_its_own_dtype, train)
    config = _with_dtype_of(learner, _with_length_of(learner, config))
    needs = lend_all(config, workdir.path, learner, {}, train)
    first = None
    if earlier:
        log.info(f"Starting from the model of {earlier.run.path}, at its step {earlier.step}")
        first = _model_of(earlier, config, learner)
        if isinstance(learner, TextLearner):
            for role in roles_of(earlier.run):
                learner.offer_start(role, source_at(earlier.run.path, config, earlier.step, role))
    elif is_control(config):
        log.info(f"Training on {config.env.name}")
    elif not config.model.make and not (is_denoiser(config) and denoiser_making.is_new(config.model)):
        log.info(f"Loading {config.model.name}")
    return Start(config, learner, learner.init(first), {"data": learner.fingerprint(), "needs": needs}, None)


def _model_of(earlier: kept.Kept, config: ConfigDict, learner: Learner) -> object:
    """Another run's, as `Learner.init` takes it."""
    if is_denoiser(config):
        return denoisers_of(earlier.run.path, earlier.step, config.model.make)[0]
    role = config.recipe.roles.names[0] if "roles" in config.recipe else ""  # which may have come later in that run
    source = source_at(earlier.run.path, config, earlier.step, role)
    return source(learner.placement.loading).model if isinstance(learner, TextLearner) else source


def _describe_data(learner: Learner) -> None:
    if isinstance(learner, PolicyLearner):
        learner.describe_data()


def _with_length_of(learner: Learner, config: ConfigDict) -> ConfigDict:
    """A length that is given in epochs is known in steps only once the data has been read."""
    config = override(config, {})
    config.steps = learner.config.steps  # as an override, it would clear `epochs`
    return config


def _with_dtype_of(learner: Learner, config: ConfigDict) -> ConfigDict:
    """A run records the compute type that "auto" came to, so that it keeps it on any other device."""
    if not isinstance(learner, TextLearner) or config.model.make:
        return config
    dtype = learner.policy.model.dtype.name
    if config.model.dtype != dtype and jax.default_backend() != "cpu":
        log.info(f"Computing in {dtype} on {jax.local_devices()[0].device_kind}")
    return override(config, {"model.dtype": dtype})


def _train_in_its_own_dtype(train: Train, config: ConfigDict, path: str) -> object:
    """A needed run inherits this device's compute type, unless it has begun already, perhaps on another device."""
    if Workdir(path).has_trained():
        config = override(config, {"model.dtype": precision.AUTO})
    return train(config, path)


def _resume(config: ConfigDict, workdir: Workdir, origin: dict[str, object], steps_before: int) -> Start:
    latest = kept.find(workdir.path)
    started = _take_up(formats.with_kept_defaults(config, workdir.header()), latest, branching=False)
    steps = started.config.steps
    if latest.step == steps:
        log.info(f"The {'phase' if 'phase' in origin else 'run'} has already finished its {steps} steps")
    else:
        log.info(f"Resuming from step {steps_before + latest.step}")
    hosts.on_leader(lambda: latest.checkpoints.set_aside_after(latest.step))
    if latest.step == steps:
        latest.checkpoints.finish_saving(config.checkpoint.keep, config.checkpoint.best)
    _check_same_data(started)
    hosts.on_leader(lambda: workdir.write_header(started.config, origin, resuming=True))
    return started


def _branch(config: ConfigDict, workdir: Workdir, origin: dict[str, object]) -> Start:
    """Makes `workdir` a copy of another run at one of its checkpoints, from which it then goes on as if it resumed."""
    source = kept.find(config.branch_from)
    config = formats.with_kept_defaults(config, source.run.header())
    _branching.check_changes(source.run, config)
    hosts.on_leader(lambda: _branching.check_room(source.run, workdir.path, config))
    started = _take_up(config, source, branching=True)
    assert started.progress
    log.info(f"Branching from {source.run.path}, at its step {source.step}")
    _check_same_data(started)
    hosts.on_leader(lambda: workdir.write_header(started.config, origin, resuming=False, parent=source.run))
    hosts.on_leader(lambda: _branching.copy_run(source, workdir.path, config))
    notes = started.notes | {name: started.progress[name] for name in ("step", "logs", "unlogged")}
    tree = stored(config, started.learner, started.state)
    Checkpoints(workdir.path).save(source.step, tree, notes, config.checkpoint.keep)
    return started


def _take_up(config: ConfigDict, source: kept.Kept, branching: bool) -> Start:
    """Restores all the state of a checkpoint."""
    run, step, _ = source
    progress = hosts.on_leader(lambda: source.checkpoints.progress(step))
    learner = learner_from(run, format_1_data.with_conventions(config, run.header()))
    _describe_data(learner)
    config = _with_length_of(learner, config)
    require(step <= config.steps, f"{run.path} is already at step {step}, beyond steps={config.steps}.")
    require(
        step < config.steps or not branching,
        f"A branch counts its steps on from {step}, so steps={config.steps} leaves it none. Raise --config.steps.",
    )
    needs = lend_all(config, run.path, learner, progress["needs"])  # first, since one may hold the data
    data = format_1_data.check_data(progress, learner, lambda config: learner_from(run, config))
    require(
        data.same,
        f"The data has changed since the run in {run.path} began. Put it back, or choose a new workdir; "
        f"to start it from this run's weights, add --config.init_from={run.path}.",
    )
    like = stored(config, learner, learner.abstract_state())
    if not step:  # nothing was waiting yet
        like.pop(_QUEUE, None)
    if branching:
        _branching.check_state(source, like)
    tree = source.checkpoints.restore(step, like)
    if branching:
        tree = _branching.with_new_rate(tree, run, config)
    if data.mended:
        tree = format_1_data.with_mended_data(tree)
    queue = tuple(tree.pop(_QUEUE).value["batches"]) if _QUEUE in tree else ()
    fingerprint = progress["data"] if progress["format"] == formats.FORMAT else learner.fingerprint()
    state = learner.restored(tree).replace(queue=queue)
    return Start(config, learner, state, {"data": fingerprint, "needs": needs}, progress)
