"""The training loop."""

import contextlib
import logging
import shutil
import time
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from rljax._errors import require
from rljax.config import at_least
from rljax.runtime import _display
from rljax.runtime._checkpoints import Checkpoints
from rljax.runtime._process import prepare_process, release_memory
from rljax.runtime._records import Records
from rljax.runtime._trained import learner_from, load_model
from rljax.runtime._workdir import Workdir
from rljax.types import Batch, Learner, Metrics, State

log = logging.getLogger("rljax")
_MOST_SKIPPED = 10  # steps in a row without a finite gradient


def train(config: ConfigDict, workdir: epath.PathLike, origin: dict[str, Any] | None = None) -> State:
    """Runs an experiment to `config.steps`, from the latest checkpoint in `workdir` if there is one.

    Args:
      config: from an experiment's `get_config`.
      workdir: a folder for the checkpoints and logs.
      origin: the experiment, variant and overrides that made `config`, which are recorded for `rljax eval`.

    Returns:
      The learner's last state. `rljax.runtime.load_model(workdir)` gives the trained model.
    """
    at_least(config, 0, "seed", "steps", "eval.every", "checkpoint.every", "log.samples", "log.show_every")
    at_least(config, 1, "checkpoint.keep")
    prepare_process(config)
    run = Workdir(workdir)
    with run.held():
        run.check(config)
        checkpoints = Checkpoints(run.path)
        begin = _resume if checkpoints.steps() else _begin
        learner, state, progress = begin(config, run, checkpoints)
        run.write_header(config, origin or {})
        if not progress:
            shutil.rmtree(run.assets, ignore_errors=True)  # an earlier start may have had another model
            learner.save_assets(run.assets)
        with contextlib.closing(Records(run.path, progress.get("logs", {}))) as records:
            return _steps(config, learner, state, progress, records, checkpoints)


def _begin(config: ConfigDict, run: Workdir, checkpoints: Checkpoints) -> tuple[Any, State, dict[str, Any]]:
    if not config.init_from:
        learner = config.recipe.learner(config)
        log.info(f"Loading {config.model.name}")
        return learner, learner.init(), {}
    earlier = Workdir(config.init_from)
    learner = learner_from(earlier, config)
    log.info(f"Starting from the model of {earlier.path}, at its step {Checkpoints(earlier.path).latest()}")
    return learner, learner.init(load_model(earlier.path, learner.mesh)[0]), {}


def _resume(config: ConfigDict, run: Workdir, checkpoints: Checkpoints) -> tuple[Any, State, dict[str, Any]]:
    step = checkpoints.latest()
    require(step <= config.steps, f"{run.path} is already at step {step}, beyond steps={config.steps}.")
    learner = learner_from(run, config)
    progress = checkpoints.progress(step)
    require(
        progress["data"] == learner.fingerprint(),
        f"The data has changed since the run in {run.path} began. Put it back, or choose a new workdir; "
        f"to start it from this run's weights, add --config.init_from={run.path}.",
    )
    log.info(f"Resuming from step {step}" if step < config.steps else f"The run has already finished its {step} steps")
    return learner, checkpoints.restore(step, learner.abstract_state()), progress


def _steps(
    config: ConfigDict,
    learner: Learner,
    state: State,
    progress: dict[str, Any],
    records: Records,
    checkpoints: Checkpoints,
) -> State:
    fingerprint, skipped = learner.fingerprint(), 0
    first = progress["step"] + 1 if progress else 0

    def due(step: int, every: int) -> bool:
        return step == config.steps or bool(step and every and step % every == 0)

    def finish(step: int, metrics: Metrics, samples: list[dict[str, Any]]) -> None:
        if step == 0 or due(step, config.eval.every):
            started = time.perf_counter()
            held_out = learner.evaluate(state, step)
            metrics |= {f"eval/{name}": value for name, value in held_out.metrics.items()}
            metrics["time/eval"] = time.perf_counter() - started
            samples += _some(held_out, config.log.samples, "eval")
            _display.show_evaluation(step, held_out.metrics)
        if step == 0 or due(step, config.log.show_every):
            _display.show_samples(step, samples[-2:])
        records.write(step, metrics, samples)
        if due(step, config.checkpoint.every):
            notes = {"step": step, "data": fingerprint, "logs": records.sizes()}
            checkpoints.save(step, state, notes, config.checkpoint.keep)

    if first == 0:
        log.info("Evaluating before training. The first use of each program compiles it.")
        finish(0, {}, [])
    first = max(first, 1)
    with _display.progress_bar(first - 1, config.steps) as bar:
        for step in range(first, config.steps + 1):
            # The first step is mostly compilation, so the second is the one to trace.
            traced = config.profile and step == min(first + 1, config.steps)
            with jax.profiler.trace(checkpoints.folder.parent / "tensorboard") if traced else contextlib.nullcontext():
                state, batch, metrics = run_step(learner, state, step)
            _display.advance(bar, metrics)
            finish(step, metrics, _some(batch, config.log.samples, "train"))
            skipped = skipped + 1 if metrics.get("skipped_updates") else 0
            require(
                skipped < _MOST_SKIPPED,
                f"The gradient has not been finite for {skipped} steps. Check the rewards and the loss for overflow.",
            )
    return state


def run_step(learner: Learner, state: State, step: int) -> tuple[State, Batch, Metrics]:
    started = time.perf_counter()
    state, batch = learner.collect(state, step)
    release_memory()
    collected = time.perf_counter()
    state, metrics = learner.update(state, batch.data, step)
    jax.block_until_ready(state)
    ended = time.perf_counter()
    speed = batch.metrics["sampled_tokens"] / (ended - started)
    times = {"time/update": ended - collected, "time/step": ended - started, "time/tokens_per_second": speed}
    return state, batch, batch.metrics | metrics | times


def _some(batch: Batch, count: int, split: str) -> list[dict[str, Any]]:
    """Samples from all over the batch, rather than all from its first group."""
    spread = batch.samples[:: max(len(batch.samples) // max(count, 1), 1)]
    return [{"split": split} | sample for sample in spread[:count]]
