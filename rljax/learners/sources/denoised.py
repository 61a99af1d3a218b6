"""A denoiser's batches: paths that it samples, or data with noise added."""

import collections
import dataclasses
import itertools
import logging
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax.collection import assembly
from rljax.collection.path_rollout import PathRollout
from rljax.config import Stage, function_name
from rljax.data.json_rows import Row
from rljax.data.order import Order
from rljax.data.samples import CLEAN, DenoisingTask, Examples, load_samples
from rljax.data.splits import Splits
from rljax.data.tokenized import Tokenized
from rljax.diffusion import Sampler
from rljax.errors import require
from rljax.evaluation import denoisers
from rljax.learners.engine import BaseEngine, Stream, run_key
from rljax.learners.sources import set_reports
from rljax.learners.sources.sampled import (
    COLLECTOR_INPUTS,
    check_groups,
    check_rewards,
    collector_inputs,
    group_metrics,
)
from rljax.learners.sources.source import check_reward_sets, checked, scorer_of
from rljax.learners.state import ActorState, PolicyState, Snapshot
from rljax.models.denoisers.denoiser import Blend, Denoiser
from rljax.policies import denoiser_making
from rljax.policies.heads import DELAYED
from rljax.rewards.grading import Grader
from rljax.rewards.scorer import Scorer, TrainerState
from rljax.sampling.denoising import Drawer
from rljax.training import Objective
from rljax.types import Batch, Rollouts

log = logging.getLogger("rljax")

_ROWS_FOR_A_STEP = 4  # sampling keeps no activations, so it has room for this many rows where training has one step


def sampler_of(settings: ConfigDict | Mapping[str, Any]) -> Sampler:
    """That of `config.sampler`, or of its record."""
    return Sampler(**{key: value for key, value in settings.items() if key != "guidance"})


class LabelEncoder:
    """A run's denoiser, and its rows as tasks. A new network gets a label for each distinct training prompt."""

    def __init__(self, config: ConfigDict, plain: Denoiser | None, prompts: Sequence[str]):
        self._is_own = bool(config.model.make)
        self.plain = plain or denoiser_making.new(config.model, [prompt for prompt in prompts if prompt])
        sampler = sampler_of(config.sampler)
        self.policy = denoiser_making.policy_of(config.model, self.plain, sampler, config.sampler.guidance)

    def as_tasks(self, rows: Sequence[Row], split: str) -> Tokenized[DenoisingTask]:
        """A held-out row whose label no training row has is left out. A training row with one is refused."""
        known = {"", *self.plain.labels}

        def encode(rows: Sequence[Row]) -> list[DenoisingTask]:
            tasks = []
            for row in rows:
                is_unseen = split != "training" and self.plain.labels and row["prompt"] not in known
                tokens = [] if is_unseen else [self.plain.label_of(row["prompt"])]
                tasks.append(DenoisingTask(0, {name: row[name] for name in row if name != CLEAN}, tokens, row[CLEAN]))
            return tasks

        def flaw(task: DenoisingTask) -> str:
            if task.tokens:
                return ""
            return "have a label that the model lacks. A denoiser's prompts are labels, and it cannot read captions"

        return Tokenized(rows, encode, flaw, f"{split} rows", lazy=False)

    def save_assets(self, folder: pathlib.Path, first_row: Row) -> None:
        denoiser_making.save_description(self.plain, self._is_own, folder)


