"""A run in its workdir, a step at a time or to the end."""

import contextlib
import gc
import logging
import os
from collections.abc import Iterator
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn, Self

import jax
import jax.numpy as jnp
from etils import epath
from ml_collections import ConfigDict

from rljax import hosts, watchdog
from rljax.config import at_least, override, record
from rljax.control.learner import Control
from rljax.errors import UsageError, require
from rljax.learners import PolicyLearner, TextLearner
from rljax.models import LanguageModel
from rljax.rewards.failures import Failure
from rljax.rewards.weights import WeightSchedule
from rljax.runtime import _cluster, _memory, _phase_checks, _start, phases
from rljax.runtime._loop import Loop
from rljax.runtime.logs import writers
from rljax.runtime.logs.records import Records, UploadedRecords
from rljax.runtime.process import prepare_process, release_memory
from rljax.runtime.trained import what_it_trains
from rljax.runtime.workdir.folder import Workdir
from rljax.runtime.workdir.phase_list import Phase
from rljax.runtime.workdir.storage import is_remote
from rljax.training import Objective
from rljax.types import Learner, Metrics, RunState

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("rljax")


class Run:
    """An experiment's loop, a step at a time. It resumes from the latest checkpoint in `workdir`, if there is one.

        with rljax.Run(config, workdir) as run:
            for metrics in run:
                if metrics["reward/mean"] > 0.9:
                    break

    Each step gives its line of metrics.jsonl. Leaving early saves the last whole step, and so does an error. So does
    SIGTERM, after which it raises `SystemExit(143)`. With several processes, all must take the same number of steps.

    In a run in phases, the steps count on from one phase to the next, and each line has its "phase", from 0.

    Args:
      config: from an experiment's `get_config`.
      workdir: a folder, or a gs:// path, for the checkpoints and logs.
      origin: the experiment, variant and overrides that made `config`, which are recorded for `rljax eval`.
    """

    def __init__(self, config: ConfigDict, workdir: epath.PathLike, *, origin: dict[str, object] | None = None):
        self.config = override(config, {})  # env.name may have been assigned to
        self._runs = phases.runs_of(self.config)
        for name, run in self._runs.items():
            with phases.naming(name):
                _check(run)
        _phase_checks.check_handovers(self._runs)
        self._workdir = Workdir(workdir)
        self._origin = {"directory": os.getcwd()} | (origin or {})
        self._config = next(iter(self._runs.values()))  # of the present phase
        self._loop: Loop | None = None
        self._of_phase = contextlib.ExitStack()  # what lasts until that phase ends
        self._held: contextlib.ExitStack | None = None  # what lasts until the `with` block ends

    def __enter__(self) -> Self:
        require(self._held is None, "This run is already open.")
        prepare_process(self._config, self._workdir.path)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_cluster.catching_sigterm())
            stack.enter_context(_cluster.failing_together())
            stack.enter_context(self._workdir.held())
            stack.enter_context(self._of_phase)
            with self._explaining_errors():
                phase = Phase("", self._workdir)
                if phases.has_phases(self.config):
                    phase = _phase_checks.take_up(self._runs, self._workdir)
                self._open(phase)
            self._held = stack.pop_all()
        return self

    def _open(self, phase: Phase) -> None:
        self._config = self._runs[phase.name]
        origin = self._origin
        with phases.naming(phase.name):
            if phase.name:
                log.info(f"Phase {list(self._runs).index(phase.name) + 1} of {len(self._runs)}: {phase.name}")
                self._of_phase.enter_context(phase.run.held())
                origin = origin | {"phase": phase.name}
            self._loop = self._new_loop(phase, origin)
            self._of_phase.enter_context(self._loop.running())
            self._loop.begin()

    def _open_next(self) -> None:
        names = list(self._runs)
        name = names[names.index(self.phase) + 1]
        phase = Phase(name, Workdir(self._workdir.path / name), self.step)
        self._of_phase.close()
        self._loop = None
        gc.collect()  # the devices may have no room for the weights and optimisers of two phases
        release_memory()
        self._open(phase)

    def _new_loop(self, phase: Phase, origin: dict[str, object]) -> Loop:
        stack = self._of_phase
        start = _start.start(self._config, phase.run, origin, train, phase.steps_before)
        if isinstance(start.learner, PolicyLearner | Control):
            stack.callback(start.learner.close)
        records = None
        if hosts.is_leader():
            records = stack.enter_context(contextlib.closing(self._records(start, phase)))
        return Loop.of(start, phase, records)

    def _records(self, start: _start.Start, phase: Phase) -> Records:
        project = start.config.log.wandb
        others = []
        if project:
            config = record(self.config if phase.name else start.config)
            resuming = start.progress is not None or phase.steps_before > 0
            others.append(writers.WeightsAndBiases(project, self._workdir.path, config, resuming))
        sizes = start.progress["logs"] if start.progress else {}
        kind = UploadedRecords if is_remote(phase.run.path) else Records
        return kind(phase.run.path, sizes, others, phase.steps_before)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Metrics:
        require(self._held, "Take a run's steps inside `with rljax.Run(config, workdir) as run:`, so that it is saved.")
        while not self._started.goes_on and not self._started.terminated and not self.finished:
            with self._explaining_errors():
                self._open_next()
        loop = self._started
        metrics = None
        if loop.goes_on:
            with self._explaining_errors():
                metrics = loop.advance()
        if loop.terminated:
            self._exit_as_terminated()
        if metrics is None:
            raise StopIteration
        if self.phase:
            return metrics | {"step": self.step, "phase": list(self._runs).index(self.phase)}
        return metrics

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._held
        held = self._held
        self._held = None
        loop = self._loop  # there is none if a phase has failed to start
        try:
            if loop:
                loop.leave(failed=error is not None)
        except BaseException as second:
            held.__exit__(type(second), second, second.__traceback__)
            raise
        if loop and loop.terminated:  # all processes stop together, which is no failure
            held.close()
        else:
            held.__exit__(kind, error, traceback)
        if error is None and watchdog.terminated.is_set():
            self._exit_as_terminated()

    @property
    def _started(self) -> Loop:
        if self._loop is None:
            raise UsageError("The run has not begun. Open it with `with rljax.Run(config, workdir) as run:`.")
        return self._loop

    @property
    def step(self) -> int:
        """The last whole step."""
        return self._started.of_run(self._started.step)

    @property
    def phase(self) -> str:
        """The name of the phase that is open, to which `learner` and `state` belong. It is empty without phases."""
        return self._started.phase.name

    @property
    def finished(self) -> bool:
        """Whether the run has taken all its steps."""
        return self._started.step == self._started.config.steps and self.phase == list(self._runs)[-1]

    @property
    def learner(self) -> Learner:
        """What collects and updates."""
        return self._started.learner

    @property
    def state(self) -> RunState:
        """The learner's state after `step`. The next step overwrites its arrays."""
        return self._started.state

    def model(self) -> tuple[LanguageModel, "PreTrainedTokenizerBase"]:
        """A copy of the language model as it is after `step`, and its tokenizer."""
        learner = self.learner
        if not isinstance(learner, TextLearner):
            kind = what_it_trains(self._config)
            raise UsageError(f"This run trains {kind}, not a language model. Its weights are in `run.state`.")
        trained = self._started.pipeline.at_hand(self.state.train).policy
        params = jax.tree.map(jnp.copy, learner.policy.without_heads(trained.params))
        return learner.policy.holding(params, trained.frozen), learner.policy.tokenizer

    def evaluate(self) -> Metrics:
        """Evaluates the present weights, as `rljax.evaluate` would. It logs nothing, and does not change the run."""
        with self._explaining_errors():
            return self._started.pipeline.evaluate(self.state, self._started.step).metrics | {"step": self.step}

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            with _memory.advising(self._config):
                yield
        except StopIteration as error:  # it would end the caller's `for`, as if the run had finished
            raise UsageError(f"A function of this experiment ran out of items: {Failure.of(error).cause}") from error
        except SystemExit as error:
            if error.code not in (0, None):
                raise
            # A function of the user's that calls `sys.exit(0)` would make the run look finished.
            cause = Failure.of(error).cause
            raise UsageError(f"A function of this experiment tried to end the program: {cause}") from error

    def _exit_as_terminated(self) -> NoReturn:
        loop = self._started
        saved = "before its first step" if loop.saved is None else f"with step {loop.of_run(loop.saved)} saved"
        log.info(f"Stopped by SIGTERM, {saved}. The same command resumes.")
        raise SystemExit(_cluster.STOPPED)


def train(config: ConfigDict, workdir: epath.PathLike, *, origin: dict[str, object] | None = None) -> RunState:
    """Runs an experiment to `config.steps`. It is `Run`, taken to the end.

    Returns:
      The learner's last state. `rljax.runtime.load_model(workdir)` gives the trained model.
    """
    with Run(config, workdir, origin=origin) as run:
        for _ in run:
            pass
    return run.state


def _check(config: ConfigDict) -> None:
    at_least(config, 0, "seed", "steps", "eval.every", *(f"log.{key}" for key in config.log if key != "wandb"))
    at_least(config, 0, "checkpoint.every", "checkpoint.minutes")
    at_least(config, 1, "checkpoint.keep")
    writers.check(config.log.wandb)
    for name, reward in config.get("rewards", {}).items():
        if WeightSchedule.of(reward):
            require(
                "reward_weights" not in Objective.of_config(config).needs,
                f"This method weighs the rewards by itself, so it would not follow rewards.{name}.final_weight.",
            )
