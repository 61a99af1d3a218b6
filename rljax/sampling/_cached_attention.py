"""Attention of new tokens over cached keys and values. Everything here is about one lane.

A prompt's keys and values are stored and read once for its whole group. Each slot has a cache for its response.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rljax.models.blocked import HIDDEN, visible
from rljax.models.product import einsum
from rljax.sampling._caches import KeysValues, Seating, resized

CHUNK = 64  # a slot's cache is read in chunks, and only as far as the longest live row reaches


class _Partial(NamedTuple):
    """Attention over some of the keys, not yet normalised, as in an online softmax."""

    total: jax.Array  # the values, summed with the weights exp(score - peak)
    peak: jax.Array  # the highest score
    weight: jax.Array  # the sum of those weights


def append(response: KeysValues, new: KeysValues, seating: Seating) -> KeysValues:
    """Writes each slot's `new` key and value [slots, KV, D] after those that its `response` cache holds."""
    place = (jnp.arange(len(seating.written)), slice(None), seating.written)
    return jax.tree.map(
        lambda cached, added: cached.at[place].set(added, unique_indices=True, indices_are_sorted=True), response, new
    )


def with_room_for_one_more(array: jax.Array) -> jax.Array:
    """Pads the slots' keys or values [..., length, D], so that there is a place even after the longest response."""
    length = array.shape[-2]
    return resized(array, length + (1 if length < CHUNK else CHUNK), axis=-2)


def attend(
    queries: jax.Array,
    new: KeysValues,
    prompt: KeysValues,
    response: KeysValues,
    seating: Seating,
    window: int | None,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, KeysValues]:
    """Attention for one new token in each slot, over its prompt and its response so far.

    Args:
      queries: [slots, H, D].
      new: the token's own key and value, [slots, KV, D].
      prompt: [prompts, KV, length, D].
      response: [slots, KV, length, D].
      seating: which row is in each slot.
      window: how many tokens a query sees, counting its own; None for all.
      sinks: each head's learned score [H], if it has one.

    Returns:
      The output [slots, H, D], and `response` with `new` written in.
    """
    response = append(response, new, seating)
    slots, heads, dim = queries.shape
    prompts, group_size = seating.slot.shape
    _, kv_heads, length, _ = response.keys.shape
    queries = queries.reshape(slots, kv_heads, -1, dim)

    # The queries go to their prompts, rather than the prompts' caches to each slot.
    grouped = queries[seating.slot].swapaxes(1, 2).reshape(prompts, kv_heads, -1, dim)
    positions = jnp.repeat(seating.cached[:, None] + seating.written[seating.slot], heads // kv_heads, axis=1)
    stored = jnp.arange(prompt.keys.shape[2])
    seen = visible(positions[:, None, :, None], stored, window) & (stored < seating.cached[:, None, None, None])

    def to_slots(array: jax.Array) -> jax.Array:
        array = array.reshape(prompts, kv_heads, group_size, -1, array.shape[-1]).swapaxes(1, 2)
        return jax.lax.collapse(array, 0, 2)[seating.row]

    partial = jax.tree.map(to_slots, _partial(grouped, prompt, seen))
    size = min(CHUNK, length)

    def add_chunk(index: jax.Array | int, partial: _Partial) -> _Partial:
        chunk = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, index * size, size, axis=2), response)
        seen = visible(seating.written[:, None, None, None], index * size + jnp.arange(size), window)
        return _merge(partial, _partial(queries, chunk, seen))

    chunks = jnp.where(seating.live, seating.written, 0).max() // size + 1
    partial = add_chunk(0, partial) if size == length else jax.lax.fori_loop(0, chunks, add_chunk, partial)
    if sinks is not None:
        partial = _merge(partial, _sink(sinks.reshape(kv_heads, -1, 1)))
    return (partial.total / partial.weight).astype(queries.dtype).reshape(slots, heads, dim), response


def attend_many(
    queries: jax.Array,
    new: KeysValues,
    cache: KeysValues,
    positions: jax.Array,
    window: int | None,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, KeysValues]:
    """As `attend`, for C more tokens of each prompt: queries [prompts, C, H, D] at `positions` [prompts, C]."""
    prompts, count, heads, dim = queries.shape
    _, kv_heads, length, _ = cache.keys.shape
    place = (jnp.arange(prompts)[:, None], slice(None), positions)
    cache = jax.tree.map(
        lambda cached, added: cached.at[place].set(added, mode="drop", unique_indices=True), cache, new
    )
    grouped = queries.reshape(prompts, count, kv_heads, -1, dim).swapaxes(1, 2).reshape(prompts, kv_heads, -1, dim)
    seen = visible(jnp.repeat(positions, heads // kv_heads, axis=1)[:, None, :, None], jnp.arange(length), window)
    partial = _partial(grouped, cache, seen)
    if sinks is not None:
        partial = _merge(partial, _sink(jnp.tile(sinks.reshape(kv_heads, -1, 1), (1, count, 1))))
    output = (partial.total / partial.weight).astype(queries.dtype).reshape(prompts, kv_heads, count, -1, dim)
    return output.swapaxes(1, 2).reshape(queries.shape), cache


def _partial(queries: jax.Array, cache: KeysValues, seen: jax.Array) -> _Partial:
    scores = jnp.where(seen, einsum("bkqd,bkld->bkql", queries, cache.keys, jnp.float32), HIDDEN)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = einsum("bkql,bkld->bkqd", weights.astype(queries.dtype), cache.values, jnp.float32)
    return _Partial(total, peak, weights.sum(-1, keepdims=True))


def _sink(scores: jax.Array) -> _Partial:
    """Attention over one key with these scores, whose value is zero."""
    return _Partial(jnp.zeros_like(scores), scores, jnp.ones_like(scores))


def _merge(first: _Partial, second: _Partial) -> _Partial:
    """Attention over the keys of both."""
    peak = jnp.maximum(first.peak, second.peak)
    first_scale = jnp.exp(first.peak - peak)
    second_scale = jnp.exp(second.peak - peak)
    total = first_scale * first.total + second_scale * second.total
    return _Partial(total, peak, first_scale * first.weight + second_scale * second.weight)
