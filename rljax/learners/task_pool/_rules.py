"""Ready-made functions for `pool.choose`, `pool.parents` and `pool.keep`."""

import math
from collections.abc import Sequence

import numpy as np

from rljax.collection import Rollout
from rljax.data.tasks import Task
from rljax.errors import require
from rljax.learners.task_pool.records import Pool


def least_solved(pool: Pool, *, share: float = 0.25) -> np.ndarray:
    """For `pool.choose`: the `share` of the sampled tasks that have the lowest rates, and any not yet sampled.

    Among equal rates, the lower score comes first. This is the hard-focus pool of DRIVE (arXiv:2511.06307).
    """
    require(0 < share <= 1, f"The share of least_solved must be above 0 and at most 1, not {share}.")
    chosen = np.isnan(pool.rates)
    seen = np.flatnonzero(~chosen)
    # Of tasks that tie, those with the fewest responses go first, so that the order of the file does not decide.
    hardest_first = seen[np.lexsort((pool.responses[seen], pool.scores[seen], pool.rates[seen]))]
    chosen[hardest_first[: math.ceil(round(share * len(seen), 9))]] = True
    return chosen


def evenly(pool: Pool) -> np.ndarray:
    """For `pool.parents`: gives every task the same weight."""
    return np.ones(len(pool))


def by_spread(pool: Pool) -> np.ndarray:
    """For `pool.parents`: each task in proportion to its best response's reward, less its worst's.

    This is the informativeness of eva (Ye et al. 2024, "Evolving Alignment via Asymmetric Self-Play",
    arXiv:2411.00062). eva samples anew to measure it, where this reads the task's last group in training.
    """
    return np.nan_to_num(pool.spreads)


def failed(pool: Pool, *, below: float = 0.5) -> np.ndarray:
    """For `pool.parents`: gives equal weight to the tasks whose success rate is less than `below`, and none to others.

    WebRL (Qi et al. 2024, arXiv:2411.02337) writes new tasks from those whose one episode failed.
    """
    return (pool.rates < below).astype(float)


def weaknesses(pool: Pool, *, never: float = 0.5, category: str = "") -> np.ndarray:
    """For `pool.parents`: the tasks whose rate has `never` reached this, and is not rising.

    These are the weaknesses of SwS (Liang et al. 2025, arXiv:2506.08989). As in its code, each category gets a share of
    the parents in proportion to the share of its own tasks that are weak. The paper asks for a falling rate. Here a
    flat one counts too, or a task that is never solved would be no weakness.

    Args:
      pool: the run's tasks.
      never: a task whose rate has once been this high is no weakness.
      category: the column that names a task's category. By default, a category is a data set.
    """
    weak = (pool.best_rates < never) & (pool.trends <= 0)
    names = pool.sets
    if category:
        require(all(category in row for row in pool.rows), f"weaknesses needs the column {category!r} in every row.")
        names = np.array([str(row[category]) for row in pool.rows], object)
    _, categories = np.unique(names, return_inverse=True)
    sampled = np.bincount(categories, pool.responses > 0)
    return weak / np.maximum(sampled[categories], 1)


def middling(rollout: Rollout, tasks: Sequence[Task], *, low: float = 0.25, high: float = 0.75) -> np.ndarray:
    """For `pool.keep`: samples a group for each new task, and keeps those whose rate is from `low` to `high`.

    The defaults are those of SwS's filter for difficulty. The samples count in the step's `sampled_tokens`.
    """
    require(0 <= low <= high <= 1, f"middling needs 0 <= low <= high <= 1, not {low} and {high}.")
    batch = rollout(tasks)
    scored = batch.valid.sum(1)
    rates = (batch.correct & batch.valid).sum(1) / np.maximum(scored, 1)
    return (scored > 0) & (low <= rates) & (rates <= high)
