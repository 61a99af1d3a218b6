"""Choosing between two batches, row by row."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

Arrays = TypeVar("Arrays")  # a pytree


def where_rows(is_chosen: Array, chosen: Arrays, others: Arrays) -> Arrays:
    """The rows of `chosen` where `is_chosen`, and elsewhere those of `others`, in the dtypes of `others`.

    The axes of `is_chosen` are the leading axes of every array.
    """

    def choose(other: Array, new: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_chosen, range(is_chosen.ndim, other.ndim)), new, other).astype(other.dtype)

    return jax.tree.map(choose, others, chosen)
