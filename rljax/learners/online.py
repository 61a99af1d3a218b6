"""The learner of methods that sample from the policy, score the samples and train on them."""

import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import hosts
from rljax.collection import assembly
from rljax.collection.rollout import Rollout
from rljax.config import Stage, function_name
from rljax.data import loading
from rljax.data.tasks import Task
from rljax.envs.pool import EnvConfig
from rljax.errors import require
from rljax.evaluation import scores
from rljax.learners.text import REWARD_HISTORY, SAMPLING, TextLearner, check_sizes, checked, scorer_of, with_own_memory
from rljax.models import Decoder
from rljax.policies.network import DELAYED
from rljax.rewards.grading import Grader
from rljax.training.objective import Objective
from rljax.types import Batch, Memory, Metrics, Rollouts, State

_STEPS_TO_REACH = 20  # within which graded rewards must reach `correct.at`, for a method that reads `correct`


def sample_groups(rollout: Callable[..., Rollouts], tasks: Sequence[Task]) -> Rollouts:
    """The plain way to collect: one group of responses to each of the step's tasks."""
    return rollout(tasks)


class Online(TextLearner):
    """Implements `types.Learner`. Making one checks the config and the data, and loads no weights."""

    more_inputs: tuple[str, ...] = ()  # that a subclass has for its collector

    def __init__(self, config: ConfigDict, assets: pathlib.Path | None = None):
        check_sizes(config)
        self.config = config
        self.assets = assets
        world = EnvConfig.of(config)
        splits = loading.load_rows(config.data, "prompts", world.inputs if world else {}, self.takes_chats)
        train = splits.train
        scorer = scorer_of(config, train + splits.held_out, world)
        collector = Stage.of(config.recipe.collect)
        known = {"rollout", "tasks", "next_tasks", "step", "rng", "memory", "recipe", "reference", *self.more_inputs}
        collector.check({*known, *config.recipe.models, *config.needs, *[DELAYED] * bool(config.recipe.delay)})
        for column, text in getattr(collector.fn, "reads", {}).items():
            values = [row.get(column) for row in train]
            what = "text" if text else "a value"
            lacking = sum(not x.strip() if isinstance(x, str) else text or x is None for x in values)
            require(
                not lacking, f"This method needs {what} in the column {column!r}; {lacking} training rows have none."
            )
        alone = getattr(collector.fn, "single_turn", False)
        require(not (world and alone), "This method is for single-turn tasks, so it takes no environment.")
        _check_recipe(config, Objective(config))
        super().__init__(config, assets, scorer, world)
        self.tasks = self.as_tasks(train, "training")
        self.held_out = self.as_tasks(splits.held_out, "held-out")
        self.trained_on = splits.trained_on
        self.order = self.order_of(self.tasks)

    def abstract_state(self) -> State:
        return super().abstract_state() | {REWARD_HISTORY: Memory({})}

    def collect(self, state: State, step: int) -> tuple[State, Batch]:
        cursor = state["cursor"]
        skipped = 0

        def next_tasks(count: int = self.config.rollout.prompts) -> list[Task]:
            nonlocal cursor, skipped
            drawn = self.tasks.draw(self.order, cursor, count)
            cursor = drawn.cursor
            skipped += drawn.skipped
            return drawn.items

        state = with_own_memory(state)
        inputs = {"tasks": next_tasks(), "next_tasks": next_tasks, "step": step, "recipe": self.config.recipe}
        inputs["rng"] = np.random.default_rng([self.config.seed, step])
        inputs["memory"] = state.get("collector", Memory({})).value
        try:
            models = state.get("models") or self._sampling_models(state, copy=False)
            # On the usual default device, even making a key would wait for an update that is under way.
            with jax.default_device(self.placement.sampling.local_devices[0]):
                key = self.key(SAMPLING, step)
                group_size = self.config.rollout.group_size
                rollout = self.rollout(state, models["policy"], self.sampler, group_size, key, step - 1)
                rollouts = self.collector(self.collector_inputs(state) | inputs | models | {"rollout": rollout})
        finally:
            self.turns.release()
        self._check_rewards(rollout.grader, step)
        rollouts = assembly.with_failures_lowest(checked(rollouts))
        metrics = self.described(rollout, rollouts)
        if self.tasks.lazy:
            metrics["data/skipped"] = skipped
        state = state | {"cursor": cursor, REWARD_HISTORY: Memory(vars(rollout.grader.history))}
        return state, Batch(rollouts, metrics, rollout.transcripts)

    def _check_rewards(self, grader: Grader, step: int) -> None:
        """Stops a run that has nothing to learn from."""
        if grader.rows and len(grader.causes) == grader.rows:
            raise hosts.SharedError(f"Every row of step {step} failed. The first: {grader.causes[0]}")
        history = grader.history
        reads = "correct" in self.updater.objective.needs or getattr(self.collector.fn, "reads_correct", False)
        if reads and step == _STEPS_TO_REACH and not history.reached and history.lowest < history.highest:
            raise hosts.SharedError(
                f"This method learns from which replies are correct, and in {step} steps none was: the scores lay "
                f"between {history.lowest:.3g} and {history.highest:.3g}, and correct.at is {grader.correct_at:g}. "
                "Start a new run with a correct.at that good replies reach, or with a method that takes graded "
                "rewards, such as grpo."
            )

    def collector_inputs(self, state: State) -> dict[str, Any]:
        return self.lent

    def described(self, rollout: Rollout, rollouts: Rollouts) -> Metrics:
        return rollout.metrics(rollouts) | scores.group_metrics(rollouts)

    def for_collecting(self, state: State) -> State:
        models = jax.block_until_ready(self._sampling_models(state, copy=True))
        self.turns.reserve_for_sampling()
        kept = ("cursor", "collector", REWARD_HISTORY)
        return {"models": models} | {key: state[key] for key in kept if key in state}

    def _sampling_models(self, state: State, copy: bool) -> dict[str, Decoder]:
        models = {"policy": self.on_sampling_mesh(state, state["params"], copy)}
        if "reference" in self.collector.needs:
            models["reference"] = self.on_sampling_mesh(state, self.updater.reference(state), copy=False)
        if DELAYED in self.collector.needs:
            models[DELAYED] = self.on_sampling_mesh(state, state[DELAYED], copy=False)
        return models


def _check_recipe(config: ConfigDict, objective: Objective) -> None:
    rollout = config.rollout
    for fn in objective.functions:
        require(
            rollout.group_size > 1 or not getattr(fn, "compares_group", False),
            f"rollout.group_size is 1, but {function_name(fn)} compares the responses to a prompt with each other, "
            "so every advantage would be zero. Use a group of at least 2.",
        )
    require(
        "sampler_logprobs" not in objective.needs or (rollout.top_k, rollout.top_p, rollout.min_p) == (0, 1, 0),
        "The recipe uses sampler_logprobs, which top_k, top_p and min_p normalise over fewer tokens than the trainer "
        "does, so their ratio would be off before any update. Switch the filters off, or use unfiltered_logprobs.",
    )
