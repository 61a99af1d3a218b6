"""Evaluating a model by sampling responses to held-out tasks."""

from collections.abc import Mapping

import jax

from rljax.collection import Reader
from rljax.config import Stage
from rljax.data.tasks import Task
from rljax.data.tokenized import Tokenized
from rljax.evaluation import scores, searching
from rljax.learners.engine import Engine, Stream, run_key
from rljax.learners.state import TextState
from rljax.models import LanguageModel
from rljax.rewards.grading import ENVIRONMENT
from rljax.types import Batch

INPUTS = {"rollout", "tasks", "reference", "head", "recipe"}  # that `recipe.evaluate` may ask for
_REPORTED = ("rewards/", "length/", "env/", "attempt")  # of a rollout's metrics


def by_sampling(
    engine: Engine,
    state: TextState,
    held_out: Tokenized[Task],
    step: int,
    model: LanguageModel | None = None,
    readers: Mapping[str, Reader] | None = None,
) -> Batch:
    """Every evaluation has the same tasks and the same random numbers, so that two differ only by the weights.

    `model` is by default the policy, and `readers`, which a search uses, are the run's other models.
    """
    config = engine.config
    settings = config.eval
    trained = state.train.policy
    if model is None:
        model = engine.model(trained)
    with engine.on_sampling_device():  # as in training, or the programs would be traced again
        key = run_key(config.seed, Stream.EVALUATING, 0)
        rollout = engine.rollout(model, state.actor, key, step, settings.samples, settings.temperature)
        tasks = sorted(held_out.chosen(settings.tasks), key=lambda task: len(task.tokens))
        if config.search.methods:
            return searching.evaluate(config.search, rollout, tasks, readers or engine.lent)
        evaluate = Stage.of(config.recipe.evaluate)
        inputs = {"rollout": rollout, "tasks": tasks, "recipe": config.recipe}
        if settings.kl or "reference" in evaluate.needs:
            inputs["reference"] = engine.model(trained, "reference")
        if "head" in evaluate.needs:
            everywhere = jax.NamedSharding(engine.placement.sampling, jax.P())
            inputs["head"] = jax.device_put(engine.trainer.policy.head(trained.params), everywhere)
        batch = evaluate(inputs)
        metrics = {name: value for name, value in rollout.metrics(batch).items() if name.startswith(_REPORTED)}
        if settings.kl:
            log_ratios = batch.extras["unfiltered_logprobs"] - rollout.logprobs(batch, inputs["reference"])
            metrics["kl"] = float(log_ratios.sum(-1, where=batch.mask)[batch.valid].mean())
    env = engine.encoder.env
    if env and (settings.reward or next(iter(config.rewards))) == ENVIRONMENT:
        summary = scores.of_episodes(batch, getattr(env.env, "score", float))
    else:
        summary = scores.of_batch(batch)
    return Batch(batch, summary | metrics, rollout.transcripts)
