"""Attention for one new token in each slot, over its prompt's cache and its own.

A prompt's keys and values are stored and read once for its whole group. Everything here is about one lane.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rljax.models.blocked import HIDDEN, visible
from rljax.models.product import einsum

CHUNK = 64  # a slot's cache is read in chunks, and only as far as the longest live row reaches


class Cache(NamedTuple):
    keys: jax.Array  # [prompts or slots, KV, length, D]
    values: jax.Array


class Seating(NamedTuple):
    """Which row sits in which slot. Row `r` answers prompt `r // group_size`."""

    row: jax.Array  # [slots]
    written: jax.Array  # [slots] tokens in the slot's own cache before this one
    live: jax.Array  # [slots]
    slot: jax.Array  # [prompts, group_size] the inverse of `row`, where the row has a slot
    cached: jax.Array  # [prompts] tokens in the prompt's cache


class _Part(NamedTuple):
    """Attention over some of the keys, not yet normalised."""

    total: jax.Array
    peak: jax.Array
    weight: jax.Array


def over_keys(fn: Callable[[jax.Array], jax.Array], caches: Any, states: Callable[[Any], Any] = lambda x: x) -> Any:
    """Maps `fn` over keys and values, which have a length, and `states` over recurrent layers' arrays, which do not."""
    return jax.tree.map(
        lambda x: Cache(*map(fn, x)) if isinstance(x, Cache) else states(x),
        caches,
        is_leaf=lambda x: isinstance(x, Cache),
    )


def append(own: Cache, new: Cache, seating: Seating) -> Cache:
    at = (jnp.arange(len(seating.written)), slice(None), seating.written)
    return jax.tree.map(lambda x, y: x.at[at].set(y, unique_indices=True, indices_are_sorted=True), own, new)


def with_room_for_one_more(x: jax.Array) -> jax.Array:
    """Slots' keys or values [..., length, D], with a place even after the longest response."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 1 if x.shape[-2] < CHUNK else CHUNK), (0, 0)])


def attend(
    q: jax.Array, new: Cache, prompt: Cache, own: Cache, seating: Seating, window: int | None, sinks: Any = None
) -> tuple[jax.Array, Cache]:
    """The output for queries [slots, H, D], and `own` with their `new` keys and values [slots, KV, D] written in."""
    own = append(own, new, seating)
    slots, heads, dim = q.shape
    (prompts, group_size) = seating.slot.shape
    (_, kv_heads, length, _) = own.keys.shape
    q = q.reshape(slots, kv_heads, -1, dim)

    # The queries go to their prompts, rather than the prompts' caches to each slot.
    grouped = q[seating.slot].swapaxes(1, 2).reshape(prompts, kv_heads, -1, dim)
    positions = jnp.repeat(seating.cached[:, None] + seating.written[seating.slot], heads // kv_heads, axis=1)
    stored = jnp.arange(prompt.keys.shape[2])
    seen = visible(positions[:, None, :, None], stored, window) & (stored < seating.cached[:, None, None, None])

    def to_slots(x: jax.Array) -> jax.Array:
        x = x.reshape(prompts, kv_heads, group_size, -1, x.shape[-1]).swapaxes(1, 2)
        return jax.lax.collapse(x, 0, 2)[seating.row]

    part = _Part(*map(to_slots, _part(grouped, prompt, seen)))
    size = min(CHUNK, length)

    def add_chunk(i: jax.Array | int, part: _Part) -> _Part:
        chunk = Cache(*(jax.lax.dynamic_slice_in_dim(x, i * size, size, axis=2) for x in own))
        seen = visible(seating.written[:, None, None, None], i * size + jnp.arange(size), window)
        return _merge(part, _part(q, chunk, seen))

    chunks = jnp.where(seating.live, seating.written, 0).max() // size + 1
    part = add_chunk(0, part) if size == length else jax.lax.fori_loop(0, chunks, add_chunk, part)
    if sinks is not None:
        part = _merge(part, _sink(sinks.reshape(kv_heads, -1, 1)))
    return (part.total / part.weight).astype(q.dtype).reshape(slots, heads, dim), own


def attend_many(
    q: jax.Array, new: Cache, cache: Cache, positions: jax.Array, window: int | None, sinks: Any = None
) -> tuple[jax.Array, Cache]:
    """As `attend`, for C tokens of each prompt: queries [prompts, C, H, D] at `positions` [prompts, C]."""
    (prompts, count, heads, dim) = q.shape
    (_, kv_heads, length, _) = cache.keys.shape
    at = (jnp.arange(prompts)[:, None], slice(None), positions)
    cache = jax.tree.map(lambda x, y: x.at[at].set(y, mode="drop", unique_indices=True), cache, new)
    grouped = q.reshape(prompts, count, kv_heads, -1, dim).swapaxes(1, 2).reshape(prompts, kv_heads, -1, dim)
    seen = visible(jnp.repeat(positions, heads // kv_heads, axis=1)[:, None, :, None], jnp.arange(length), window)
    part = _part(grouped, cache, seen)
    if sinks is not None:
        part = _merge(part, _sink(jnp.tile(sinks.reshape(kv_heads, -1, 1), (1, count, 1))))
    out = (part.total / part.weight).astype(q.dtype).reshape(prompts, kv_heads, count, -1, dim)
    return out.swapaxes(1, 2).reshape(q.shape), cache


def _part(q: jax.Array, cache: Cache, seen: jax.Array) -> _Part:
    scores = jnp.where(seen, einsum("bkqd,bkld->bkql", q, cache.keys, jnp.float32), HIDDEN)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = einsum("bkql,bkld->bkqd", weights.astype(q.dtype), cache.values, jnp.float32)
    return _Part(total, peak, weights.sum(-1, keepdims=True))


def _sink(scores: jax.Array) -> _Part:
    """Attention over one key with these scores, whose value is zero."""
    return _Part(jnp.zeros_like(scores), scores, jnp.ones_like(scores))


def _merge(a: _Part, b: _Part) -> _Part:
    peak = jnp.maximum(a.peak, b.peak)
    x = jnp.exp(a.peak - peak)
    y = jnp.exp(b.peak - peak)
    return _Part(x * a.total + y * b.total, peak, x * a.weight + y * b.weight)
