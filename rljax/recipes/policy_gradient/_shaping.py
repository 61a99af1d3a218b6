"""Methods that change the reward: for shorter responses, for more varied ones, or against reward hacking."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages
from rljax.config import bind, use
from rljax.data import remembers_tasks
from rljax.learners import Rollout, Task
from rljax.marks import adds
from rljax.models import LanguageModel
from rljax.recipes._online import grpo_with, ppo
from rljax.types import Rollouts

NGram = tuple[int, ...]


def laser() -> ConfigDict:
    """LASER: GRPO with a bonus for a right response within a target length, by default half of the limit.

    This is the paper's fixed target, not LASER-D. It is added to the task's own reward, with no penalty for errors.
    """
    return grpo_with(derive=dict(rewards=advantages.laser_length_bonus, advantages=advantages.group_relative))


def kimi_length() -> ConfigDict:
    """Kimi's length penalty: a group's shorter responses gain if they are right, and its longer ones lose either way.

    The penalty is the report's, on GRPO in place of `opmd`. It begins after the step `start`.
    """
    return grpo_with(derive=dict(rewards=advantages.kimi_length_penalty, advantages=advantages.group_relative))


def hapo() -> ConfigDict:
    """HAPO: GRPO with a reward for beating a prompt's shortest right response so far, so it takes several epochs."""
    return grpo_with(derive=dict(rewards=advantages.hapo_length_reward, advantages=advantages.group_relative))


def par() -> ConfigDict:
    """PAR: PPO on the chance that a response beats the untrained model's, which bounds what reward hacking can gain.

    The untrained model's responses are sampled at a prompt's first visit, and their rewards are kept.
    """
    recipe = ppo(rewards=advantages.preference_as_reward, turn_rewards=all_at_the_end)
    recipe.collect = bind(with_reference_rewards)
    return recipe


@adds(reference_rewards=2)
@remembers_tasks
def with_reference_rewards(
    rollout: Rollout,
    tasks: Sequence[Task],
    reference: LanguageModel,
    memory: dict[int, list[float]],
    *,
    responses: int = 10,
) -> Rollouts:
    """Samples groups, and adds `reference_rewards` [P, responses] of the reference's own, which `memory` keeps."""
    new_tasks = [task for task in tasks if task.id not in memory]
    if new_tasks:
        sampled = rollout(new_tasks, responses, model=reference)
        rewards = np.where(sampled.valid, sampled.rewards, np.nan)
        for task, row in zip(new_tasks, rewards.tolist(), strict=True):
            memory[task.id] = row
    batch = rollout(tasks)
    reference_rewards = np.array([memory[task.id] for task in tasks], np.float32)
    unjudged = np.isnan(reference_rewards).all(1, keepdims=True)
    for p in np.flatnonzero(unjudged).tolist():  # after an outage, the task's next visit tries again
        memory.pop(tasks[p].id, None)
    return batch.replace(valid=batch.valid & ~unjudged).adding(reference_rewards=reference_rewards)


def all_at_the_end(turn_rewards: Array) -> Array:
    """Zeroes the turns' own rewards, so that an episode's whole shaped reward is paid on its last token."""
    return jnp.zeros_like(turn_rewards)


def curiosity() -> ConfigDict:
    """Curiosity-driven RL: PPO with rewards for entropy, and for n-grams that no earlier response had.

    The n-grams are of tokens, not words. The paper's second novelty term, on sentence embeddings, is left out, as in
    some of the authors' runs. So is their penalty for gibberish: add your own as a reward.
    """
    recipe = ppo()
    recipe.collect = bind(with_self_bleu)
    recipe.derive = {
        "rewards": bind(advantages.self_bleu_penalty),
        "token_rewards,kl_coef": recipe.derive["token_rewards,kl_coef"],
        "with_entropy": bind(advantages.entropy_reward),
        "raw_advantages,returns": bind(advantages.gae, token_rewards=use("with_entropy")),
        "advantages": recipe.derive.advantages,
    }
    return recipe


@adds(self_bleu=2)
def with_self_bleu(rollout: Rollout, tasks: Sequence[Task], memory: dict[str, Any]) -> Rollouts:
    """Samples groups, and adds `self_bleu` [P, G], each response's BLEU against the responses of earlier steps.

    `memory` has all that BLEU needs of those: their lengths, and each n-gram's highest count in any one of them.
    """
    batch = rollout(tasks)
    highest_counts = memory.setdefault("most", {})
    lengths = memory.setdefault("lengths", [])
    responses = [batch.tokens[at][batch.mask[at]].tolist() for at in np.ndindex(batch.valid.shape)]
    counts = [ngram_counts(response) for response in responses]
    scores = [bleu(of_response, highest_counts, lengths) for of_response in counts]

    for of_response in counts:
        for of_order in of_response:
            for ngram, count in of_order.items():
                highest_counts[ngram] = max(highest_counts.get(ngram, 0), count)
    lengths[:] = sorted({*lengths, *map(len, responses)} - {0})
    return batch.adding(self_bleu=np.array(scores, np.float32).reshape(batch.valid.shape))


def ngram_counts(tokens: Sequence[int]) -> list[collections.Counter[NGram]]:
    """How often each n-gram comes up in `tokens`, for each n from 1 to 5."""
    return [collections.Counter(tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1)) for n in range(1, 6)]


def bleu(
    counts: Sequence[collections.Counter[NGram]], highest_counts: Mapping[NGram, int], lengths: Sequence[int]
) -> float:
    """The mean of a response's BLEU-3, BLEU-4 and BLEU-5. An order with no match counts a tenth of one.

    Args:
      counts: the response's `ngram_counts`.
      highest_counts: each n-gram's highest count in any one reference.
      lengths: those of the references.
    """
    matches = [sum(min(count, highest_counts.get(ngram, 0)) for ngram, count in order.items()) for order in counts]
    if not matches[0]:
        return 0.0
    log_precisions = [
        math.log((matched or 0.1) / max(order.total(), 1)) for matched, order in zip(matches, counts, strict=True)
    ]
    length = counts[0].total()
    nearest_length = min(lengths, key=lambda other: abs(other - length))
    log_brevity_penalty = min(1 - nearest_length / length, 0)
    return sum(math.exp(log_brevity_penalty + sum(log_precisions[:n]) / n) for n in (3, 4, 5)) / 3
