"""The metrics of an evaluation that samples: the mean score, its standard error, and pass@k."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rljax.collection.playing import Playing
from rljax.collection.rollout import Rollout
from rljax.collection.scoring import mean
from rljax.errors import require
from rljax.rewards.grading import ENVIRONMENT, Status
from rljax.types import Metrics, Rollouts


def check_scored(rollouts: Rollouts) -> None:
    """Refuses an evaluation's batch in which nothing has a score."""
    require("task_scores" in rollouts.extras, "recipe.evaluate must return a batch that `rollout` has scored.")
    status = rollouts.extras["grade_status"]
    counts = {kind: int((status == kind).sum()) for kind in Status}
    require(
        counts[Status.UNAVAILABLE] < status.size,
        "A reward or the environment was unavailable for every held-out task. The warning above has the first error.",
    )
    require(
        counts[Status.SCORED] or counts[Status.FAILED],
        "The task's reward scored none of the held-out tasks. Check that the answers are readable, or choose another "
        "reward with eval.reward.",
    )


def of_batch(rollouts: Rollouts, groups: np.ndarray) -> Metrics:
    """Summarises the task's own scores in some groups, and counts the replies that failed or were left out."""
    status = rollouts.extras["grade_status"][groups]
    counts = {kind: int((status == kind).sum()) for kind in Status}
    return summarise(rollouts.extras["task_scores"][groups]) | {
        "replies": status.size,
        "failures": counts[Status.FAILED] + counts[Status.UNSCORED],
        "unavailable": counts[Status.UNAVAILABLE],
        "unreadable_gold": counts[Status.UNREADABLE_GOLD],
        "other_task": counts[Status.OTHER_TASK],
    }


def summarise(scores: np.ndarray) -> Metrics:
    """Returns the mean of `scores` [tasks, samples], its standard error over tasks, and pass@k.

    NaN marks a sample that is left out. A score of 1 or more is a pass, so for scores of 0 or 1 the mean is pass@1.
    """
    scored = ~np.isnan(scores)
    counts = scored.sum(1)
    passes = (scores >= 1).sum(1)
    by_task = np.nansum(scores[counts > 0], 1, dtype=np.float64) / counts[counts > 0]
    error = by_task.std(ddof=1) / math.sqrt(len(by_task)) if len(by_task) > 1 else math.nan
    metrics = {"score": mean(by_task), "stderr": float(error), "tasks": len(by_task), "unscored": int((~scored).sum())}
    samples = scores.shape[1]
    powers_of_two = {2**i for i in range(samples.bit_length())}
    for k in sorted(powers_of_two | {samples}):
        estimates = [pass_at_k(n, c, k) for n, c in zip(counts.tolist(), passes.tolist(), strict=True) if n >= k]
        metrics[f"pass@{k}"] = mean(np.array(estimates))
    return metrics


def of_episodes(rollouts: Rollouts, groups: np.ndarray, score: Callable[[float], float]) -> Metrics:
    """Summarises episodes. The score is the environment's `score` of the mean return, and a solved episode passes."""
    returns = of_batch(rollouts, groups)
    left_out = np.isnan(rollouts.extras["task_scores"][groups])
    solved = summarise(np.where(left_out, np.nan, rollouts.correct[groups]))
    mean_return = returns["score"]
    error = (score(mean_return + returns["stderr"]) - score(mean_return - returns["stderr"])) / 2
    return returns | solved | {"score": score(mean_return), "stderr": error, "return": mean_return}


def of_tasks(rollout: Rollout, batch: Rollouts, set_names: Sequence[str], groups: np.ndarray) -> Metrics:
    """Summarises some groups of a batch: as episodes if the environment's return is their score, and else as replies.

    `set_names` has the name of the dataset of each of the batch's groups.
    """
    rewards = {rollout.scorer.task_reward(set_names[group], rollout.grader.score_from) for group in groups}
    if isinstance(rollout, Playing) and rewards == {ENVIRONMENT}:
        return of_episodes(batch, groups, getattr(rollout.env.env, "score", float))
    return of_batch(batch, groups)


def pass_at_k(samples: int, passes: int, k: int) -> float:
    """The unbiased estimate of Chen et al. 2021, arXiv:2107.03374: the chance that k of the samples hold a pass."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)
