"""Methods that change the reward: for shorter responses, for more varied ones, or against reward hacking."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages
from rljax.config import bind, use
from rljax.learners import Rollout, Task
from rljax.marks import adds, with_memory
from rljax.recipes._online import like_grpo, ppo
from rljax.types import Rollouts


def laser() -> ConfigDict:
    """A bonus for a right response within a target length, which is half of the limit until it is set.

    This is the paper's fixed target, not LASER-D. It is added to the task's own reward, with no penalty for errors.
    """
    return like_grpo(derive=dict(rewards=within_target, advantages=advantages.group_relative))


def within_target(
    rewards: Array, correct: Array, mask: Array, max_length: Array, *, bonus: float = 0.5, tokens: int = 0
) -> Array:
    return rewards + bonus * (correct & (mask.sum(-1) <= (tokens or max_length // 2)))


def kimi_length() -> ConfigDict:
    """Rewards the shorter half of a group's range of lengths if right, and penalises the longer half either way.

    The penalty is the report's, on GRPO in place of `opmd`. It begins after the step `start`.
    """
    return like_grpo(derive=dict(rewards=by_relative_length, advantages=advantages.group_relative))


def by_relative_length(
    rewards: Array, correct: Array, valid: Array, mask: Array, step: Array, *, weight: float = 0.4, start: int = 0
) -> Array:
    lengths = mask.sum(-1)
    shortest = lengths.min(-1, keepdims=True, where=valid, initial=mask.shape[-1])
    span = lengths.max(-1, keepdims=True, where=valid, initial=0) - shortest
    score = jnp.where(span > 0, 0.5 - (lengths - shortest) / jnp.maximum(span, 1), 0.0)
    return rewards + weight * (step > start) * jnp.where(correct, score, jnp.minimum(score, 0))


def hapo() -> ConfigDict:
    """Rewards beating the shortest right response that a prompt has had so far, so it takes several epochs."""
    return like_grpo(derive=dict(rewards=against_record, advantages=advantages.group_relative))


@with_memory(lambda num_tasks: jnp.full(num_tasks, jnp.inf))
def against_record(
    memory: Array,
    rewards: Array,
    correct: Array,
    valid: Array,
    mask: Array,
    task_ids: Array,
    *,
    weight: float = 1.0,
    least: float = -0.7,
) -> tuple[Array, Array]:
    lengths = mask.sum(-1)
    record = memory[task_ids][:, None]
    score = jnp.where(jnp.isfinite(record), jnp.cos(jnp.minimum(jnp.pi * lengths / (2 * record), jnp.pi)), 0.0)
    shaped = rewards + weight * jnp.where(correct, jnp.maximum(score, least), jnp.minimum(score, 0))
    return shaped, memory.at[task_ids].min(jnp.where(correct & valid, lengths, jnp.inf).min(-1))


def par() -> ConfigDict:
    """PPO on the chance that a response beats the untrained model's, which bounds what hacking a reward can gain.

    The untrained model's responses are sampled at a prompt's first visit, and kept.
    """
    recipe = ppo(rewards=preference_over_reference, turn_rewards=all_at_the_end)
    recipe.collect = bind(with_reference_rewards)
    return recipe


@adds(reference_rewards=2)
def with_reference_rewards(
    rollout: Rollout, tasks: Sequence[Task], reference: Any, memory: dict[int, list[float]], *, responses: int = 10
) -> Rollouts:
    if new := [task for task in tasks if task.id not in memory]:
        found = rollout(new, responses, model=reference)
        memory.update(
            zip((task.id for task in new), np.where(found.valid, found.rewards, np.nan).tolist(), strict=True)
        )
    batch = rollout(tasks)
    kept = np.array([memory[task.id] for task in tasks], np.float32)
    unjudged = np.isnan(kept).all(1)
    for row in np.flatnonzero(unjudged).tolist():  # after an outage, its next visit tries again
        memory.pop(tasks[row].id, None)
    return batch.replace(valid=batch.valid & ~np.reshape(unjudged, (-1, 1))).adding(reference_rewards=kept)


def preference_over_reference(rewards: Array, reference_rewards: Array) -> Array:
    return jnp.nan_to_num(jnp.nanmean(jax.nn.sigmoid(rewards[..., None] - reference_rewards[:, None]), -1))


def all_at_the_end(turn_rewards: Array) -> Array:
    return jnp.zeros_like(turn_rewards)


def curiosity() -> ConfigDict:
    """PPO with rewards for entropy, and for n-grams that no earlier response had: varied answers to one task.

    The n-grams are of tokens, not words. The paper's second novelty term, on sentence embeddings, is left out, as in
    some of the authors' runs. So is their penalty for gibberish: add your own as a reward.
    """
    recipe = ppo(rewards=less_self_bleu)
    recipe.collect = bind(with_self_bleu)
    stages = dict(recipe.derive.items())
    stages["raw_advantages,returns"] = bind(advantages.gae, token_rewards=use("with_entropy"))
    later = {name: stages.pop(name) for name in ("raw_advantages,returns", "advantages")}
    recipe.derive = stages | {"with_entropy": bind(plus_surprise)} | later
    return recipe


@adds(self_bleu=2)
def with_self_bleu(rollout: Rollout, tasks: Sequence[Task], memory: dict[str, Any]) -> Rollouts:
    """The memory has every earlier length, and for each n-gram the most that one response held of it."""
    batch = rollout(tasks)
    most = memory.setdefault("most", {})
    lengths = memory.setdefault("lengths", [])
    rows = [batch.tokens[at][batch.mask[at]].tolist() for at in np.ndindex(batch.valid.shape)]
    counts = [
        [collections.Counter(zip(*(row[i:] for i in range(n)), strict=False)) for n in range(1, 6)] for row in rows
    ]
    scores = [self_bleu(grams, most, lengths) if lengths and grams[0] else 0.0 for grams in counts]
    for gram, count in (item for grams in counts for order in grams for item in order.items()):
        most[gram] = max(most.get(gram, 0), count)
    lengths[:] = sorted({*lengths, *map(len, rows)} - {0})
    return batch.adding(self_bleu=np.array(scores, np.float32).reshape(batch.valid.shape))


def self_bleu(grams: Sequence[collections.Counter[Any]], most: dict[Any, int], lengths: Sequence[int]) -> float:
    """The mean of BLEU-3, BLEU-4 and BLEU-5. An order with no match counts a tenth of one."""
    matches = [sum(min(count, most.get(gram, 0)) for gram, count in order.items()) for order in grams]
    logs = [math.log((found or 0.1) / max(order.total(), 1)) for found, order in zip(matches, grams, strict=True)]
    length = grams[0].total()
    brevity = min(1 - min(lengths, key=lambda other: abs(other - length)) / length, 0)
    return sum(math.exp(brevity + sum(logs[:n]) / n) for n in (3, 4, 5)) / 3 if matches[0] else 0.0


def less_self_bleu(rewards: Array, self_bleu: Array, *, weight: float = 1.0) -> Array:
    return rewards - weight * self_bleu


def plus_surprise(token_rewards: Array, logprobs: Array, *, weight: float = 0.01) -> Array:
    return token_rewards - weight * logprobs
