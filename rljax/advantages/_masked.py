"""Statistics over the entries that a mask keeps."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rljax.advantages.precision import in_float32


@in_float32
def masked_mean(x: Array, mask: Array, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Array:
    """The mean of the entries of `x` that `mask` keeps, or 0 if it keeps none.

    Args:
      x: [...]. Entries outside the mask may hold anything, even NaN.
      mask: [...] bool.
      axis: the axes to average over; all of them by default.
      keepdims: keeps those axes, with size 1.

    Example:
      >>> print(masked_mean(jnp.array([1.0, 3.0, jnp.nan]), jnp.array([True, True, False])))
      2.0
    """
    total = jnp.sum(x, axis, keepdims=keepdims, where=mask)
    count = jnp.sum(mask, axis, keepdims=keepdims)
    return total / jnp.maximum(count, 1)


def whiten(x: ArrayLike, mask: ArrayLike, *, eps: float = 1e-8) -> Array:
    """Standardises `x` by the mean and the sample variance of all its masked entries, over every axis.

    Args:
      x: [...].
      mask: [...].
      eps: added to the variance.

    Returns:
      [...] float32, zero outside the mask.

    Example:
      >>> print(whiten([1.0, 2.0, 3.0, 9.0], [True, True, True, False]))
      [-1. 0. 1. 0.]
    """
    mask = jnp.asarray(mask, bool)
    x = jnp.asarray(x, jnp.float32)
    chex.assert_equal_shape([x, mask])
    shifted = jnp.where(mask, x - x.max(where=mask, initial=-jnp.inf), 0.0)  # so that equal values give exact zeros
    centred = jnp.where(mask, shifted - shifted.sum() / jnp.maximum(mask.sum(), 1), 0.0)
    variance = jnp.square(centred).sum() / jnp.maximum(mask.sum() - 1, 1)
    return centred * jax.lax.rsqrt(variance + eps)
