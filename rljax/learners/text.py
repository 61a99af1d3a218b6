"""What every learner of text has: a model on its devices, its state, its update, and evaluation by sampling."""

import copy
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

from rljax import mesh as meshes
from rljax.chat import Template
from rljax.chat.contexts import ContextRenderer
from rljax.collection import assembly, playing
from rljax.collection.device_lock import DeviceLock
from rljax.collection.reader import Reader
from rljax.collection.rollout import Rollout
from rljax.config import Stage, at_least
from rljax.data import tokenized
from rljax.data.json_rows import Row
from rljax.data.shapes import Conventions
from rljax.data.tasks import Task, encode_prompts, encode_tasks, naming, ordered, reworded
from rljax.data.tokenized import Tokenized
from rljax.envs.pool import EnvConfig
from rljax.errors import require, unknown
from rljax.evaluation import scores, searching
from rljax.models import Decoder, weights
from rljax.models.hf import exporting
from rljax.models.weights import Weights
from rljax.policies.decoder import Policy
from rljax.policies.placement import Placement
from rljax.rewards.grading import ENVIRONMENT, Grader, History
from rljax.rewards.scorer import Scorer, TrainerState
from rljax.sampling import Boundaries, Sampler
from rljax.training.objective import Objective
from rljax.training.trainer import Updater
from rljax.types import Batch, Memory, Metrics, Rollouts, State

log = logging.getLogger("rljax")

SAMPLING, _UPDATING, EVALUATING, REPLAYING = range(4)  # streams of random numbers
START = "start"  # a run begins with the weights of the last model that it needs whose name begins so
REWARD_HISTORY = "reward_history"  # the key of the state that holds the fields of a `History`


def sampler_of(config: ConfigDict) -> Sampler:
    """As `config.rollout` says, but for the stop strings, which need a tokenizer."""
    return Sampler(**{k: v for k, v in config.rollout.items() if k not in ("prompts", "group_size", "stop")})


def check_sizes(config: ConfigDict) -> None:
    at_least(config, 1, "rollout.prompts", "rollout.group_size", "recipe.epochs", "recipe.minibatches", "eval.samples")
    at_least(config, 0, "eval.tasks", "eval.temperature", "recipe.reset_reference", "recipe.delay")
    at_least(config, 0, "compute.micro_batch_tokens", "scoring.timeout", "data.max_rows", "data.max_bytes")
    require(config.rollout.temperature > 0, "rollout.temperature must be above 0: a greedy policy explores nothing.")
    require(0 < config.recipe.delay_mix <= 1, "recipe.delay_mix must be above 0 and at most 1.")
    sampler_of(config)
    Boundaries(**config.boundaries)
    require(not (config.search.methods and config.env.make), "A search takes single-turn tasks, and no environment.")


def scorer_of(config: ConfigDict, rows: Sequence[Row], world: EnvConfig | None = None) -> Scorer:
    """The rewards, once they and any environment have accepted the rows."""
    columns = {name for row in rows for name in row} - {"prompt"}
    scorer = Scorer(config.rewards, columns | set(playing.COLUMNS if world else ()), config.scoring.timeout)
    for key in ("eval.reward", "correct.reward"):
        if config[key] and config[key] not in scorer.stages:
            raise unknown(key, config[key], scorer.stages)
    if not Conventions.of(config.data).checks_rows:
        return scorer
    for stage in scorer.stages.values():
        if hasattr(stage.fn, "check_rows"):
            stage.fn.check_rows(rows, **stage.settings)
    if world and hasattr(world.env, "check_rows"):
        world.env.check_rows(rows)
    return scorer


def with_own_memory(state: State) -> State:
    """A collector changes its memory in place. If it then fails, the state that is saved must not have changed."""
    return state | {"collector": copy.deepcopy(state["collector"])} if "collector" in state else state


def checked(batch: Rollouts) -> Rollouts:
    """What a collector returned, if each of its arrays has an entry for each prompt."""
    count = len(batch.tokens)
    for name, array in batch.extras.items():
        require(
            np.shape(array)[:1] in ((), (count,)),
            f"recipe.collect added {name!r} with the shape {np.shape(array)}, to a batch of {count} prompts.",
        )
    return batch


