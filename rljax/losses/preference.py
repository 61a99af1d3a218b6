"""Learning from which of two responses is preferred."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.errors import require


def dpo(
    logprobs: ArrayLike,
    ref_logprobs: ArrayLike,
    mask: ArrayLike,
    *,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    per_token: bool = False,
) -> jax.Array:
    """`-log sigmoid(beta h)`, where `h` is the preferred response's log-ratio to the reference less the other's.

    Rafailov et al. 2023, "Direct Preference Optimization", arXiv:2305.18290.

    Args:
      logprobs: [..., 2, T], the preferred response first. Only this gets a gradient.
      ref_logprobs: [..., 2, T].
      mask: [..., 2, T].
      beta: the weight of the KL penalty whose optimum is sought.
      label_smoothing: the chance that a preference is the wrong way round, from 0 to below 0.5.
      per_token: divides each log-ratio by its response's length, as Tulu 3 does, with a `beta` of 5.

    Returns:
      [...] float32.
    """
    return logistic(beta * lead(log_ratios(logprobs, ref_logprobs, mask, per_token)), label_smoothing)


def total(x: ArrayLike, mask: ArrayLike, per_token: bool = False) -> jax.Array:
    """From [..., T] to [...]: the sum over the mask, or the mean."""
    x = jnp.asarray(x, jnp.float32)
    mask = jnp.asarray(mask, bool)
    chex.assert_equal_shape([x, mask])
    return jnp.where(mask, x, 0.0).sum(-1) / (jnp.maximum(mask.sum(-1), 1) if per_token else 1)


def log_ratios(logprobs: ArrayLike, ref_logprobs: ArrayLike, mask: ArrayLike, per_token: bool = False) -> jax.Array:
    reference = jax.lax.stop_gradient(jnp.asarray(ref_logprobs, jnp.float32))
    return total(jnp.asarray(logprobs, jnp.float32) - reference, mask, per_token)


def lead(pair: jax.Array) -> jax.Array:
    require(pair.shape[-1:] == (2,), "A preference loss takes [..., 2, T]. For a group, give its term pairwise=True.")
    return pair[..., 0] - pair[..., 1]


def logistic(x: jax.Array, smoothing: float = 0.0) -> jax.Array:
    in_range = not isinstance(smoothing, int | float) or 0 <= smoothing < 0.5
    require(in_range, f"label_smoothing must be from 0 to below 0.5, not {smoothing}.")
    return (1 - smoothing) * jax.nn.softplus(-x) + smoothing * jax.nn.softplus(x)
