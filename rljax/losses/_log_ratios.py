"""Log-probabilities and log-ratios of tokens and of whole responses, from which the losses are built."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

LOG_RATIO_LIMIT = 20.0


def log_ratio(logprobs: ArrayLike, other: ArrayLike) -> Array:
    """`logprobs - other`, held within +-20 so that the exponential of one wild token cannot overflow a batch.

    Both inputs and the float32 result are [...].

    Example:
      >>> print(log_ratio([-1.0, -1.0], [-3.0, -99.0]))
      [2. 20.]
    """
    logprobs = jnp.asarray(logprobs, jnp.float32)
    other = jnp.asarray(other, jnp.float32)
    chex.assert_equal_shape([logprobs, other])
    return jnp.clip(logprobs - other, -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)


def summed_logprobs(logprobs: ArrayLike, mask: ArrayLike) -> Array:
    """The log-probability of each whole response. `logprobs` and `mask` are [..., T], and the float32 result is [...].

    Example:
      >>> print(summed_logprobs([-1.0, -2.0, -9.0], [True, True, False]))
      -3.0
    """
    logprobs = jnp.asarray(logprobs, jnp.float32)
    mask = jnp.asarray(mask, bool)
    chex.assert_equal_shape([logprobs, mask])
    return jnp.where(mask, logprobs, 0.0).sum(-1)


def mean_logprobs(logprobs: ArrayLike, mask: ArrayLike) -> Array:
    """Each response's log-probability per token. `logprobs` and `mask` are [..., T], and the float32 result is [...].

    Example:
      >>> print(mean_logprobs([-1.0, -2.0, -9.0], [True, True, False]))
      -1.5
    """
    return summed_logprobs(logprobs, mask) / jnp.maximum(jnp.asarray(mask, bool).sum(-1), 1)


def sequence_log_ratio(
    logprobs: ArrayLike, ref_logprobs: ArrayLike, mask: ArrayLike, *, per_token: bool = False
) -> Array:
    """Each whole response's log-ratio to the reference: DPO's implicit reward, without its factor `beta`.

    Rafailov et al. 2023, "Direct Preference Optimization", arXiv:2305.18290.

    Args:
      logprobs: [..., T], the only input that gets a gradient.
      ref_logprobs: [..., T].
      mask: [..., T].
      per_token: divides by the response's length.

    Returns:
      [...] float32.

    Example:
      >>> print(sequence_log_ratio([-1.0, -2.0], [-2.0, -4.0], [True, True]))
      3.0
    """
    reference = jax.lax.stop_gradient(jnp.asarray(ref_logprobs, jnp.float32))
    differences = jnp.asarray(logprobs, jnp.float32) - reference
    return mean_logprobs(differences, mask) if per_token else summed_logprobs(differences, mask)
