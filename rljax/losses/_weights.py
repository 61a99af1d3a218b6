"""Aggregation as weights: a step's loss is `sum(weights * loss)`, however the step is cut into micro-batches."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def token_mean(mask: ArrayLike) -> jax.Array:
    """Every token counts the same. `mask` is [..., T], and so are the float32 weights; all zero for an empty mask."""
    mask = jnp.asarray(mask, jnp.float32)
    return mask / jnp.maximum(mask.sum(), 1)


def sequence_mean(mask: ArrayLike) -> jax.Array:
    """Every row with a token counts the same, shared among its tokens. `mask` and the float32 weights are [..., T]."""
    mask = jnp.asarray(mask, jnp.float32)
    lengths = mask.sum(-1, keepdims=True)
    return mask / jnp.maximum(lengths, 1) / jnp.maximum((lengths > 0).sum(), 1)