class TextLearner:
    """A subclass adds the data, `collect` and `evaluate`. Making one loads no weights.

    A subclass sets `config` and `assets` first, since reading its data asks whether the model `takes_chats`.
    """

    tasks: Tokenized[Any]
    held_out: Tokenized[Any]
    trained_on = 0.0  # the share of the held-out rows that equal a training row
    own_models: tuple[str, ...] = ()  # names under which the trained model itself serves a search

    def __init__(
        self,
        config: ConfigDict,
        assets: pathlib.Path | None = None,
        scorer: Scorer | None = None,
        world: EnvConfig | None = None,
    ):
        self.config = config
        self.assets = assets
        self.scorer = scorer
        self.world = world
        objective = Objective(config)
        self.collector = Stage.of(config.recipe.collect)
        self.evaluator = Stage.of(config.recipe.evaluate)
        self.evaluator.check({"rollout", "tasks", "reference", "head", "recipe"})
        self.start: Any = None
        self.lent: dict[str, Any] = {}
        searching.check(config.search, {*config.needs, *config.recipe.models, *self.own_models})
        for name in set(self.own_models) & set(config.needs):
            require(False, f"This run's own model is the {name}. To use another, evaluate the policy's run.")
        require(
            not config.search.methods or not config.recipe.scorer or self.own_models,
            "A reward model samples nothing. To search with it, evaluate a policy's run, and give it as --verifier.",
        )
        policy = self.policy
        require(
            config.recipe.scorer or not policy.model.architecture.labels,
            f"{config.init_from or config.model.name} is a reward model, and this method trains a language model.",
        )
        self.placement = Placement.of(config, policy.model, jax.devices())
        self.mesh = self.placement.training
        self.turns = DeviceLock(self.placement.shares_devices)
        if jax.device_count() > 1:
            log.info(self.placement)
        self.sampler = dataclasses.replace(
            sampler_of(config), stop=config.rollout.stop, tokenizer=policy.tokenizer, mesh=self.placement.sampling
        )
        self.updater = Updater(config, policy, objective, self.mesh)
        tools = getattr(world.env, "tools", ()) if world else ()
        stop_ids = self.sampler.choice(policy.model).stop_ids
        self.template = Template(policy.tokenizer, config.model.template_args.to_dict(), stop_ids, tools)
        self.contexts = ContextRenderer(self.template, config.env.history)
        self.encode_prompts = Conventions.of(config.data).prompt_encoder(self, self._encode_prompts)

    def _encode_prompts(self, rows: Sequence[Row]) -> list[list[int]]:
        if not self.world:
            return encode_prompts(self.template, rows)
        encoded = []
        for row in rows:
            with naming(row):
                encoded.append(self.contexts.context(row).tokens)
        return encoded

    @functools.cached_property
    def policy(self) -> Policy:
        return Policy.of(self.config.model, self.assets, self.config.recipe.scorer, self.step_reading())

    @property
    def reads_plain_questions(self) -> bool:
        """Whether its weights come from a run that gave them questions without the chat template."""
        return bool(self.assets and json.loads((self.assets / "prompts.json").read_bytes())["plain_questions"])

    def takes_chats(self) -> bool:
        return bool(self.policy.tokenizer.chat_template) and not self.reads_plain_questions

    def step_reading(self) -> dict[str, Any]:
        """The `Architecture.steps` of the model that it trains."""
        return {}

    def abstract_state(self) -> State:
        memory = {"collector": Memory({})} if "memory" in self.collector.needs else {}
        return self.updater.abstract_state() | {"cursor": 0} | memory

    def init(self, start: Decoder | None = None) -> State:
        state = self.abstract_state()
        start = self._start() if self.start else start
        params, frozen = self.policy.split(self.policy.first_weights(self.mesh, self.config.seed, start))
        state |= {"params": self.updater.network.first_params(params), "frozen": {"weights": frozen, "reference": {}}}
        if "memory" in state:
            state["memory"] = Memory(jax.device_get(self.updater.objective.first_memory(len(self.tasks))))
        state = self.updater.with_delayed(self.updater.with_reference(state))
        return state | {"optimizer": meshes.zeros(state["optimizer"])}

    def _start(self) -> Decoder:
        model, tokenizer, *_ = self.start(self.mesh)
        self.policy.check_same_tokens("model to start from", tokenizer)
        return model

    def uses(self, name: str) -> bool:
        if name.startswith(START):
            return name != START or not self.config.init_from
        asked = self.collector.needs | self.updater.network.others | searching.needed(self.config.search)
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
            searching.compare_steps(source, Boundaries(**self.config.boundaries))
            if name in getattr(self.collector.fn, "shares_tokens", ()):
                self.policy.check_same_tokens(name, tokenizer)
        self.lent[name] = source
        if self.scorer:
            self.scorer.models[name] = source

    def _for_sampling(self, model: Decoder) -> Decoder:
        if self.placement.sampling == self.mesh and model.dtype == np.float32:
            return model
        return weights.filled(model, self.placement.to_sampling(model, weights.weights_of(model)))

    def reader(self, model: Decoder, tokenizer: Any, reference: Decoder | None = None) -> Reader:
        arguments = self.config.model.template_args.to_dict()
        return Reader(model, tokenizer, self.placement.sampling, arguments, self.turns.sampling, reference)

    def readers(self, state: State) -> dict[str, Any]:
        """The models that a search can use."""
        return self.lent

    def model(self, state: State) -> Decoder:
        return self.policy.holding(state["params"], state["frozen"]["weights"])

    def update(self, state: State, data: Rollouts, step: int) -> tuple[State, Metrics]:
        data = assembly.with_failures_lowest(data)  # a subclass may have put a model's rewards in their place
        with self.turns.updating(), jax.profiler.TraceAnnotation("update"):
            started = time.perf_counter()
            state, metrics = jax.block_until_ready(self.updater(state, data, step, self.key(_UPDATING, step)))
            return state, metrics | {"time/update": time.perf_counter() - started}

    def save_assets(self, folder: pathlib.Path) -> None:
        exporting.write_description(self.policy.model.architecture, self.policy.tokenizer, folder)
        plain = isinstance(self.tasks.rows[0]["prompt"], str)
        (folder / "prompts.json").write_text(
            json.dumps({"plain": plain, "plain_questions": self.reads_plain_questions})
        )

    def as_tasks(self, rows: Sequence[Row], split: str) -> Tokenized[Task]:
        limit = min(self.config.data.max_prompt_tokens, self.policy.room_for_prompts(self.sampler.max_new_tokens))
        return encode_tasks(rows, self.encode_prompts, limit, split, Conventions.of(self.config.data).lazy)

    def order_of(self, tasks: Tokenized[Any]) -> Callable[[int], int]:
        """The id of the task at each position of the run."""
        length = self.config.steps * self.config.rollout.prompts
        return ordered(tasks.rows, self.config.seed, self.config.data.curriculum, length)

    def evaluated(self, held_out: Tokenized[Any]) -> list[Any]:
        """Those that every evaluation uses, so that two differ only by the weights."""
        return held_out.chosen(self.config.eval.tasks)

    def evaluate(self, state: State, step: int) -> Batch:
        result = self.evaluate_held_out(state, step)
        if self.trained_on:
            result.metrics["trained_on"] = self.trained_on
        return result

    def evaluate_held_out(self, state: State, step: int) -> Batch:
        return self.evaluate_by_sampling(state, self.held_out, step)

    def fingerprint(self) -> str:
        return tokenized.fingerprint(self.tasks, self.held_out)

    def evaluate_by_sampling(self, state: State, held_out: Tokenized[Task], step: int) -> Batch:
        """Every evaluation uses the same random numbers."""
        settings = self.config.eval
        sampler = dataclasses.replace(self.sampler, temperature=settings.temperature)
        model = self.on_sampling_mesh(state, state["params"], copy=False)
        kl = {}
        everywhere = jax.NamedSharding(self.placement.sampling, jax.P())
        with jax.default_device(self.placement.sampling.local_devices[0]):  # or the programs would be traced again
            rollout = self.rollout(state, model, sampler, settings.samples, self.key(EVALUATING, 0), step)
            tasks = sorted(self.evaluated(held_out), key=lambda task: len(task.tokens))
            if self.config.search.methods:
                return searching.evaluate(self.config.search, rollout, tasks, self.readers(state))
            inputs = {"rollout": rollout, "tasks": tasks, "recipe": self.config.recipe}
            if settings.kl or "reference" in self.evaluator.needs:
                inputs["reference"] = self.on_sampling_mesh(state, self.updater.reference(state), copy=False)
            if "head" in self.evaluator.needs:
                inputs["head"] = jax.device_put(self.updater.network.head(state["params"]), everywhere)
            rollouts = self.evaluator(inputs)
            if settings.kl:
                ratios = rollouts.extras["unfiltered_logprobs"] - rollout.logprobs(rollouts, inputs["reference"])
                kl["kl"] = float(ratios.sum(-1, where=rollouts.mask)[rollouts.valid].mean())
        described = rollout.metrics(rollouts)
        metrics = {
            name: x for name, x in described.items() if name.startswith(("rewards/", "length/", "env/", "attempt"))
        }
        if self.world and (settings.reward or next(iter(self.config.rewards))) == ENVIRONMENT:
            summary = scores.of_episodes(rollouts, getattr(self.world.env, "score", float))
        else:
            summary = scores.of_batch(rollouts)
        return Batch(rollouts, summary | metrics | kl, rollout.transcripts)

    def rollout(
        self, state: State, model: Decoder, sampler: Sampler, group_size: int, key: jax.Array, done: int
    ) -> Rollout:
        assert self.scorer
        room = self.policy.room_for_prompts(sampler.max_new_tokens)
        kind: Any = functools.partial(playing.Playing, world=self.world) if self.world else Rollout
        history = History(**copy.deepcopy(state.get(REWARD_HISTORY, Memory({})).value))
        score_from = self.config.eval.reward
        grader = Grader(self.scorer, score_from, self.config.correct.reward, self.config.correct.at, history)
        return kind(
            model,
            sampler,
            self.scorer,
            grader,
            group_size,
            key,
            TrainerState(done, self.config.steps, state["cursor"] / len(self.tasks)),
            self.turns.sampling,
            functools.partial(reworded, self.encode_prompts, room),
            self.updater.budget,
            self.contexts,
            Boundaries(**self.config.boundaries),
        )

    def on_sampling_mesh(self, state: State, params: Weights, copy: bool) -> Decoder:
        """An update overwrites the weights that it trains, so sampling meanwhile needs a `copy`."""
        parts = [{n: x for n, x in params.items() if not n.startswith("critic/")}, state["frozen"]["weights"]]
        moves = self.placement.sampling != self.mesh
        moved = [self.placement.to_sampling(self.policy.model, part) for part in parts[: 2 if moves else copy]]
        return self.policy.holding(*parts, *moved)

    def key(self, stream: int, step: int) -> jax.Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(self.config.seed), stream), step)
