"""What every learner of text has: a model on its devices, its state, its update, and evaluation by sampling."""

import dataclasses
import functools
import json
import logging
import pathlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax._errors import require, unknown
from rljax.config import Stage, at_least
from rljax.data import _tasks
from rljax.data._json import Row
from rljax.data._tasks import Task
from rljax.data._views import Viewer
from rljax.envs._world import World
from rljax.learners import _evaluation, _optimizer, _playing, _searching
from rljax.learners._objective import Objective
from rljax.learners._placement import Placement
from rljax.learners._policy import Policy
from rljax.learners._reader import Reader
from rljax.learners._rollout import Rollout
from rljax.learners._sharing import Turns
from rljax.learners._update import Updater
from rljax.models import Decoder, _export, _weights
from rljax.models._weights import Weights
from rljax.rewards._scorer import Scorer, TrainerState
from rljax.sampling import Boundaries, Sampler
from rljax.types import Batch, Memory, Metrics, Rollouts, State

log = logging.getLogger("rljax")

SAMPLING, _UPDATING, EVALUATING, REPLAYING = range(4)  # streams of random numbers
START = "start"  # a run begins with the weights of the last model that it needs whose name begins so


def sampler_of(config: ConfigDict) -> Sampler:
    """As `config.rollout` says, but for the stop strings, which need a tokenizer."""
    return Sampler(**{k: v for k, v in config.rollout.items() if k not in ("prompts", "group_size", "stop")})


def check_sizes(config: ConfigDict) -> None:
    at_least(config, 1, "rollout.prompts", "rollout.group_size", "recipe.epochs", "recipe.minibatches", "eval.samples")
    at_least(config, 0, "eval.tasks", "eval.temperature", "recipe.reset_reference", "recipe.delay")
    at_least(config, 0, "compute.micro_batch_tokens")
    require(config.rollout.temperature > 0, "rollout.temperature must be above 0: a greedy policy explores nothing.")
    require(0 < config.recipe.delay_mix <= 1, "recipe.delay_mix must be above 0 and at most 1.")
    sampler_of(config)
    Boundaries(**config.boundaries)
    require(not (config.search.methods and config.env.make), "A search takes single-turn tasks, and no environment.")


def scorer_of(config: ConfigDict, rows: Sequence[Row]) -> Scorer:
    columns = {name for row in rows for name in row} - {"prompt"}
    scorer = Scorer(config.rewards, columns | set(_playing.COLUMNS if config.env.make else ()))
    for key in ("eval.reward", "correct.reward"):
        if config[key] and config[key] not in scorer.stages:
            raise unknown(key, config[key], scorer.stages)
    for stage in scorer.stages.values():
        if hasattr(stage.fn, "check_rows"):
            stage.fn.check_rows(rows, **stage.settings)
    return scorer


