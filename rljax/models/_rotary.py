"""Applying a rotary embedding. `_families/_rope.py` reads one from a config."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rljax.models.architecture import Rope


class Turn(NamedTuple):
    """What a rotary embedding does at each position."""

    cos: jax.Array  # [B, T, 1, frequencies]
    sin: jax.Array
    query_scale: jax.Array | None  # [B, T, 1, 1]


def rotation(positions: jax.Array, rope: Rope | None, lengths: jax.Array | None = None) -> Turn | None:
    """For positions [B, T]. LongRoPE asks for the rows' `lengths` [B], and without them takes every row as short."""
    if rope is None:
        return None
    positions = positions[..., None, None]
    frequencies = jnp.asarray(rope.frequencies, jnp.float32)
    if rope.long_frequencies and lengths is not None:
        is_long = lengths[:, None, None, None] > rope.context
        frequencies = jnp.where(is_long, jnp.asarray(rope.long_frequencies, jnp.float32), frequencies)
    angles = positions.astype(jnp.float32) * frequencies
    query_scale = None
    if rope.query_growth:
        query_scale = 1 + rope.query_growth * jnp.log1p((positions // rope.context).astype(jnp.float32))
    # Without the barrier the compiler would work them out again inside every layer.
    return jax.lax.optimization_barrier(Turn(rope.scale * jnp.cos(angles), rope.scale * jnp.sin(angles), query_scale))


def rotate(x: jax.Array, turn: Turn | None, scale: float | jax.Array = 1.0) -> jax.Array:
    """Rotates and scales heads [B, T, H, D], rounding once. Features beyond the embedding's reach are only scaled."""
    y = x.astype(jnp.float32) * scale
    if turn is not None:
        half = turn.cos.shape[-1]
        first, second, rest = jnp.split(y, [half, 2 * half], axis=-1)
        y = jnp.concatenate([first * turn.cos - second * turn.sin, second * turn.cos + first * turn.sin, rest], axis=-1)
    return y.astype(x.dtype)


def rotate_queries(q: jax.Array, turn: Turn | None, scale: float) -> jax.Array:
    if turn is None or turn.query_scale is None:
        return rotate(q, turn, scale)
    return rotate(q, turn, scale * turn.query_scale)
