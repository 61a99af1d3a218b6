"""The one learner of every `Policy`. It joins a source of batches and a trainer."""

import copy
import math
import pathlib
from typing import Generic, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.collection import Reader
from rljax.config import Stage, at_least, function_name, override
from rljax.data import tokenized
from rljax.errors import require
from rljax.learners import _held_out, schedule
from rljax.learners import state as states
from rljax.learners._saved_samples import SampleSaver
from rljax.learners.engine import BaseEngine
from rljax.learners.schedule import Trainee
from rljax.learners.sources import set_reports
from rljax.learners.sources.source import Source
from rljax.learners.state import ActorState, PolicyState, Snapshot, Storing, Trained
from rljax.optimizers import Optimizer
from rljax.policies.placement import Placement
from rljax.policies.protocol import Model, Policy
from rljax.training import Objective, Trainer
from rljax.types import Batch, Metrics, Rollouts, RunState, Sample, Stored

START = "start"  # a run begins with the weights of the last model that it needs whose name begins so
_FOLLOWED_TASKS = 16

AnySource = TypeVar("AnySource", bound=Source)
AnyEngine = TypeVar("AnyEngine", bound=BaseEngine)


def check_sizes(config: ConfigDict) -> None:
    at_least(config, 1, "rollout.prompts", "rollout.group_size", "recipe.epochs", "recipe.minibatches", "eval.samples")
    require(0 <= config.epochs < math.inf, f"epochs must be a finite number of 0 or more, not {config.epochs}.")
    at_least(config, 0, "eval.tasks", "eval.temperature", "recipe.reset_reference", "recipe.delay")
    at_least(config, 0, "compute.micro_batch_tokens", "scoring.timeout", "data.max_rows", "data.max_bytes")
    require(0 < config.recipe.delay_mix <= 1, "recipe.delay_mix must be above 0 and at most 1.")


def plain_trainer(config: ConfigDict, policy: Policy[Model], mesh: Mesh, objective: Objective) -> Trainer[Model]:
    """The trainer that a config describes, for a policy that gives all that the objective needs."""
    return Trainer(
        policy,
        objective,
        Optimizer.of(config),
        mesh,
        steps=config.steps,
        micro_batch_tokens=config.compute.micro_batch_tokens,
        skip_rows=config.compute.skip_rows,
    )


