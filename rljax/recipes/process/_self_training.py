"""Methods that train the policy on the best of its own samples."""

import math
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.learners import Rollout, Steps, Task, term
from rljax.marks import single_turn
from rljax.models.packed import bucket
from rljax.recipes._online import grpo_with, online
from rljax.sampling import Solution
from rljax.types import Rollouts


def expert_iteration() -> ConfigDict:
    """Expert iteration: imitates each group's best response. Unlike RAFT, it skips a group of equally wrong ones."""
    return online(
        derive=dict(valid=advantages.filter_best_of_group),
        losses=dict(policy=term(losses.negative_log_likelihood, rowwise=True)),
    )


def rest_grpo() -> ConfigDict:
    """ReST-GRPO: GRPO on the prompts whose rewards vary, and on those followed by the first steps of a good response.

    The paper filters and extends its prompts once an iteration, and then samples them again. Here each step does so,
    and the group that it filters by is trained on. Its two small rewards for ending a program are left out.
    """
    stages = dict(valid=advantages.filter_low_variance, advantages=advantages.group_relative)
    return grpo_with(collect=with_good_starts, derive=stages)


@single_turn
def with_good_starts(
    rollout: Rollout,
    tasks: Sequence[Task],
    rng: np.random.Generator,
    recipe: ConfigDict,
    *,
    good: float = 0.9,
    share: float = 0.5,
    decay: float = 0.95,
) -> Rollouts:
    """Samples groups, and then further groups from prefixes of each one's best response, if that earned `good` or more.

    A response of n steps gives `share * n` prefixes. Each further step makes a prefix `decay` times as likely.
    """
    batch = rollout(tasks)
    solutions = Steps(rollout, tasks).of(batch)
    rewards = np.where(batch.valid, batch.rewards, -np.inf)
    kept = advantages.filter_low_variance(batch.rewards, batch.valid, least=recipe.derive.valid.least)  # type: ignore[arg-type]
    prefixes: list[Solution] = []
    for p in np.flatnonzero(np.asarray(kept).any(-1) & (rewards.max(-1) >= good)):
        best = solutions[p * rollout.group_size + rewards[p].argmax()]
        steps = len(best.ends)
        if steps > 1:  # something must be left to write
            chances = decay ** np.arange(steps - 1)
            lengths = 1 + rng.choice(steps - 1, math.ceil(share * steps), p=chances / chances.sum())
            prefixes += [best.first(length) for length in lengths]
    if not prefixes:
        return batch
    continued = rollout([tasks[prefix.task] for prefix in prefixes], prefix=[prefix.tokens for prefix in prefixes])
    return Rollouts.join([batch, continued]).padded(bucket(len(tasks) + len(prefixes)))
