"""Baselines taken from the other responses to the same prompt."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.types import compares_group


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
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    scored = ~jnp.isnan(rewards)
    if valid is not None:
        chex.assert_equal_shape([rewards, jnp.asarray(valid)])
        scored &= jnp.asarray(valid, bool)
    count = scored.sum(-1, keepdims=True)
    # Measured from the best reward, ties are exact zeros, which no rounding of the mean can disturb.
    best = jnp.max(rewards, -1, keepdims=True, where=scored, initial=-jnp.inf)
    shifted = jnp.where(scored, rewards - best, 0.0)
    centred = jnp.where(scored, shifted - shifted.sum(-1, keepdims=True) / jnp.maximum(count, 1), 0.0)
    if not scale:
        return centred
    variance = jnp.square(centred).sum(-1, keepdims=True) / jnp.maximum(count - 1, 1)
    return centred / (jnp.sqrt(jnp.where(variance > 0, variance, 1.0)) + eps)
