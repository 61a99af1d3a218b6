"""Methods that train on earlier batches again."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.config import use
from rljax.errors import require
from rljax.learners import Rollout, Task, term
from rljax.losses.ratio import log_ratio
from rljax.marks import adds, reads_correct, zero_without
from rljax.recipes._online import like_grpo, policy_terms
from rljax.types import Rollouts


def remix() -> ConfigDict:
    """Mixes in groups from the last two batches at first; then the policy becomes the reference, and trains on-policy.

    It follows a description of the paper only. The KL coefficient and the estimator are our own choices.
    To move the switch from step 50, set both `recipe.collect.until` and `recipe.reset_reference`.
    """
    terms = policy_terms(mixed_policy_clip, losses.sequence_mean)
    terms["kl"] = term(convex_kl, coef=0.001, weights=losses.sequence_mean, rowwise=True)
    return like_grpo(collect=with_recent_groups, losses=terms, minibatches=2, reset_reference=50)


def with_recent_groups(
    rollout: Rollout,
    tasks: Sequence[Task],
    memory: dict[str, Any],
    step: int,
    rng: np.random.Generator,
    *,
    share: float = 0.4,
    batches: int = 2,
    until: int = 50,
) -> Rollouts:
    require(0 <= share < 1, f"The share of replayed groups must be from 0 to below 1, not {share}.")
    fresh = rollout(tasks)
    recent = memory.pop("recent", [])
    if step < until:
        memory["recent"] = [fresh, *recent][:batches]
    if not recent:
        return fresh
    old = Rollouts.join(recent)
    return Rollouts.join([fresh, old.take(rng.permutation(len(old.tokens))[: round(len(tasks) * share / (1 - share))])])


@zero_without("advantages")
def mixed_policy_clip(
    logprobs: Array, old_logprobs: Array, sampler_logprobs: Array, advantages: Array, *, clip: float = 0.2
) -> Array:
    """The ratio is to the policy that sampled, and is clipped around where it stood before this batch's updates."""
    ratio, start = (jnp.exp(log_ratio(x, sampler_logprobs)) for x in (logprobs, old_logprobs))
    clipped = jnp.where(advantages > 0, ratio > start + clip, ratio < start - clip)
    return -advantages * jnp.where(clipped, jnp.clip(ratio, start - clip, start + clip), ratio)


def convex_kl(
    logprobs: Array,
    old_logprobs: Array,
    ref_logprobs: Array,
    step: Array,
    *,
    start: int = 50,
    every: int = 10,
    fall: float = 0.1,
    least: float = 0.5,
) -> Array:
    share = jnp.maximum(1 - fall * jnp.ceil(jnp.maximum(step - start, 0) / every), least)
    return share * losses.kl(logprobs, ref_logprobs) + (1 - share) * losses.kl(logprobs, old_logprobs)


def rorecomp() -> ConfigDict:
    """Trains on short right and long wrong responses. The rest wait for extra updates, which grow rarer.

    It follows the paper's description only. Our own choices: shares are rounded up, advantages come from whole groups,
    and at most eight batches wait.
    """
    return like_grpo(
        collect=by_priority,
        derive=dict(advantages=advantages.group_relative, valid=only_selected),
        losses=policy_terms(losses.ppo_clip, losses.sequence_mean, old_logprobs=use("sampler_logprobs")),
    )


@adds(selected=2, minibatch=1)
@reads_correct
def by_priority(
    rollout: Rollout,
    tasks: Sequence[Task],
    memory: dict[str, Any],
    rng: np.random.Generator,
    *,
    share: float = 0.8,
    least: float = 0.2,
) -> Rollouts:
    batch = rollout(tasks)
    lengths = batch.mask.sum(-1)
    selected = np.zeros_like(batch.valid)
    for rows, cost in ((batch.valid & batch.correct, lengths), (batch.valid & ~batch.correct, -lengths)):
        ranks = np.where(rows, cost, np.inf).argsort(-1, kind="stable").argsort(-1)
        selected |= ranks < np.ceil(share * rows.sum(-1, keepdims=True))
    parts = [batch.adding(selected=selected, minibatch=np.zeros(len(tasks), int))]
    waiting = memory.get("waiting", [])
    progress = rollout.trainer_state.global_step / max(rollout.trainer_state.max_steps, 1)
    if waiting and rng.random() < max(least, (1 + math.cos(math.pi * progress)) / 2):
        parts.append(waiting.pop(0))
    memory["waiting"] = [*waiting, batch.adding(selected=~selected, minibatch=np.ones(len(tasks), int))][-8:]
    return Rollouts.join(parts)


def only_selected(valid: Array, selected: Array) -> Array:
    return valid & (selected > 0)