class TextLearner:
    """A subclass adds the data, `collect` and `evaluate`. Making one loads no weights."""

    tasks: Sequence[Any] = ()
    own_models: tuple[str, ...] = ()  # names under which the trained model itself serves a search

    def __init__(
        self,
        config: ConfigDict,
        assets: pathlib.Path | None = None,
        scorer: Scorer | None = None,
        world: World | None = None,
    ):
        self.config, self.scorer, self.world, objective = config, scorer, world, Objective(config)
        self.collector, self.evaluator = Stage.of(config.recipe.collect), Stage.of(config.recipe.evaluate)
        self.evaluator.check({"rollout", "tasks", "reference", "head", "recipe"})
        self.start: Any = None
        self.lent: dict[str, Any] = {}
        _searching.check(config.search, {*config.needs, *config.recipe.models, *self.own_models})
        for name in set(self.own_models) & set(config.needs):
            require(False, f"This run's own model is the {name}. To use another, evaluate the policy's run.")
        require(
            not config.search.methods or not config.recipe.scorer or self.own_models,
            "A reward model samples nothing. To search with it, evaluate a policy's run, and give it as --verifier.",
        )
        policy = self.policy = Policy.of(config.model, assets, config.recipe.scorer, self.step_reading())
        require(
            config.recipe.scorer or not policy.model.architecture.labels,
            f"{config.init_from or config.model.name} is a reward model, and this method trains a language model.",
        )
        self.placement = Placement.of(config, policy.model, jax.devices())
        self.mesh, self.turns = self.placement.training, Turns(self.placement.shares_devices)
        if jax.device_count() > 1:
            log.info(self.placement)
        self.sampler = dataclasses.replace(
            sampler_of(config), stop=config.rollout.stop, tokenizer=policy.tokenizer, mesh=self.placement.sampling
        )
        self.updater = Updater(config, policy, objective, self.mesh)
        tools = getattr(world.env, "tools", ()) if world else ()
        self.viewer = Viewer(policy.encoder, self.sampler.choice(policy.model).stop_ids, config.env.history, tools)

    def step_reading(self) -> dict[str, Any]:
        """The `Architecture.steps` of the model that it trains."""
        return {}

    def abstract_state(self) -> State:
        memory = {"collector": Memory({})} if "memory" in self.collector.needs else {}
        return self.updater.abstract_state() | {"cursor": 0} | memory

    def init(self, start: Decoder | None = None) -> State:
        state, start = self.abstract_state(), self._start() if self.start else start
        params, frozen = self.policy.split(self.policy.first_weights(self.mesh, self.config.seed, start))
        state |= {"params": self.updater.network.first_params(params), "frozen": {"weights": frozen, "reference": {}}}
        if "memory" in state:
            state["memory"] = Memory(jax.device_get(self.updater.objective.first_memory(len(self.tasks))))
        state = self.updater.with_delayed(self.updater.with_reference(state))
        return state | {"optimizer": _optimizer.zeros(state["optimizer"])}

    def _start(self) -> Decoder:
        model, tokenizer, *_ = self.start(self.mesh)
        self.policy.check_same_tokens("model to start from", tokenizer)
        return model

    def uses(self, name: str) -> bool:
        if name.startswith(START):
            return name != START or not self.config.init_from
        asked = self.collector.needs | self.updater.network.others | _searching.needed(self.config.search)
        return name not in self.own_models and (name in asked or bool(self.scorer and self.scorer.uses_models))

    def lend(self, name: str, source: Callable[[Any], tuple[Any, ...]] | Any) -> None:
        if name.startswith(START):
            self.start = source or self.start  # loaded only by `init`
            return
        if callable(source):
            model, tokenizer, *reference = source(self.mesh)
            require(tokenizer is not None, f"The {name} has no tokenizer files.")
            if name in self.updater.network.others:
                self.updater.lent[name] = model
                self.policy.check_same_tokens(name, tokenizer)
            source = self.reader(self._for_sampling(model), tokenizer, *map(self._for_sampling, reference))
            _searching.compare_steps(source, Boundaries(**self.config.boundaries))
            if name in getattr(self.collector.fn, "shares_tokens", ()):
                self.policy.check_same_tokens(name, tokenizer)
        self.lent[name] = source
        if self.scorer:
            self.scorer.models[name] = source

    def _for_sampling(self, model: Decoder) -> Decoder:
        if self.placement.sampling == self.mesh and model.dtype == np.float32:
            return model
        return _weights.filled(model, self.placement.to_sampling(model, _weights.weights_of(model)))

    def reader(self, model: Decoder, tokenizer: Any, reference: Decoder | None = None) -> Reader:
        arguments = self.config.model.template_args.to_dict()
        return Reader(model, tokenizer, self.placement.sampling, arguments, self.turns.sampling, reference)

    def readers(self, state: State) -> dict[str, Any]:
        """The models that a search can use."""
        return self.lent

    def model(self, state: State) -> Decoder:
        return self.policy.holding(state["params"], state["frozen"]["weights"])

    def update(self, state: State, data: Rollouts, step: int) -> tuple[State, Metrics]:
        with self.turns.updating(), jax.profiler.TraceAnnotation("update"):
            started = time.perf_counter()
            state, metrics = jax.block_until_ready(self.updater(state, data, step, self.key(_UPDATING, step)))
            return state, metrics | {"time/update": time.perf_counter() - started}

    def save_assets(self, folder: pathlib.Path) -> None:
        _export.write_description(self.policy.model.architecture, self.policy.tokenizer, folder)
        (folder / "prompts.json").write_text(json.dumps({"plain": isinstance(self.tasks[0].row["prompt"], str)}))

    def as_tasks(self, rows: Sequence[Row], split: str) -> list[Task]:
        limit = min(self.config.data.max_prompt_tokens, self.policy.room_for_prompts(self.sampler.max_new_tokens))
        return _tasks.encode_tasks(rows, self.viewer if self.world else self.policy.encoder, limit, split)

    def evaluated(self, held_out: Sequence[Any]) -> list[Any]:
        """Those that every evaluation uses, so that two differ only by the weights."""
        return [
            held_out[i] for i in np.random.default_rng(0).permutation(len(held_out))[: self.config.eval.tasks or None]
        ]

    def evaluate_by_sampling(self, state: State, held_out: Sequence[Task], step: int) -> Batch:
        """Every evaluation uses the same random numbers."""
        settings = self.config.eval
        sampler = dataclasses.replace(self.sampler, temperature=settings.temperature)
        model, kl = self.on_sampling_mesh(state, state["params"], copy=False), {}
        everywhere = jax.NamedSharding(self.placement.sampling, jax.P())
        with jax.default_device(self.placement.sampling.local_devices[0]):  # or the programs would be traced again
            rollout = self.rollout(state, model, sampler, settings.samples, self.key(EVALUATING, 0), step)
            tasks = sorted(self.evaluated(held_out), key=lambda task: len(task.tokens))
            if self.config.search.methods:
                return _searching.evaluate(self.config.search, rollout, tasks, self.readers(state), self.task_reward)
            inputs = {"rollout": rollout, "tasks": tasks, "recipe": self.config.recipe}
            if settings.kl or "reference" in self.evaluator.needs:
                inputs["reference"] = self.on_sampling_mesh(state, self.updater.reference(state), copy=False)
            if "head" in self.evaluator.needs:
                inputs["head"] = jax.device_put(self.updater.network.head(state["params"]), everywhere)
            rollouts = self.evaluator(inputs)
            if settings.kl:
                ratios = rollouts.extras["unfiltered_logprobs"] - rollout.logprobs(rollouts, inputs["reference"])
                kl["kl"] = float(ratios.sum(-1, where=rollouts.mask)[rollouts.valid].mean())
        scores = rollouts.extras[f"reward_{self.task_reward}"]
        described = rollout.metrics(rollouts)
        metrics = {
            name: x for name, x in described.items() if name.startswith(("rewards/", "length/", "env/", "attempt"))
        }
        summary = _evaluation.summarise(scores, self.task_reward)
        if self.world and self.task_reward == _playing.RETURN:
            summary = _evaluation.of_episodes(rollouts, scores, getattr(self.world.env, "score", float))
        return Batch(rollouts, summary | metrics | kl, rollout.transcripts)

    @property
    def task_reward(self) -> str:
        return self.config.eval.reward or next(iter(self.config.rewards))

    def rollout(
        self, state: State, model: Decoder, sampler: Sampler, group_size: int, key: jax.Array, done: int
    ) -> Rollout:
        assert self.scorer
        room = self.policy.room_for_prompts(sampler.max_new_tokens)
        kind: Any = functools.partial(_playing.Playing, world=self.world) if self.world else Rollout
        return kind(
            model,
            sampler,
            self.scorer,
            (self.config.correct.reward or self.task_reward, self.config.correct.at),
            group_size,
            key,
            TrainerState(done, self.config.steps, state["cursor"] / len(self.tasks)),
            self.turns.sampling,
            functools.partial(_tasks.reworded, self.viewer if self.world else self.policy.encoder, room),
            self.updater.budget,
            self.viewer,
            Boundaries(**self.config.boundaries),
        )

    def on_sampling_mesh(self, state: State, params: Weights, copy: bool) -> Decoder:
        """An update overwrites the weights that it trains, so sampling meanwhile needs a `copy`."""
        parts = [{n: x for n, x in params.items() if not n.startswith(_optimizer.CRITIC)}, state["frozen"]["weights"]]
        moves = self.placement.sampling != self.mesh
        moved = [self.placement.to_sampling(self.policy.model, part) for part in parts[: 2 if moves else copy]]
        return self.policy.holding(*parts, *moved)

    def key(self, stream: int, step: int) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.config.seed), stream), step)
