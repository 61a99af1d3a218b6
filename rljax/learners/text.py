"""What the learner needs for a language model: a rollout engine, and the other models that a recipe names."""

import dataclasses
import functools
import itertools
import logging
import pathlib
from collections.abc import Callable, Mapping

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax.collection.reader import Loaded, Reader
from rljax.collection.transcripts import Speller
from rljax.config import Stage, at_least
from rljax.data import sets
from rljax.errors import require
from rljax.evaluation import searching
from rljax.learners import _held_out, learner, schedule
from rljax.learners import state as states
from rljax.learners._saved_samples import SampleSaver
from rljax.learners.encoder import Encoder, asked_stop_ids
from rljax.learners.engine import Engine, sampler_of
from rljax.learners.learner import START, PolicyLearner
from rljax.learners.sources.source import SOLVER, TextSource
from rljax.learners.state import PolicyState, Trained
from rljax.models import LanguageModel
from rljax.models.weights import Layout, Weights
from rljax.policies.making import TextPolicy
from rljax.policies.placement import Placement
from rljax.rewards import sight
from rljax.sampling import Boundaries
from rljax.training import Objective, Trainer
from rljax.types import RunState

log = logging.getLogger("rljax")

_SIZES = ("vocab_size", "width", "heads", "layers")  # of a decoder's architecture

Load = Callable[[Mesh], Loaded]


def check_sizes(config: ConfigDict) -> None:
    learner.check_sizes(config)
    at_least(config, 0, "rollout.carry_over")
    require(config.rollout.temperature > 0, "rollout.temperature must be above 0: a greedy policy explores nothing.")
    sampler_of(config)
    Boundaries(**config.boundaries)
    searching.check_env(config.search, bool(config.env.make))


def trainer_of(config: ConfigDict, policy: TextPolicy, mesh: Mesh, objective: Objective | None = None) -> Trainer:
    """The trainer that a config describes, for a policy that has no heads yet."""
    objective = objective or Objective.of_config(config)
    policy = dataclasses.replace(
        policy,
        heads=objective.heads,
        temperature=config.rollout.temperature,
        stop_ids=asked_stop_ids(config),
    )
    return learner.plain_trainer(config, policy, mesh, objective)