class Denoised:
    """The `Source` of all a denoiser's methods. The recipe's collector samples, or takes its tasks' own samples."""

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None, objective: Objective):
        self.config = config
        recipe = config.recipe
        self.collector = Stage.of(recipe.collect)
        self.collector.check({*COLLECTOR_INPUTS, DELAYED} if recipe.delay else set(COLLECTOR_INPUTS))
        check_groups(config, self.collector, objective)
        plain = denoiser_making.described(config.model, assets)
        shape = plain.shape if plain else tuple(config.model.shape)
        splits = load_samples(config.data, recipe.kind, shape)
        if not splits.train:
            splits = _without_data(plain, splits)
        prompts = sorted({row["prompt"] for row in splits.train})
        self._prompt_ids = {prompt: index for index, prompt in enumerate(prompts)}
        self.encoder = LabelEncoder(config, plain, prompts)
        self._check_model(objective)
        self.tasks = self.encoder.as_tasks(splits.train, "training")
        self.held_out = self.encoder.as_tasks(_labels_in_turn(splits.held_out, config.eval.tasks), "held-out")
        self.trained_on = splits.trained_on
        self.order = Order(config, self.tasks)
        self.scorer: Scorer | None = None
        if config.rewards or recipe.kind == "prompts":
            self.scorer = self._scorer(splits)
        self._objective = objective

    def _check_model(self, objective: Objective) -> None:
        config = self.config
        model = self.encoder.plain
        process = denoiser_making.name_of(model.process)
        require(
            config.recipe.process in ("", process),
            f"This method is for a model trained by {config.recipe.process}, but this model's process is {process}. "
            "dance_grpo and ddpo work with both processes.",
        )
        require(
            config.sampler.guidance == 1 or model.labels,
            "sampler.guidance needs a model with labels (a class-conditional model). Set it to 1.",
        )
        require(config.eval.tasks >= 1, "eval.tasks must be at least 1.")
        self._evaluation_sampler()
        sampler = self.encoder.policy.sampler
        require(
            process != "flow" or sampler.eta == 1,
            "sampler.eta is for a diffusion model, and this is a flow model. Set sampler.noise instead.",
        )
        if config.recipe.kind == "prompts" and "beats" not in objective.needs:  # it learns from paths
            key = "noise" if process == "flow" else "eta"
            require(sampler.steps > 1, "This method needs at least 2 sampler.steps.")
            require(
                getattr(sampler, key) or sampler.least_deviation,
                f"No step of this sampler has noise, so there is no probability to learn from. Raise sampler.{key}.",
            )
        if len(self._prompt_ids) > 1 and not model.labels:
            log.info("This model has no labels, so only the rewards see the prompts.")

    def _scorer(self, splits: Splits) -> Scorer:
        rows = [*self.tasks.rows, *self.held_out.rows]
        check_reward_sets(self.config, rows)
        scorer = scorer_of(self.config, rows, supplied=["samples"])
        scorer.training_set = Examples.of(splits.train)
        for name, stage in scorer.stages.items():
            lacking = stage.needs & ({"completion_ids"} if self.config.needs else {"completion_ids", "models"})
            require(not lacking, f"The reward {name!r} asks for {min(lacking, default='')}, which a denoiser lacks.")
            if hasattr(stage.fn, "check_samples"):
                stage.fn.check_samples(
                    self.encoder.plain.shape, list(self._prompt_ids), scorer.training_set, **stage.settings
                )
        return scorer

    @property
    def copies(self) -> set[str]:
        return {"policy"} | (self.collector.needs & {"reference", DELAYED})

    def first_state(self) -> ActorState:
        return ActorState(memory={} if "memory" in self.collector.needs else None, reward_history={})

    def collect(self, engine: BaseEngine, weights: Snapshot, actor: ActorState, step: int) -> tuple[ActorState, Batch]:
        config = self.config
        drawn = self.order.draw_step(actor.cursor, step)
        cursor = drawn.cursor

        def next_tasks(count: int = config.rollout.prompts) -> list[DenoisingTask]:
            nonlocal cursor
            further = self.order.draw(cursor, count)
            cursor = further.cursor
            return further.items

        key = run_key(config.seed, Stream.SAMPLING, step)
        rollout = self._rollout(engine, weights.models["policy"], actor, key, step - 1)
        inputs = collector_inputs(config, self.order, step, rollout, drawn.items, next_tasks, actor.memory)
        batch = checked(self.collector({**weights.models, **inputs}), self.collector)
        require(
            "times" in batch.extras,
            f"{function_name(self.collector.fn)} returned samples without steps. Pass them through rollout.noised.",
        )
        check_rewards(rollout.grader, self.collector, self._objective, step)
        metrics = set_reports.shares(self.order, batch)
        if "grade_status" in batch.extras:
            batch = assembly.with_failures_lowest(batch)
            metrics |= rollout.metrics(batch) | group_metrics(batch)
        else:
            metrics |= {"epoch": cursor / self.order.epoch_size, **rollout.counts}
        actor = actor.replace(cursor=cursor, reward_history=vars(rollout.grader.history))
        return actor, Batch(batch, metrics, rollout.transcripts)

    def _rollout(
        self, engine: BaseEngine, model: Denoiser, actor: ActorState, key: jax.Array, steps_done: int
    ) -> PathRollout:
        config = self.config
        policy = self.encoder.policy
        scorer = self.scorer or Scorer({}, set(), optional=True)
        budget = engine.trainer.budget
        return PathRollout(
            model=model,
            policy=policy,
            drawer=Drawer(policy.sampler, policy.guidance, engine.placement.sampling, _ROWS_FOR_A_STEP * budget),
            budget=budget,
            device_lock=engine.lock.sampling,
            prompt_ids=lambda prompt: self._prompt_ids.get(prompt, -1),
            scorer=scorer,
            grader=Grader.of(config, scorer, actor.reward_history),
            group_size=config.rollout.group_size,
            key=key,
            trainer_state=TrainerState(steps_done, config.steps, actor.cursor / self.order.epoch_size),
        )

    def _evaluation_sampler(self) -> Sampler:
        settings = self.config.eval
        sampler = self.encoder.policy.sampler
        return dataclasses.replace(sampler, steps=settings.steps or sampler.steps).at_temperature(settings.temperature)

    def evaluate(self, engine: BaseEngine, state: PolicyState, step: int) -> Batch:
        """Every evaluation has the same tasks and the same noise, so that two differ only by the weights."""
        config = self.config
        model = engine.model(state.train.policy)
        reference = engine.model(state.train.policy, "reference")
        rollout = self._rollout(engine, model, state.actor, run_key(config.seed, Stream.EVALUATING, 0), step)
        rollout.group_size = config.eval.samples
        rollout.drawer = dataclasses.replace(rollout.drawer, sampler=self._evaluation_sampler())
        rollout.evaluated = model
        if config.eval.rlg != 1 and denoiser_making.begins_trained(config):
            rollout.evaluated = Blend(reference, model, config.eval.rlg)
        return denoisers.evaluate(config, rollout, self.held_out, reference, self.order.shares)


