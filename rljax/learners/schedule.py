"""What a recipe's `schedule` works with. It is host code that says which model is updated on what, at each step."""

import dataclasses
import functools
import logging
import time
from collections.abc import Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax.collection import assembly
from rljax.collection.transcripts import Credit
from rljax.errors import UsageError, require
from rljax.learners.engine import BaseEngine, Engine, Stream, run_key
from rljax.sampling import Samples
from rljax.training import Trainer, TrainState
from rljax.training.loss import Arrays
from rljax.types import Metrics, Rollouts

log = logging.getLogger("rljax")

# What a schedule may ask for, beside each of `recipe.trainers` by its name. `trainees` has all those by name.
INPUTS = {"policy", "trainees", "batch", "step", "rng", "memory", "recipe", "all_tasks", "contexts"}


@dataclasses.dataclass
class Trainee:
    """A model in training, as a recipe's `schedule` gets it for one step. Each `update` replaces its `state`."""

    trainer: Trainer
    state: TrainState
    engine: BaseEngine  # internal
    step: int
    credits: list[Credit] = dataclasses.field(default_factory=list)  # internal: of its updates, for the log

    def update(self, batch: Rollouts) -> Metrics:
        """Trains the model on a batch, and returns the metrics."""
        batch = assembly.with_failures_lowest(batch)  # the schedule may have put a model's rewards in their place
        with self.engine.lock.updating(), jax.profiler.TraceAnnotation("update"):
            started = time.perf_counter()
            key = run_key(self.engine.config.seed, Stream.UPDATING, self.step)
            watch = functools.partial(self._note_credit, batch)
            self.state, metrics = jax.block_until_ready(self.trainer.update(self.state, batch, self.step, key, watch))
            return metrics | {"time/update": time.perf_counter() - started}

    def _note_credit(self, batch: Rollouts, arrays: Arrays) -> None:
        if "advantages" in arrays and "advantages" in self.trainer.objective.loss.needs:
            self.credits.append(Credit(batch, arrays["advantages"], arrays["mask"]))

    def read(self, batch: Rollouts, *names: str, delayed: bool = False) -> dict[str, np.ndarray]:
        """Runs the model, or its `delayed` copy, on a batch without a gradient. Returns its main output and `names`."""
        with self.engine.lock.updating():
            return self.trainer.read(self.state, batch, names, copy="delayed" if delayed else "params")

    def sample(self, prompts: Sequence[Sequence[int]], draw: int) -> Samples:
        """Samples the model's reply to each prompt, which is a list of token ids. The run's `staleness` must be 0.

        Calls with different values of `draw` in one step get different random numbers.
        """
        if not isinstance(self.engine, Engine):
            raise UsageError("Only a language model's schedule can sample. A denoiser samples in its collector.")
        require(not self.engine.placement.only_trains, "A schedule that samples needs staleness 0.")
        key = jax.random.fold_in(run_key(self.engine.config.seed, Stream.REPLAYING, self.step), draw)
        return self.engine.sampler(self.engine.model(self.state), prompts, key)


def update_policy(policy: Trainee, batch: Rollouts) -> Metrics:
    """The plain schedule."""
    return policy.update(batch)


def labelled(label: str, metrics: Metrics) -> Metrics:
    """What is logged of another model's update."""
    return {f"{label}/{name}": metrics[name] for name in ("loss", "grad_norm")}


def warn_of_warmup(config: ConfigDict, key: str) -> None:
    """For a schedule that trains the policy only after the number of steps that is under `key`."""
    if config[key] >= config.steps:
        log.warning(f"The policy is not trained until step {config[key] + 1} ({key}), which is beyond `steps`.")
