"""Methods that train on earlier batches again."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import use
from rljax.errors import require
from rljax.learners import Rollout, Task, term
from rljax.marks import adds, reads_correct
from rljax.recipes._online import grpo_with, policy_terms
from rljax.types import Rollouts

_MOST_WAITING = 8  # batches whose unselected responses RoRecomp keeps


def remix() -> ConfigDict:
    """ReMix: at first, GRPO with groups replayed from the last two batches; then on-policy, from a new reference.

    It follows a description of the paper only. The KL coefficient and the estimator are our own choices.
    To move the switch from step 50, set both `recipe.collect.until` and `recipe.reset_reference`.
    """
    terms = policy_terms(losses.remix, losses.sequence_mean)
    terms["kl"] = term(losses.convex_kl, coef=0.001, weights=losses.sequence_mean, rowwise=True)
    return grpo_with(collect=with_recent_groups, losses=terms, minibatches=2, reset_reference=50)


def with_recent_groups(
    rollout: Rollout,
    tasks: Sequence[Task],
    memory: dict[str, list[Rollouts]],
    step: int,
    rng: np.random.Generator,
    *,
    share: float = 0.4,
    batches: int = 2,
    until: int = 50,
) -> Rollouts:
    """Samples groups. Up to the step `until`, a `share` of the batch is groups drawn from the last `batches`."""
    require(0 <= share < 1, f"The share of replayed groups must be from 0 to below 1, not {share}.")
    fresh = rollout(tasks)
    recent = memory.pop("recent", [])
    if step < until:
        memory["recent"] = [fresh, *recent][:batches]
    if not recent:
        return fresh
    pool = Rollouts.join(recent)
    count = round(len(tasks) * share / (1 - share))
    replayed = pool.take(rng.permutation(len(pool.tokens))[:count])
    return Rollouts.join([fresh, replayed])


def rorecomp() -> ConfigDict:
    """RoRecomp: GRPO on short right and long wrong responses. The others wait for extra updates, which grow rarer.

    It follows the paper's description only. Our own choices: shares are rounded up, advantages come from whole groups,
    and at most eight batches wait.
    """
    return grpo_with(
        collect=by_priority,
        derive=dict(advantages=advantages.group_relative, valid=only_selected),
        losses=policy_terms(losses.ppo_clip, losses.sequence_mean, old_logprobs=use("sampler_logprobs")),
    )


@adds(selected=2, minibatch=1)
@reads_correct
def by_priority(
    rollout: Rollout,
    tasks: Sequence[Task],
    memory: dict[str, list[Rollouts]],
    rng: np.random.Generator,
    *,
    share: float = 0.8,
    least: float = 0.2,
) -> Rollouts:
    """Samples groups, and selects the shortest `share` of their right responses and the longest of their wrong ones.

    The others wait in `memory`. The oldest that wait join the batch, for an update of their own, with a chance that
    falls along a cosine from 1 to `least`.
    """
    batch = rollout(tasks)
    lengths = batch.mask.sum(-1)
    short_and_right = _lowest_share(lengths, batch.valid & batch.correct, share)
    long_and_wrong = _lowest_share(-lengths, batch.valid & ~batch.correct, share)
    selected = short_and_right | long_and_wrong
    parts = [batch.adding(selected=selected, minibatch=np.zeros(len(tasks), int))]

    waiting = memory.get("waiting", [])
    progress = rollout.trainer_state.global_step / max(rollout.trainer_state.max_steps, 1)
    replay_chance = max(least, (1 + math.cos(math.pi * progress)) / 2)
    if waiting and rng.random() < replay_chance:
        parts.append(waiting.pop(0))
    unselected = batch.adding(selected=~selected, minibatch=np.ones(len(tasks), int))
    memory["waiting"] = [*waiting, unselected][-_MOST_WAITING:]
    return Rollouts.join(parts)


def _lowest_share(costs: np.ndarray, candidates: np.ndarray, share: float) -> np.ndarray:
    """Marks the `share` of each group's `candidates` [P, G], rounded up, that have the lowest costs."""
    ranks = np.where(candidates, costs, np.inf).argsort(-1, kind="stable").argsort(-1)
    return ranks < np.ceil(share * candidates.sum(-1, keepdims=True))


def only_selected(valid: Array, selected: Array) -> Array:
    """Keeps the responses that the collector has selected."""
    return valid & (selected > 0)