class PolicyLearner(Generic[Model, AnySource, AnyEngine]):
    """Implements `types.Learner` for any policy, such as a denoiser. The constructor checks the config and the data.

    `recipe.source` makes the batches, and `recipe.schedule` trains on them. `assets` is a workdir's copy of the model's
    config and tokenizer, for a run that starts from another run's model. In the learner's own `config`, `steps` is the
    run's length, even if that was given in `epochs`.
    """

    engine: AnyEngine

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None = None):
        check_sizes(config)
        recipe = config.recipe
        objective = Objective.of_config(config)
        self.schedule = Stage.of(recipe.schedule)
        self.schedule.check({*schedule.INPUTS, *recipe.trainers})
        further_inputs = getattr(recipe.source.fn, "evaluation_inputs", ())
        Stage.of(recipe.evaluate).check({*_held_out.INPUTS, *recipe.models, *further_inputs})
        self.source: AnySource = recipe.source.fn(config, assets, objective)
        if config.epochs:
            config = override(config, {})
            config.steps = self.source.order.steps
        self.config = config
        self._check_endless(objective)
        self.others: dict[str, Trainer] = {}  # of `recipe.trainers`
        self._set_up(objective, assets)

    def _set_up(self, objective: Objective, assets: pathlib.Path | None) -> None:
        """Places the policy on the devices, and makes its trainer. It samples where it trains."""
        config = self.config
        at_least(config, 0, "staleness", "mesh.fsdp")
        require(not config.staleness or jax.process_count() == 1, "For this policy, staleness needs a single process.")
        self.mesh = meshes.make(config.mesh.fsdp or 1)
        self.placement = Placement(self.mesh, self.mesh)
        self.trainer: Trainer[Model] = plain_trainer(config, self.source.encoder.policy, self.mesh, objective)
        self.engine = BaseEngine(config, self.trainer, self.placement)  # type: ignore[assignment]
        self._saver = SampleSaver(config.log.samples, config.log.sample_bytes, None, _FOLLOWED_TASKS)

    def _check_endless(self, objective: Objective) -> None:
        """Refuses, if a source is endless, the parts of a recipe that keep or look up something of every task."""
        order = self.source.order
        of_all_tasks = [self.schedule, *map(Stage.of, self.config.recipe.trainers.values())]
        for stage in of_all_tasks:
            if "all_tasks" in stage.needs:
                order.require_finite(f"This method's {function_name(stage.fn)}")
        remembers = getattr(self.source.collector.fn, "remembers_tasks", False)
        memories = [Stage.of(each.init_memory) for each in objective.stages if each.init_memory]
        if remembers or any("num_tasks" in memory.needs for memory in memories):
            order.require_finite("This method remembers each task, so it")

    def close(self) -> None:
        """Closes what collecting has left open. A `Run` calls this as it ends."""

    @property
    def evaluates_with_others(self) -> bool:
        """Whether an evaluation needs any of the run's other models."""
        return bool(self.source.scorer and self.source.scorer.uses_models)

    def uses(self, name: str) -> bool:
        return self.evaluates_with_others and not name.startswith(START)

    def lend(self, name: str, source: object) -> None:
        """Gives the rewards a language model, from a function that loads it; or a stand-in, such as an endpoint."""
        if callable(source):
            loaded = source(self.mesh)
            require(loaded.tokenizer is not None, f"The {name} has no tokenizer files.")
            source = Reader(loaded.model, loaded.tokenizer, self.mesh, device_lock=self.engine.lock.sampling)
        self.engine.lent[name] = source
        if self.source.scorer:
            self.source.scorer.models[name] = source

    def abstract_state(self) -> PolicyState:
        others = {name: trainer.abstract_state() for name, trainer in self.others.items()}
        return RunState(self._trained(self.trainer.abstract_state(), others), self.source.first_state())

    def init(self, start: Model | None = None, *, trains: bool = True) -> PolicyState:
        """The first state. Unless it `trains`, it can only be evaluated."""
        policy = self.trainer.init(self.config.seed, start, tasks=len(self.source.tasks), trains=trains)
        return RunState(self._trained(policy, {}), self.source.first_state())

    def _trained(self, policy: states.TrainState, others: dict[str, states.TrainState]) -> Trained:
        return Trained(policy, others, {} if "memory" in self.schedule.needs else None)

    def model(self, state: PolicyState) -> Model:
        """The policy's model, which holds the state's own arrays."""
        return self.trainer.model(state.train.policy)

    def snapshot(self, train: Trained, copied: bool = False) -> Snapshot:
        others = {name: train.others[name] for name in self.acting}
        return self.engine.snapshot(train.policy, self.source.copies - set(others), copied, others)

    @property
    def acting(self) -> list[str]:
        """Internal: those of `recipe.trainers` that the source samples from. They are models like the policy."""
        return [name for name in self.others if name in self.source.copies]

    def collect(self, weights: Snapshot, actor: ActorState, step: int) -> tuple[ActorState, Batch]:
        # A collector changes its memory in place. If it then fails, the state that is saved must not have changed.
        actor = actor.replace(memory=copy.deepcopy(actor.memory))
        try:
            return self.source.collect(self.engine, weights, actor, step)
        finally:
            self.engine.lock.end_reservation()

    def update(self, train: Trained, data: Rollouts | None, step: int) -> tuple[Trained, Metrics]:
        policy = Trainee(self.trainer, train.policy, self.engine, step)
        others = {name: Trainee(other, train.others[name], self.engine, step) for name, other in self.others.items()}
        memory = None if train.memory is None else dict(train.memory)  # not a deep copy: it may hold a replay buffer
        inputs = {
            "policy": policy,
            "trainees": others,
            "batch": data,
            "step": step,
            "rng": np.random.default_rng([self.config.seed, step, 1]),
            "memory": memory,
            "recipe": self.config.recipe,
            "all_tasks": self.source.tasks,
        }
        metrics = self.schedule(inputs | self._schedule_inputs() | others)
        require(isinstance(metrics, dict), "recipe.schedule must return a dict of metrics.")
        other_states = {name: other.state for name, other in others.items()}
        credits = [*policy.credits, *(credit for name in self.acting for credit in others[name].credits)]
        return Trained(policy.state, other_states, memory, tuple(credits)), metrics

    def _schedule_inputs(self) -> dict[str, object]:
        """What a schedule can ask for only with some kinds of policy."""
        return {}

    def evaluate(self, state: PolicyState, step: int) -> Batch:
        result = self.source.evaluate(self.engine, state, step)
        if self.source.trained_on:
            result.metrics["trained_on"] = self.source.trained_on
        return result

    def logged(self, batch: Batch, train: Trained | None) -> list[Sample]:
        if train is None:
            return self._saver.of_evaluation(batch.samples)
        return self._saver.of_training(batch.samples, train.credits)

    def stored(self, state: PolicyState) -> Stored:
        others = {name: _storing(trainer.objective) for name, trainer in self.others.items()}
        return states.stored(state, _storing(self.trainer.objective), others)

    def restored(self, tree: Stored) -> PolicyState:
        return states.restored(tree)

    def describe_data(self) -> None:
        """Internal: logs what a run will train on. An evaluation does not, since it may have read other rows."""
        set_reports.describe(self.config, self.source.order, self.source.held_out, self.source.scorer)

    def fingerprint(self) -> str:
        return tokenized.fingerprint(self.source.tasks, self.source.held_out)

    def save_assets(self, folder: pathlib.Path) -> None:
        self.source.encoder.save_assets(folder, self.source.tasks.rows[0])


def _storing(objective: Objective) -> Storing:
    return Storing(reference_changes=bool(objective.reset_reference), remembers=objective.remembers)
