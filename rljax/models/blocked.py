"""Causal attention in plain JAX, for devices and types without a fused kernel. It follows FlashAttention.

Tokens lie in a stream for each of D lanes. A block of queries reads its context from the stream a chunk at a time, and
only as far as it can see. So memory grows with the tokens, not their square, and unused blocks and chunks cost nothing,
which lets many batches share one compiled shape.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rljax import mesh
from rljax.models.product import einsum

HIDDEN = -1e30  # not -inf, which would make NaN of a query that sees nothing
KEPT = "attention"  # names what is worth keeping for the backward pass
BLOCK = 64
_CHUNK = {"cpu": 128, "gpu": 512, "tpu": 512}
_SCORES = {"cpu": 1 << 18, "gpu": 1 << 26, "tpu": 1 << 24}  # held at a time; on a CPU, what stays in its cache
_MOST_BLOCKS = {"cpu": 32, "gpu": 4096, "tpu": 4096}  # at a time, since unused ones among them do cost


class Blocks(NamedTuple):
    """Indices into the stream. One beyond its end means "nothing". Unused blocks come last."""

    queries: jax.Array  # [D, blocks, Q]
    positions: jax.Array  # [D, blocks, Q] of those queries
    contexts: jax.Array  # [D, blocks, L]; entry `j` is the key at position `j`


def visible(query_positions: jax.Array, key_positions: jax.Array, window: int | None) -> jax.Array:
    distance = query_positions - key_positions
    return (distance >= 0) if window is None else (distance >= 0) & (distance < window)


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    """Indexes within each lane; "nothing" reads as zero."""
    return jax.vmap(lambda x, index: x.at[index].get(mode="fill", fill_value=0))(x, index)


def whole_rows(rows: int, length: int) -> Blocks:
    """The blocks of plain causal attention, each row being a lane."""
    size = min(BLOCK, length)
    queries = jnp.arange(length + -length % size).reshape(-1, size)
    contexts = jnp.broadcast_to(jnp.arange(length), (rows, len(queries), length))
    queries = jnp.broadcast_to(queries, (rows, *queries.shape))
    return Blocks(queries, queries, contexts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, blocks: Blocks, window: int | None, sinks: jax.Array | None = None
) -> jax.Array:
    """The output for scaled queries [D, N, H, dim], and keys and values [D, N, KV, dim].

    `sinks` [H] is each head's score for one more key, which every query sees and whose value is zero.
    """
    return _forward(q, k, v, blocks, window, sinks)[0]


class _Walk:
    """The loops over pieces (a few blocks at a time), and over the chunks of context that a piece can see."""

    def __init__(self, q: jax.Array, k: jax.Array, blocks: Blocks, window: int | None):
        (lanes, self.tokens, heads, _) = q.shape
        self.kv_heads = k.shape[2]
        self.window = window
        (_, count, length) = blocks.queries.shape
        context = blocks.contexts.shape[-1]
        self.chunk = min(_CHUNK[mesh.platform()], context)
        self.chunks = -(-context // self.chunk)
        here = max(lanes // max(jax.sharding.get_abstract_mesh().size, 1), 1)
        fitting = max(_SCORES[mesh.platform()] // (here * heads * length * self.chunk), 1)
        self.size = min(fitting, count, _MOST_BLOCKS[mesh.platform()])

        def pad(x: jax.Array, more: int = 0) -> jax.Array:
            return jnp.pad(x, [(0, 0), (0, -count % self.size), (0, more)], constant_values=self.tokens)

        self.blocks = Blocks(pad(blocks.queries), pad(blocks.positions), pad(blocks.contexts, -context % self.chunk))
        real = (self.blocks.queries < self.tokens).reshape(lanes, -1, self.size * length)
        positions = self.blocks.positions.reshape(real.shape)
        self.first = positions.min((0, 2), where=real, initial=context)
        self.last = positions.max((0, 2), where=real, initial=-1)

    def pieces(self, fn: Callable[[Any, Blocks, Any], Any], carry: Any) -> Any:
        def step(i: Any, carry: Any) -> Any:
            piece = Blocks(*(jax.lax.dynamic_slice_in_dim(x, i * self.size, self.size, 1) for x in self.blocks))
            return fn(i, piece, carry)

        return step(0, carry) if len(self.last) == 1 else jax.lax.fori_loop(0, (self.last >= 0).sum(), step, carry)

    def context(self, i: Any, piece: Blocks, fn: Callable[[jax.Array, jax.Array, Any], Any], carry: Any) -> Any:
        """Calls `fn(key indices, which query sees which key, carry)` for each chunk."""

        def step(j: Any, carry: Any) -> Any:
            index = jax.lax.dynamic_slice_in_dim(piece.contexts, j * self.chunk, self.chunk, 2)
            seen = visible(piece.positions[..., None], j * self.chunk + jnp.arange(self.chunk), self.window)
            return fn(index, seen[:, :, None, None], carry)

        first = jnp.maximum(self.first[i] - self.window + 1, 0) // self.chunk if self.window else 0
        last = self.last[i] // self.chunk
        return step(0, carry) if self.chunks == 1 else jax.lax.fori_loop(first, last + 1, step, carry)

    def read(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """From the stream, as [D, blocks, KV, rows, dim]. The heads that share a key become further rows."""
        x = take(x, index)
        x = jnp.moveaxis(x.reshape(*index.shape, self.kv_heads, -1, x.shape[-1]), 2, 4)
        return jax.lax.collapse(x, 3, 5)

    def add(self, total: jax.Array, index: jax.Array, x: jax.Array) -> jax.Array:
        """Adds to the stream: the transpose of `read`."""
        x = jnp.moveaxis(x.reshape(*x.shape[:3], -1, index.shape[-1], x.shape[-1]), 4, 2)
        x = jax.lax.collapse(x, 3, 5).astype(total.dtype)
        return jax.vmap(lambda total, index, x: total.at[index].add(x, mode="drop"))(total, index, x)


def _scores(q: jax.Array, k: jax.Array, seen: jax.Array) -> jax.Array:
    scores = einsum("abkqd,abkld->abkql", q, k, jnp.float32)
    return jnp.where(seen, scores.reshape(*scores.shape[:3], -1, *seen.shape[-2:]), HIDDEN).reshape(scores.shape)


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, blocks: Blocks, window: int | None, sinks: jax.Array | None
) -> tuple[jax.Array, Any]:
    walk = _Walk(q, k, blocks, window)

    def add_piece(i: Any, piece: Blocks, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        queries = walk.read(q, piece.queries)

        def add_chunk(index: jax.Array, seen: jax.Array, sums: Any) -> Any:
            out, total, peak = sums
            scores = _scores(queries, walk.read(k, index), seen)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            decay = jnp.exp(peak - new_peak)
            out = decay * out + einsum("abkql,abkld->abkqd", weights.astype(v.dtype), walk.read(v, index), jnp.float32)
            return out, decay * total + weights.sum(-1, keepdims=True), new_peak

        zeros = jnp.zeros(queries.shape, jnp.float32)
        column = zeros[..., :1]
        if sinks is None:
            start = (zeros, column, column + HIDDEN)
        else:  # as if the sink had been read first
            for_each_row = jnp.repeat(sinks.reshape(walk.kv_heads, -1, 1), piece.queries.shape[-1], axis=1)
            start = (zeros, column + 1, column + for_each_row)
        out, total, peak = walk.context(i, piece, add_chunk, start)
        normaliser = peak + jnp.log(total)
        return walk.add(results[0], piece.queries, out / total), walk.add(results[1], piece.queries, normaliser)

    results = walk.pieces(add_piece, (jnp.zeros_like(q), jnp.zeros_like(q[..., :1], jnp.float32)))
    out, normaliser = (checkpoint_name(x, KEPT) for x in results)
    return out, (q, k, v, blocks, sinks, out, normaliser)


def _backward(window: int | None, saved: Any, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    q, k, v, blocks, sinks, out, normaliser = saved
    walk = _Walk(q, k, blocks, window)
    mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def add_piece(i: Any, piece: Blocks, gradients: Any) -> Any:
        queries, d_outs, normalisers, means = (walk.read(x, piece.queries) for x in (q, d_out, normaliser, mean))

        def add_chunk(index: jax.Array, seen: jax.Array, sums: Any) -> Any:
            keys = walk.read(k, index)
            values = walk.read(v, index)
            weights = jnp.exp(_scores(queries, keys, seen) - normalisers)
            d_scores = (weights * (einsum("abkqd,abkld->abkql", d_outs, values, jnp.float32) - means)).astype(q.dtype)
            return (
                sums[0] + einsum("abkql,abkld->abkqd", d_scores, keys, jnp.float32),
                walk.add(sums[1], index, einsum("abkql,abkqd->abkld", d_scores, queries, jnp.float32)),
                walk.add(sums[2], index, einsum("abkql,abkqd->abkld", weights.astype(v.dtype), d_outs, jnp.float32)),
            )

        d_queries, d_k, d_v = walk.context(i, piece, add_chunk, (jnp.zeros(queries.shape, jnp.float32), *gradients[1:]))
        return walk.add(gradients[0], piece.queries, d_queries), d_k, d_v

    gradients = walk.pieces(add_piece, (jnp.zeros_like(q), *[jnp.zeros_like(k, jnp.float32)] * 2))
    d_sinks = None
    if sinks is not None:  # as for any score, but with a value of zero
        d_sinks = -(jnp.exp(sinks[:, None] - normaliser) * mean).sum((0, 1, 3))
    return *(x.astype(q.dtype) for x in gradients), None, d_sinks


attend.defvjp(_forward, _backward)
