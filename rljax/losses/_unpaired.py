"""KTO, which learns from single responses that are marked good or bad."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.precision import in_float32
from rljax.losses._log_ratios import sequence_log_ratio


@in_float32
def kto(
    logprobs: Array,
    ref_logprobs: Array,
    mask: Array,
    rewards: Array,
    reference_point: Array,
    *,
    beta: float = 0.1,
    desirable: float = 1.0,
    undesirable: float = 1.0,
) -> Array:
    """KTO's loss: `sigmoid(-gain)` for a good response, and `sigmoid(gain)` for a bad one.

    "KTO", arXiv:2402.01306. `gain` is `beta` times the response's log-ratio to the reference less `reference_point`.

    Args:
      logprobs: [..., T].
      ref_logprobs: [..., T].
      mask: [..., T].
      rewards: [...], above 0 for a good response.
      reference_point: one number, from `kto_reference_point`.
      beta: see above.
      desirable: the weight of a good response.
      undesirable: the weight of a bad one.

    Returns:
      [...] float32.

    Example:
      >>> logprobs = jnp.log(jnp.array([[3.0], [3.0]]))
      >>> print(kto(logprobs, jnp.zeros((2, 1)), jnp.ones((2, 1), bool), jnp.array([1.0, 0.0]), 0.0, beta=1.0))
      [0.25 0.75]
    """
    gain = beta * (sequence_log_ratio(logprobs, ref_logprobs, mask) - reference_point)
    return jnp.where(rewards > 0, desirable * jax.nn.sigmoid(-gain), undesirable * jax.nn.sigmoid(gain))


@in_float32
def kto_reference_point(
    mismatched_logprobs: Array, ref_logprobs: Array, mask: Array, valid: Array
) -> tuple[Array, Array]:
    """KTO's estimate of KL(policy || reference), from responses that were written for other prompts.

    "KTO", arXiv:2402.01306. Each prompt has two rows: its own response, and then a mismatched one.

    Args:
      mismatched_logprobs: [P, 2, T], under the policy. Only the second rows are read.
      ref_logprobs: [P, 2, T].
      mask: [P, 2, T].
      valid: [P, 2].

    Returns:
      The mismatched responses' mean log-ratio, or 0 if that is negative; and `valid` without those responses.

    Example:
      >>> logprobs = jnp.array([[[-9.0], [-1.0]]])
      >>> point, valid = kto_reference_point(logprobs, jnp.full((1, 2, 1), -3.0), logprobs < 0, jnp.ones((1, 2), bool))
      >>> print(point, valid)
      2.0 [[True False]]
    """
    chex.assert_shape(valid, (None, 2))
    log_ratios = sequence_log_ratio(mismatched_logprobs, ref_logprobs, mask)[:, 1]
    kl = log_ratios.sum() / jnp.maximum(valid[:, 1].sum(), 1)
    return jnp.maximum(kl, 0), valid & jnp.array([True, False])
