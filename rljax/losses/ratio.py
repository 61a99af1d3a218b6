"""The difference of two log-probabilities, safe to exponentiate."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

_LIMIT = 20.0


def log_ratio(logprobs: ArrayLike, other: ArrayLike) -> jax.Array:
    """`logprobs - other` in float32, held within +-20 so that one wild token cannot overflow a batch."""
    logprobs = jnp.asarray(logprobs, jnp.float32)
    other = jnp.asarray(other, jnp.float32)
    chex.assert_equal_shape([logprobs, other])
    return jnp.clip(logprobs - other, -_LIMIT, _LIMIT)