class TextLearner(PolicyLearner[LanguageModel, TextSource, Engine]):
    """The `PolicyLearner` of every text method. It adds tokenizers, other models, and devices that only sample."""

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None = None):
        require(
            "sampler" not in config,
            "This config is a denoiser's, but its recipe is for a language model. Convert the recipe with "
            "recipes.for_denoiser.",
        )
        check_sizes(config)
        super().__init__(config, assets)

    def _set_up(self, objective: Objective, assets: pathlib.Path | None) -> None:
        config = self.config
        self._check_search()
        longest_prompt = max(len(task.tokens) for task in self.source.tasks.first)
        self.policy = dataclasses.replace(self.source.encoder.policy, longest_prompt=longest_prompt)
        placement = Placement.of(config, self.policy.model, jax.devices())
        if jax.device_count() > 1:
            log.info(placement)
        self.placement = placement
        self.mesh = placement.training
        self.trainer = trainer_of(config, self.policy, self.mesh, objective)
        made = {name: self._other_trainer(name, node, assets) for name, node in config.recipe.trainers.items()}
        self.others = {name: trainer for name, trainer in made.items() if trainer}
        require(
            not self.acting or not placement.splits_processes,
            f"Processes that only sample receive the policy's weights, and not those of {', '.join(self.acting)}. Let "
            "all the roles share the policy's weights, or set staleness=0.",
        )
        self.engine = Engine(
            config, self.source.encoder, self.source.scorer, self.trainer, placement, self.source.order
        )
        self._saver = SampleSaver(config.log.samples, config.log.sample_bytes, Speller(self.policy.tokenizer))
        self._load_start: Load | None = None
        self._load_others: dict[str, Load] = {}

    def _check_search(self) -> None:
        config = self.config
        models = {*config.needs, *config.recipe.models}
        if self.source.trains_verifier:
            require(
                searching.VERIFIER not in config.needs,
                f"This run's own model is the {searching.VERIFIER}, so needs.{searching.VERIFIER} cannot be set. To "
                "search with another verifier, evaluate the policy's run.",
            )
            models.add(searching.VERIFIER)
        searching.check(config.search, models)
        require(
            not config.search.methods or not config.recipe.scorer or self.source.trains_verifier,
            "A reward model samples nothing, so it cannot search. Evaluate a policy's run, and give the reward model "
            "as --verifier.",
        )

    def _other_trainer(self, name: str, node: ConfigDict, assets: pathlib.Path | None) -> Trainer | None:
        """One of `recipe.trainers`; or None, if its function says that these settings do not need it."""
        taken = {*states.RESERVED, *schedule.INPUTS}
        require(
            name not in taken,
            f"recipe.trainers may not have one named {name!r}, since rljax uses that name. Choose another.",
        )
        config = Stage.of(node)({"config": self.config, "all_tasks": self.source.tasks})
        if config is None:
            return None
        if name not in self.source.copies:
            return trainer_of(config, Encoder(config, assets).policy, self.mesh)
        trainer = trainer_of(config, self.policy, self.mesh)  # it samples, so it shares the policy's programs
        trainer.models = self.trainer.models
        return trainer

    def close(self) -> None:
        """Closes the environments that `rollout.carry_over` has left open. A `Run` calls this as it ends."""
        if self.engine.open_episodes:
            self.engine.open_episodes.close()

    def uses(self, name: str) -> bool:
        if name.startswith(START):
            return name != START or not self.config.init_from
        if self._starts_a_trainer(name):
            return True
        if self.source.trains_verifier and name == searching.VERIFIER:
            return False
        asked = self.source.models | self.trainer.policy.other_models | searching.needed(self.config.search)
        asked |= self._evaluation.needs
        if self.source.trains_verifier and name == SOLVER:
            return name in asked
        return name in asked or bool(self.source.scorer and self.source.scorer.uses_models)

    @property
    def _evaluation(self) -> Stage:
        return Stage.of(self.config.recipe.evaluate)

    def _starts_a_trainer(self, name: str) -> bool:
        return name in self.others and name in self.config.recipe.models

    @property
    def evaluates_with_others(self) -> bool:
        """Whether an evaluation needs any of the run's other models."""
        judged = self.source.scorer and self.source.scorer.uses_models
        asked = self._evaluation.needs.intersection(self.config.recipe.models)
        return bool(judged or asked or self.config.search.methods or SOLVER in self.source.models)

    def lend(self, name: str, source: Load | object) -> None:
        if name.startswith(START):
            if callable(source):
                self._load_start = source  # only `init` calls it
            return
        if self._starts_a_trainer(name):
            if callable(source):
                self._load_others[name] = source
            return
        if callable(source):
            source = self._reader_of(name, source(self.placement.loading))
        self.engine.lent[name] = source
        if self.source.scorer:
            self.source.scorer.models[name] = source

    def offer_start(self, name: str, load: Load) -> None:
        """Internal: what a trainer that samples starts from, if there is one of that name and it has no other start."""
        if name in self.acting:
            self._load_others.setdefault(name, load)

    def _reader_of(self, name: str, loaded: Loaded) -> object:
        require(loaded.tokenizer is not None, f"The {name} has no tokenizer files.")
        is_solver = self.source.trains_verifier and name == SOLVER
        if is_solver:
            scores = loaded.model.architecture.labels or loaded.model.architecture.steps
            require(not scores, "A reward model cannot be the solver. Set recipe.models.solver.path.")
        if self.source.scorer and not loaded.model.architecture.vision and self.policy.model.architecture.vision:
            rows = itertools.chain(self.source.tasks.rows, self.source.held_out.rows)
            sight.check_blind_model(name, self.source.scorer, rows)
        in_readouts = name in self.trainer.policy.other_models
        stages = (self.source.collector, self._evaluation)
        if is_solver or in_readouts or any(name in getattr(stage.fn, "shares_tokens", ()) for stage in stages):
            self.policy.check_same_tokens(name, loaded.tokenizer)
        if in_readouts and not self.placement.only_samples:
            self.trainer.models[name] = self.policy.companion(loaded.model)
        reference = None if loaded.reference is None else self.engine.for_sampling(loaded.reference)
        reader = self.engine.reader(self.engine.for_sampling(loaded.model), loaded.tokenizer, reference)
        searching.compare_steps(reader, self.engine.boundaries)
        self._check_for_rewards(name, reader)
        return reader

    def _check_for_rewards(self, name: str, reader: Reader) -> None:
        """Shows a model to each reward that is marked with `marks.checks_models`."""
        scorer = self.source.scorer
        if not scorer:
            return
        for reward, stage in scorer.stages.items():
            if hasattr(stage.fn, "check_model"):
                rows = itertools.chain(self.source.tasks.rows, self.source.held_out.rows)
                own = (row for row in rows if reward in scorer.applying_to(sets.name_of(row)))
                stage.fn.check_model(name, reader, own, **stage.settings)

    def init(self, start: LanguageModel | None = None, *, trains: bool = True) -> PolicyState:
        """The first state. Unless it `trains`, it can only be evaluated.

        Each of `recipe.trainers` starts from the one of `recipe.models` that has its name, or else from the policy.
        """
        if self._load_start:
            loaded = self._load_start(self.placement.loading)
            self.policy.check_same_tokens("model to start from", loaded.tokenizer)
            start = loaded.model
        starts = {name: self._start_of(name) for name in self._load_others}
        if self.placement.only_samples:
            state = self.abstract_state()
            return state.replace(train=jax.tree.map(_held_elsewhere, state.train))
        seed = self.config.seed
        tasks = len(self.source.tasks)
        policy = self.trainer.init(seed, start, tasks=tasks, trains=trains)
        model = self.trainer.model(policy)
        others = {
            name: trainer.init(seed, starts.get(name, model), tasks=tasks, trains=trains)
            for name, trainer in self.others.items()
        }
        return RunState(self._trained(policy, others), self.source.first_state())

    def _start_of(self, name: str) -> LanguageModel:
        """Loads the model that one of `recipe.trainers` starts from. Its weights must fit the trainer's as they are."""
        loaded = self._load_others[name](self.placement.loading)
        what = f"model at recipe.models.{name}.path"
        require(loaded.tokenizer is not None, f"The {what} has no tokenizer files.")
        self.policy.check_same_tokens(what, loaded.tokenizer)
        trainer = self.others[name]
        ours = trainer.model(trainer.abstract_state()).architecture
        theirs = loaded.model.architecture
        kind = "a reward model with one output" if ours.labels else "a language model"
        require(theirs.labels == ours.labels, f"The {what} must be {kind}.")
        require(
            not theirs.input_template,
            f"The {what} was trained with a template of its own (recipe.template), which this method does not support.",
        )
        require(
            all(getattr(theirs, size, None) == getattr(ours, size, None) for size in _SIZES),
            f"The {what} must have the policy's architecture.",
        )
        return loaded.model

    def for_samplers(self, train: Trained) -> dict[str, Weights]:
        """Internal: the parts of the policy's state that collecting and evaluating read, by their names in it."""
        state = train.policy
        policy = self.policy
        parts = {"frozen": state.frozen, "params": policy.without_heads(state.params) | policy.only_head(state.params)}
        for name in sorted((self.source.copies | _held_out.copies(self.config)) - {"policy"}):
            parts[name] = policy.without_heads(getattr(state, name))
        return {name: dict(sorted(weights.items())) for name, weights in parts.items()}

    @functools.cached_property
    def samplers_layout(self) -> Layout:
        """Internal: of every weight in those parts, on the sampling mesh."""
        head = self.policy.only_head(self.trainer.policy.layout(self.placement.sampling).trained)
        return self.placement.sampling_layout(self.policy.model) | head

    def as_sent(self, parts: Mapping[str, Weights]) -> Trained:
        """Internal: what stands for the trainers' state in a process that only samples, made of those parts."""
        empty = states.TrainState(params={}, optimizer=(), frozen={}, reference={}, delayed={}, memory={})
        return Trained(empty.replace(**parts))

    def _schedule_inputs(self) -> dict[str, object]:
        return {"contexts": self.source.encoder.contexts}


def _held_elsewhere(like: jax.ShapeDtypeStruct) -> jax.Array:
    """An array on other processes' devices. It takes no memory here, and lets this process join in a checkpoint."""
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, [], dtype=like.dtype)
