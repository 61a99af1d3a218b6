"""The steps of a run, with their evaluations, logs and checkpoints."""

import collections
import contextlib
import dataclasses
import logging
import os
import sys
import time
from typing import Any

import jax
from ml_collections import ConfigDict

from rljax import hosts, watchdog
from rljax.errors import UsageError, require
from rljax.runtime._cluster import STOPPED
from rljax.runtime.logs import display
from rljax.runtime.logs.records import Records
from rljax.runtime.pipeline import FailedAhead, run_step, run_step_ahead
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.types import Batch, Learner, Metrics, State

log = logging.getLogger("rljax")

_MOST_SKIPPED = 10  # steps in a row without a finite gradient


@dataclasses.dataclass
class Training:
    """`state` is always that of the whole step `step`, so that it can be saved whatever goes wrong in the next.

    Attributes:
      notes: what every checkpoint records of the run's inputs.
      records: None in all processes but the first.
      unlogged: the "metrics" and "samples" of `step`, until it has been evaluated and they are written.
      saved: the step of the latest checkpoint, if there is one.
    """

    config: ConfigDict
    learner: Learner
    checkpoints: Checkpoints
    records: Records | None
    notes: dict[str, Any]
    state: State
    step: int
    unlogged: dict[str, Any] | None
    saved: int | None
    _saved_at: float = dataclasses.field(default_factory=time.monotonic)
    _writing: bool = False  # a failure to write is not met by writing more

    def run(self) -> None:
        """Trains until the last step, or until SIGTERM reaches any process."""
        watchdog.last_resorts.append(self._abandon)
        try:
            self._run()
        except (Exception, SystemExit) as error:
            together = jax.process_count() == 1 or isinstance(error, hosts.SharedError)
            if not together:
                raise
            self._save_after_error()
            interrupted = isinstance(error, watchdog.Stuck | hosts.SharedError)
            if not (interrupted and any(hosts.gather(watchdog.terminated.is_set()))):
                raise
            watchdog.terminated.set()
            log.warning(str(error))
        finally:
            watchdog.last_resorts.pop()

    def _run(self) -> None:
        config = self.config
        if self.saved is None:
            log.info("Evaluating before training. The first use of each program compiles it.")
        stop = self.unlogged is not None and self._finish()
        streaks = collections.Counter[str]()
        skipped = 0
        traced = min(self.step + 2, config.steps)  # the first step is mostly compilation
        with display.progress_bar(self.step, config.steps) as bar:
            while self.step < config.steps and not stop:
                with contextlib.ExitStack() as stack:
                    if self.records and config.profile and self.step + 1 == traced:
                        stack.enter_context(jax.profiler.trace(self.records.folder / "tensorboard"))
                    metrics = self._take_step()
                display.advance(bar, metrics)
                display.warn_if_stuck(streaks, metrics)
                stop = self._finish()
                skipped = skipped + 1 if metrics.get("skipped_updates") else 0
                require(
                    skipped < _MOST_SKIPPED,
                    f"The gradient has not been finite for {skipped} steps. Check the rewards and the loss for "
                    "overflow.",
                )

    def _take_step(self) -> Metrics:
        step = self.step + 1
        error = None
        if self.config.get("staleness"):
            try:
                state, batch, metrics = run_step_ahead(self.learner, self.state, step, self.config.staleness)
            except FailedAhead as failed:
                state, batch, metrics = failed.result
                error = failed.__cause__
        else:
            state, batch, metrics = run_step(self.learner, self.state, step)
        self.state = state
        self.step = step
        self.unlogged = {"metrics": metrics, "samples": _some(batch, self.config.log.samples, "train")}
        if error:
            raise error
        return metrics

    def _is_due(self, every: int) -> bool:
        return self.step == self.config.steps or bool(self.step and every and self.step % every == 0)

    def _finish(self) -> bool:
        """Evaluates, logs and saves as is due. Returns whether to stop."""
        assert self.unlogged
        config = self.config
        metrics = dict(self.unlogged["metrics"])
        samples = list(self.unlogged["samples"])
        if self.step == 0 or self._is_due(config.eval.every):
            started = time.perf_counter()
            held_out = self.learner.evaluate(self.state, self.step)
            metrics |= {f"eval/{name}": value for name, value in held_out.metrics.items()}
            metrics["time/eval"] = time.perf_counter() - started
            samples += _some(held_out, config.log.samples, "eval")
            display.show_evaluation(self.step, held_out.metrics)
        if "show_every" in config.log and (self.step == 0 or self._is_due(config.log.show_every)):
            display.show_samples(self.step, samples[-2:])
        self._writing = True
        if self.records:
            self.records.write(self.step, metrics, samples)
        self.unlogged = None
        late = self.step > 0 and 0 < 60 * config.checkpoint.minutes <= time.monotonic() - self._saved_at
        stop, late = map(any, zip(*hosts.gather([watchdog.terminated.is_set(), late]), strict=True))
        if stop or late or self._is_due(config.checkpoint.every) or self.saved == self.step:
            self._save()
        self._writing = False
        if stop:
            watchdog.terminated.set()  # in every process
        return stop

    def _save(self) -> None:
        logs = self.records.sizes() if self.records else {}
        notes = self.notes | {"step": self.step, "logs": logs, "unlogged": self.unlogged}
        self.checkpoints.save(self.step, self.state, notes, self.config.checkpoint.keep)
        self.saved = self.step
        self._saved_at = time.monotonic()

    def _save_after_error(self) -> None:
        """Before its first step a run has nothing to lose, and a checkpoint would only fix its config."""
        if self._writing or not self.step:
            return
        # An update overwrites the arrays that it trains, so one that failed half-way has left no whole step.
        whole = not any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(self.state))
        if whole and self.saved != self.step:
            try:
                self._save()
            except (UsageError, OSError) as error:
                log.warning(str(error))
        if not watchdog.terminated.is_set():
            log.info(f"The run has stopped. The same command resumes from step {self.saved or 0}.")

    def _abandon(self, message: str) -> None:
        """For a call that no signal interrupts. The main thread stays in it, so the state does not change."""
        log.warning(f"{message}\nIt cannot be interrupted, so this process ends.")
        if jax.process_count() == 1:
            self._save_after_error()
        sys.stderr.flush()
        os._exit(STOPPED if watchdog.terminated.is_set() else 1)


def _some(batch: Batch, count: int, split: str) -> list[dict[str, Any]]:
    """Samples from all over the batch, rather than all from its first group."""
    spread = batch.samples[:: max(len(batch.samples) // max(count, 1), 1)]
    return [{"split": split} | sample for sample in spread[:count]]
