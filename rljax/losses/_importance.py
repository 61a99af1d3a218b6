"""Importance weights, for samples that came from other weights than those being trained."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.errors import require
from rljax.losses.ratio import log_ratio


def importance_weights(
    logprobs: ArrayLike,
    sampler_logprobs: ArrayLike,
    mask: ArrayLike,
    *,
    cap: float = 2.0,
    per_sequence: bool = False,
    drop: bool = False,
) -> jax.Array:
    """Truncated importance weights, `min(exp(logprobs - sampler_logprobs), cap)`, without a gradient.

    Ionides 2008, "Truncated Importance Sampling". The log-ratio is held within +-20.

    Args:
      logprobs: [..., T], under the policy that the samples should have come from.
      sampler_logprobs: [..., T], under the one that they did come from.
      mask: [..., T].
      cap: the largest weight. There is no smallest.
      per_sequence: gives every token the ratio of its whole row, in place of its own.
      drop: gives a weight above the cap the value 0, in place of the cap.

    Returns:
      [..., T] float32, zero outside the mask.
    """
    require(not isinstance(cap, int | float) or cap > 0, f"cap must be above 0, or inf for none, not {cap}.")
    weights = jnp.exp(_log_weights(logprobs, sampler_logprobs, mask, per_sequence))
    return jnp.where(jnp.asarray(mask, bool), jnp.where(weights > cap, 0.0 if drop else cap, weights), 0.0)


def effective_sample_size(logprobs: ArrayLike, sampler_logprobs: ArrayLike, mask: ArrayLike) -> jax.Array:
    """`sum(w)^2 / (n sum(w^2))` for the untruncated weights `w` of the n rows that have a token; 1 if there are none.

    Kong 1992, "A Note on Importance Sampling using Standardized Weights". It is 1 for samples of the policy itself, and
    1/n when one row outweighs all others. The inputs are [..., T], and the result is one number, without a gradient.
    """
    mask = jnp.asarray(mask, bool)
    difference = jnp.asarray(logprobs, jnp.float32) - jnp.asarray(sampler_logprobs, jnp.float32)
    logs = jnp.where(mask, jax.lax.stop_gradient(difference), 0.0).sum(-1)
    real = mask.any(-1)
    shares = jax.nn.softmax(logs, axis=None, where=real)
    return jnp.where(real.any(), 1 / jnp.maximum(real.sum() * jnp.square(shares).sum(), 1), 1.0)


def _log_weights(logprobs: ArrayLike, other: ArrayLike, mask: ArrayLike, per_sequence: bool) -> jax.Array:
    pair = [jnp.where(jnp.asarray(mask, bool), jnp.asarray(x, jnp.float32), 0.0) for x in (logprobs, other)]
    if per_sequence:
        pair = [(pair[0] - pair[1]).sum(-1, keepdims=True), jnp.zeros_like(pair[0][..., :1])]
    return jax.lax.stop_gradient(log_ratio(*pair))
