"""Reward shaping that favours shorter responses. Each function returns the shaped rewards."""

import chex
import jax.numpy as jnp
from jax import Array

from rljax.advantages.precision import in_float32
from rljax.marks import with_memory


@in_float32
def overlong_penalty(
    rewards: Array, mask: Array, max_length: Array, *, share: float = 0.2, factor: float = 0.5
) -> Array:
    """DAPO's soft overlong punishment: a penalty that rises linearly as a response nears the length limit.

    Yu et al. 2025, "DAPO", arXiv:2503.14476.

    Args:
      rewards: [...].
      mask: [..., T].
      max_length: the limit, in tokens.
      share: the penalty rises over this last share of the limit.
      factor: the penalty at the limit. The paper has 1, on rewards of -1 and 1; half of that suits rewards of 0 and 1.

    Returns:
      [...].

    Example:
      >>> mask = jnp.arange(4) < jnp.array([[2], [3], [4]])
      >>> print(overlong_penalty(jnp.ones(3), mask, 4, share=0.5))
      [1. 0.75 0.5]
    """
    excess = jnp.maximum(mask.sum(-1) / max_length - (1 - share), 0)
    return rewards - factor * excess / share


@in_float32
def laser_length_bonus(
    rewards: Array, correct: Array, mask: Array, max_length: Array, *, bonus: float = 0.5, tokens: int = 0
) -> Array:
    """LASER's step reward: a bonus for a right response that stays within a target length.

    "Learn to Reason Efficiently with Adaptive Length-based Reward Shaping". This is its fixed target, not LASER-D.

    Args:
      rewards: [...].
      correct: [...] bool.
      mask: [..., T].
      max_length: the length limit, in tokens.
      bonus: added to the reward.
      tokens: the target length; 0 for half of the limit.

    Returns:
      [...].

    Example:
      >>> mask = jnp.arange(4) < jnp.array([[2], [3]])
      >>> print(laser_length_bonus(jnp.ones(2), jnp.ones(2, bool), mask, 4))
      [1.5 1.]
    """
    lengths = mask.sum(-1)
    chex.assert_equal_shape([correct, lengths])
    target = tokens or max_length // 2
    return rewards + bonus * (correct & (lengths <= target))


@in_float32
def kimi_length_penalty(
    rewards: Array, correct: Array, valid: Array, mask: Array, step: Array, *, weight: float = 0.4, start: int = 0
) -> Array:
    """Kimi's length reward, from 0.5 for a group's shortest response to -0.5 for its longest.

    "Kimi k1.5", arXiv:2501.12599. A wrong response can lose by it, but never gain.

    Args:
      rewards: [..., G].
      correct: [..., G] bool.
      valid: [..., G].
      mask: [..., G, T].
      step: the training step, from 1.
      weight: multiplies the length reward.
      start: the last step without it.

    Returns:
      [..., G].

    Example:
      >>> mask = jnp.arange(3) < jnp.array([[1], [2], [3]])
      >>> everyone = jnp.ones(3, bool)
      >>> print(kimi_length_penalty(jnp.ones(3), everyone, everyone, mask, 1))
      [1.2 1. 0.8]
    """
    lengths = mask.sum(-1)
    chex.assert_equal_shape([correct, valid, lengths])
    shortest = lengths.min(-1, keepdims=True, where=valid, initial=mask.shape[-1])
    span = lengths.max(-1, keepdims=True, where=valid, initial=0) - shortest
    brevity = jnp.where(span > 0, 0.5 - (lengths - shortest) / jnp.maximum(span, 1), 0.0)
    return rewards + weight * (step > start) * jnp.where(correct, brevity, jnp.minimum(brevity, 0))


@with_memory(lambda num_tasks: jnp.full(num_tasks, jnp.inf))
@in_float32
def hapo_length_reward(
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
    """HAPO's history-aware reward, `cos(pi/2 * length / record)`, down to -1.

    "HAPO: Training Language Models to Reason Concisely". A prompt's record is the length of its shortest right response
    so far. A wrong response can lose by this reward, but never gain.

    Args:
      memory: [tasks], each task's record; infinite while it has none, and then the length reward is 0.
      rewards: [P, G].
      correct: [P, G] bool.
      valid: [P, G].
      mask: [P, G, T].
      task_ids: [P], each prompt's place in `memory`.
      weight: multiplies the length reward.
      least: the lowest length reward of a right response.

    Returns:
      The shaped rewards [P, G], and the new records.

    Example:
      >>> mask = jnp.arange(3) < jnp.array([[[2], [3]]])
      >>> both = jnp.ones((1, 2), bool)
      >>> shaped, records = hapo_length_reward(jnp.array([3.0]), jnp.ones((1, 2)), both, both, mask, jnp.array([0]))
      >>> print(shaped, records)
      [[1.5 1.]] [2.]
    """
    lengths = mask.sum(-1)
    chex.assert_equal_shape([correct, valid, lengths])
    record = memory[task_ids][:, None]
    brevity = jnp.where(jnp.isfinite(record), jnp.cos(jnp.minimum(jnp.pi * lengths / (2 * record), jnp.pi)), 0.0)
    shaped = rewards + weight * jnp.where(correct, jnp.maximum(brevity, least), jnp.minimum(brevity, 0))
    shortest_right = jnp.where(correct & valid, lengths, jnp.inf).min(-1)
    return shaped, memory.at[task_ids].min(shortest_right)