def _without_data(plain: Denoiser | None, splits: Splits) -> Splits:
    """A trained model needs no data to learn from a reward: it is asked for each of its labels."""
    require(plain, "There is no data: set data.path, or give the experiment a source.")
    assert plain
    rows = [{"prompt": label, CLEAN: np.zeros((0, *plain.shape), np.float32)} for label in plain.labels or [""]]
    return Splits(rows, splits.held_out or rows, trained_on=1.0)


def _labels_in_turn(rows: Sequence[Row], evaluated: int) -> list[Row]:
    """So that any first rows have the labels evenly. If there are more than are `evaluated`, chance picks those."""
    by_prompt = collections.defaultdict(list)
    for row in rows:
        by_prompt[row["prompt"]].append(row)
    prompts = sorted(by_prompt)
    if len(prompts) > evaluated:
        np.random.default_rng(0).shuffle(prompts)
    in_turn = itertools.zip_longest(*(by_prompt[prompt] for prompt in prompts))
    return [row for one_of_each in in_turn for row in one_of_each if row]


def noised_data(
    rollout: PathRollout, tasks: Sequence[DenoisingTask], *, noisings: int = 1, unlabelled: float = 0.1
) -> Rollouts:
    """Collects each task's own sample, or the better of its pair, with noise added. See `PathRollout.noised`."""
    batch = rollout.of_samples(tasks, np.stack([task.clean[:1] for task in tasks]))
    return rollout.noised(batch, noisings, unlabelled)
