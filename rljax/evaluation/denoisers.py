"""Evaluating a denoiser: the rewards and the spread of its samples, and its error on held-out data."""

import functools
import itertools
from collections.abc import Collection, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax.collection.path_rollout import PathRollout, unscored_transcripts
from rljax.collection.scoring import mean
from rljax.config import Stage
from rljax.data import sets
from rljax.data.samples import DenoisingTask
from rljax.data.tokenized import Tokenized
from rljax.errors import require
from rljax.evaluation import scores
from rljax.evaluation.by_set import SetScores
from rljax.models.denoisers.denoiser import Denoiser
from rljax.sampling.denoising import NOT_FINITE
from rljax.types import Batch, Metrics

_LEAST_NOISINGS = 8  # of a held-out sample. One time and one noise say little of it.


def evaluate(
    config: ConfigDict,
    rollout: PathRollout,
    held_out: Tokenized[DenoisingTask],
    reference: Denoiser,
    trained_sets: Collection[str],
) -> Batch:
    """The score is the reward's. For a method that learns from data, it is that of the data, unless eval.reward is set.

    If a set has fewer than `eval.tasks` held-out rows, their prompts are asked again, with other noise.
    """
    summarise = SetScores(trained_sets)
    by_set = [[held_out[index] for index in ids[: config.eval.tasks]] for ids in held_out.ids_by_set.values()]
    tasks = [task for own in by_set for task in itertools.islice(itertools.cycle(own), config.eval.tasks)]
    from_data = config.recipe.kind != "prompts"
    metrics: Metrics = {}
    if rollout.scorer.stages:
        inputs = {"rollout": rollout, "tasks": tasks, "reference": reference, "recipe": config.recipe}
        batch = Stage.of(config.recipe.evaluate)(inputs)
        scores.check_scored(batch)
        if not from_data or config.eval.reward:
            metrics = summarise(functools.partial(scores.of_batch, batch), [sets.name_of(task.row) for task in tasks])
        metrics |= {
            name: value for name, value in rollout.metrics(batch).items() if name.startswith(("rewards/", "logged/"))
        }
        samples = batch.extras["samples"]
        transcripts = rollout.transcripts
    else:
        samples = rollout.sample(tasks)
        transcripts = unscored_transcripts(tasks, samples)
    if rollout.model.makes_pictures:  # as they are shown
        samples = samples.clip(-1, 1)
    metrics["spread"] = spread(samples, [task.row["prompt"] for task in tasks])
    if from_data:
        on_data = _on_data(config, rollout, list(itertools.chain(*by_set)), reference, summarise)
        metrics = on_data | metrics
    return Batch(None, metrics, transcripts)


def spread(samples: np.ndarray, prompts: Sequence[str]) -> float:
    """The root of the variance of a number among one prompt's `samples` [P, G, ...], as a mean over the prompts."""
    spreads = []
    for prompt in set(prompts):
        own = samples[np.array(prompts) == prompt].reshape(-1, samples[0, 0].size)
        if len(own) > 1:
            spreads.append(own.var(0, ddof=1, dtype=np.float64).mean() ** 0.5)
    return mean(np.sort(spreads))


def _on_data(
    config: ConfigDict, rollout: PathRollout, tasks: Sequence[DenoisingTask], reference: Denoiser, summarise: SetScores
) -> Metrics:
    """The score is minus the denoising loss; or of pairs, the share in which the better one's loss has fallen more."""
    count = 2 if config.recipe.kind == "pairs" else 1
    batch = rollout.of_samples(tasks, np.stack([task.clean[:count] for task in tasks]))
    batch = rollout.noised(batch, max(config.eval.samples, _LEAST_NOISINGS))
    errors = -rollout.logprobs(batch).mean(-1)
    require(np.isfinite(errors).all(), NOT_FINITE)
    by_task = -errors[:, 0]
    if count == 2:
        gains = -rollout.logprobs(batch, reference).mean(-1) - errors
        by_task = (1 + np.sign(gains[:, 0] - gains[:, 1])) / 2

    def summary(places: np.ndarray) -> Metrics:
        whole = scores.summarise(by_task[places, None])
        return {name: whole[name] for name in ("score", "stderr", "tasks")}

    return summarise(summary, [sets.name_of(task.row) for task in tasks]) | {"loss": mean(errors[:, 0])}
