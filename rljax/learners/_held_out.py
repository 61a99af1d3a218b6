"""Evaluating a model by sampling responses to held-out tasks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
from ml_collections import ConfigDict

from rljax.collection import Reader, Rollout
from rljax.config import Stage
from rljax.data import sets
from rljax.data.shapes import Conventions
from rljax.data.tasks import Task
from rljax.data.tokenized import Tokenized
from rljax.evaluation import scores, searching
from rljax.evaluation.by_set import SetScores
from rljax.learners.engine import Engine, Stream, run_key
from rljax.learners.state import PolicyState
from rljax.models import LanguageModel
from rljax.types import Batch, Rollouts

INPUTS = {"rollout", "tasks", "reference", "head", "recipe"}  # that `recipe.evaluate` may ask for
_REPORTED = ("rewards/", "length/", "env/", "attempt")  # of a rollout's metrics

Item = TypeVar("Item")  # a `Task` or an `Example`


def chosen(config: ConfigDict, held_out: Tokenized[Item]) -> list[Item]:
    """The tasks of every evaluation: up to `eval.tasks` of each set, so that a large one crowds out no other."""
    if not Conventions.of(config.data).by_set:
        return held_out.chosen(config.eval.tasks)
    return [task for ids in held_out.ids_by_set.values() for task in held_out.chosen(config.eval.tasks, ids)]


def set_scores(engine: Engine) -> SetScores:
    return SetScores(trained=engine.order.shares, pooled=not Conventions.of(engine.config.data).by_set)


def set_names(held_out: Tokenized[Item], batch: Rollouts) -> list[str]:
    """The name of the set of each of a batch's groups."""
    if len(held_out.ids_by_set) == 1:
        return list(held_out.ids_by_set) * len(batch.tokens)
    return [sets.name_of(held_out.rows[task_id]) for task_id in batch.extras["task_ids"].tolist()]


def copies(config: ConfigDict) -> set[str]:
    """Which of the policy's copies `by_sampling` reads."""
    if config.eval.kl or "reference" in Stage.of(config.recipe.evaluate).needs:
        return {"policy", "reference"}
    return {"policy"}


def by_sampling(
    engine: Engine,
    state: PolicyState,
    held_out: Tokenized[Task],
    step: int,
    model: LanguageModel | None = None,
    readers: Mapping[str, Reader] | None = None,
    further_inputs: Callable[[Rollout], Mapping[str, object]] | None = None,
) -> Batch:
    """Every evaluation has the same tasks and the same random numbers, so that two differ only by the weights.

    `model` is by default the policy, and `readers`, which a search uses, are the run's other models.
    `further_inputs` gives those of `recipe.evaluate` that only one source has.
    """
    config = engine.config
    settings = config.eval
    trained = state.train.policy
    if model is None:
        model = engine.model(trained)
    with engine.on_sampling_device():  # as in training, or the programs would be traced again
        key = run_key(config.seed, Stream.EVALUATING, 0)
        rollout = engine.rollout(model, state.actor, key, step, settings.samples, settings.temperature)
        tasks = sorted(chosen(config, held_out), key=lambda task: len(task.tokens))
        if config.search.methods:
            found = searching.evaluate(config.search, rollout, tasks, readers or engine.lent, set_scores(engine))
            return Batch(found.data, found.metrics | rollout.logged_means(), found.samples)
        evaluate = Stage.of(config.recipe.evaluate)
        inputs: dict[str, Any] = engine.lent | {"rollout": rollout, "tasks": tasks, "recipe": config.recipe}
        if further_inputs:
            inputs |= further_inputs(rollout)
        if "reference" in copies(config):
            inputs["reference"] = engine.model(trained, "reference")
        if "head" in evaluate.needs:
            everywhere = jax.NamedSharding(engine.placement.sampling, jax.P())
            inputs["head"] = jax.device_put(engine.trainer.policy.head(trained.params), everywhere)
        batch = evaluate(inputs)
        metrics = {name: value for name, value in rollout.metrics(batch).items() if name.startswith(_REPORTED)}
        if settings.kl:
            log_ratios = batch.extras["unfiltered_logprobs"] - rollout.logprobs(batch, inputs["reference"])
            metrics["kl"] = float(log_ratios.sum(-1, where=batch.mask)[batch.valid].mean())
    scores.check_scored(batch)
    names = set_names(held_out, batch)
    summary = set_scores(engine)(functools.partial(scores.of_tasks, rollout, batch, names), names)
    return Batch(batch, summary | metrics | rollout.logged_means(), rollout.transcripts)
