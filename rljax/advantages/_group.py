"""Advantages that compare each response with the others to the same prompt."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.errors import require
from rljax.marks import compares_group


@compares_group
def group_relative(
    rewards: ArrayLike, valid: ArrayLike | None = None, *, scale: bool = True, eps: float = 1e-6
) -> jax.Array:
    """GRPO's advantage: each reward less its group's mean, over the group's sample standard deviation.

    Shao et al. 2024, "DeepSeekMath", arXiv:2402.03300.

    Args:
      rewards: [..., G]. NaN counts as unscored.
      valid: [..., G]. Rows that are false take no part in the statistics.
      scale: whether to divide by the standard deviation.
      eps: added to the standard deviation.

    Returns:
      [..., G] float32; exactly zero on unscored rows, in a tied group, and for a lone reward.

    Example:
      >>> print(group_relative([0.0, 2.0, 4.0]))  # the mean is 2, and so is the standard deviation
      [-1. 0. 1.]
    """
    rewards, scored = _scored(rewards, valid)
    count = scored.sum(-1, keepdims=True)
    # Measured from the best reward, ties are exact zeros, which no rounding of the mean can disturb.
    best = jnp.max(rewards, -1, keepdims=True, where=scored, initial=-jnp.inf)
    shifted = jnp.where(scored, rewards - best, 0.0)
    centred = jnp.where(scored, shifted - shifted.sum(-1, keepdims=True) / jnp.maximum(count, 1), 0.0)
    if not scale:
        return centred
    variance = jnp.square(centred).sum(-1, keepdims=True) / jnp.maximum(count - 1, 1)
    return centred / (jnp.sqrt(jnp.where(variance > 0, variance, 1.0)) + eps)


@compares_group
def leave_one_out(rewards: ArrayLike, valid: ArrayLike | None = None) -> jax.Array:
    """RLOO's advantage: each reward less the mean of the others in its group.

    Ahmadian et al. 2024, "Back to Basics", arXiv:2402.14740.

    Args:
      rewards: [..., G]. NaN counts as unscored.
      valid: [..., G]. Rows that are false take no part in the mean.

    Returns:
      [..., G] float32; exactly zero on unscored rows, in a tied group, and for a lone reward.

    Example:
      >>> print(leave_one_out([1.0, 0.0, 0.0]))
      [1. -0.5 -0.5]
    """
    _, scored = _scored(rewards, valid)
    count = scored.sum(-1, keepdims=True)
    return group_relative(rewards, valid, scale=False) * count / jnp.maximum(count - 1, 1)


@compares_group
def pass_at_k(rewards: ArrayLike, valid: ArrayLike | None = None, *, k: int) -> jax.Array:
    """The advantage whose gradient is that of pass@k, standardised over all the group's subsets of k responses.

    Chen et al. 2025, "Pass@k Training", arXiv:2508.10751.

    Args:
      rewards: [..., G], 1 for a right response and 0 for a wrong one. NaN counts as unscored.
      valid: [..., G]. Rows that are false take no part.
      k: from 1 to G.

    Returns:
      [..., G] float32; zero on unscored rows, and in a group whose every subset passes or whose every subset fails.

    Example:
      >>> print(pass_at_k([1.0, 0.0, 0.0, 0.0], k=2))  # half of all pairs pass, and a third of a wrong one's
      [1. -0.333 -0.333 -0.333]
    """
    rewards, scored = _scored(rewards, valid)
    require(1 <= k <= rewards.shape[-1], f"pass@k needs k from 1 to the group size, {rewards.shape[-1]}, not {k}.")
    wrong = scored & (rewards < 0.5)
    count = scored.sum(-1, keepdims=True)
    misses = wrong.sum(-1, keepdims=True)
    # The chance that each further draw is wrong too. Their product is C(misses, k) / C(count, k).
    draws = jnp.maximum(misses - jnp.arange(k), 0) / jnp.maximum(count - jnp.arange(k), 1)
    fails = draws.prod(-1, keepdims=True)
    others_fail = draws[..., 1:].prod(-1, keepdims=True)
    advantages = (fails - wrong * others_fail) / (jnp.sqrt(fails * (1 - fails)) + 1e-6)
    return jnp.where(scored & (misses >= k) & (misses < count), advantages, 0.0)


def _scored(rewards: ArrayLike, valid: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """The rewards in float32, and which of them are valid and not NaN."""
    rewards = jnp.asarray(rewards, jnp.float32)
    if valid is None:
        return rewards, ~jnp.isnan(rewards)
    chex.assert_equal_shape([rewards, jnp.asarray(valid)])
    return rewards, ~jnp.isnan(rewards) & jnp.asarray(valid, bool)
