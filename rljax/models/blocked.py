"""Causal attention in plain JAX, for devices and types without a fused kernel. It follows FlashAttention.

Tokens lie in a stream for each of D lanes (shards of the batch). A block of queries reads its context from the stream a
chunk at a time, and only as far as it can see. So memory grows with the tokens, not their square, and unused blocks and
chunks cost nothing, which lets many batches share one compiled shape.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from rljax import mesh
from rljax.models.product import einsum

HIDDEN = -1e30  # the score of a masked key; -inf would make NaN of a query that sees nothing
KEPT = "attention"  # the checkpoint name of what is worth keeping for the backward pass
BLOCK = 64  # the most queries in a block
_CHUNK = {"cpu": 128, "gpu": 512, "tpu": 512}  # keys read at a time
_SCORES = {"cpu": 1 << 18, "gpu": 1 << 26, "tpu": 1 << 24}  # held at a time; on a CPU, what stays in its cache
_MOST_BLOCKS = {"cpu": 32, "gpu": 4096, "tpu": 4096}  # at a time, since unused ones among them do cost

Indices = jax.Array | np.ndarray  # made on the host, and used on the device
_Carry = TypeVar("_Carry")
_Counter = int | jax.Array  # of a loop
_Pair = tuple[jax.Array, jax.Array]
_Triple = tuple[jax.Array, jax.Array, jax.Array]


class Blocks(NamedTuple):
    """Blocks of queries and the keys that each can see, as indices into the stream.

    An index beyond the stream's end is padding. Unused blocks come last.
    """

    queries: jax.Array  # [D, blocks, Q]
    positions: jax.Array  # [D, blocks, Q] of those queries
    contexts: jax.Array  # [D, blocks, L]; entry `j` is the key at position `j`


def visible(query_positions: jax.Array, key_positions: jax.Array, window: int | None) -> jax.Array:
    """The causal mask, with a sliding window if one is given."""
    distance = query_positions - key_positions
    if window is None:
        return distance >= 0
    return (distance >= 0) & (distance < window)


def take(x: jax.Array, index: Indices) -> jax.Array:
    """Gathers `x[lane][index[lane]]` for each lane. An index beyond the end reads as zero."""
    return jax.vmap(lambda x, index: x.at[index].get(mode="fill", fill_value=0))(x, index)


def whole_rows(rows: int, length: int) -> Blocks:
    """Returns the blocks of plain causal attention, with each row as a lane."""
    block_length = min(BLOCK, length)
    queries = jnp.arange(length + -length % block_length).reshape(-1, block_length)
    contexts = jnp.broadcast_to(jnp.arange(length), (rows, len(queries), length))
    queries = jnp.broadcast_to(queries, (rows, *queries.shape))
    return Blocks(queries=queries, positions=queries, contexts=contexts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, blocks: Blocks, window: int | None, sinks: jax.Array | None = None
) -> jax.Array:
    """Attention for scaled queries [D, N, H, dim], and keys and values [D, N, KV, dim]. The result is like `q`.

    `sinks` [H] is each head's score for one more key, which every query sees and whose value is zero.
    """
    return _forward(q, k, v, blocks, window, sinks)[0]


class _Loops:
    """The two loops that both passes share: over groups of blocks, and over the chunks of keys that a group can see."""

    def __init__(self, q: jax.Array, k: jax.Array, blocks: Blocks, window: int | None):
        platform = mesh.platform()
        lanes, stream_length, heads, _ = q.shape
        _, block_count, block_length = blocks.queries.shape
        context_length = blocks.contexts.shape[-1]
        self.kv_heads = k.shape[2]
        self.window = window
        self.chunk_length = min(_CHUNK[platform], context_length)
        self.chunk_count = math.ceil(context_length / self.chunk_length)

        lanes_per_device = max(lanes // max(jax.sharding.get_abstract_mesh().size, 1), 1)
        scores_per_block = lanes_per_device * heads * block_length * self.chunk_length
        blocks_that_fit = max(_SCORES[platform] // scores_per_block, 1)
        self.group_size = min(blocks_that_fit, block_count, _MOST_BLOCKS[platform])

        def to_whole_groups(x: jax.Array, more_columns: int = 0) -> jax.Array:
            padding = [(0, 0), (0, -block_count % self.group_size), (0, more_columns)]
            return jnp.pad(x, padding, constant_values=stream_length)

        self.blocks = Blocks(
            to_whole_groups(blocks.queries),
            to_whole_groups(blocks.positions),
            to_whole_groups(blocks.contexts, -context_length % self.chunk_length),
        )
        # The range of the queries' positions in each group. A group without queries ends at -1.
        is_real = (self.blocks.queries < stream_length).reshape(lanes, -1, self.group_size * block_length)
        positions = self.blocks.positions.reshape(is_real.shape)
        self.first_position = positions.min((0, 2), where=is_real, initial=context_length)
        self.last_position = positions.max((0, 2), where=is_real, initial=-1)

    def over_groups(self, body: Callable[[_Counter, Blocks, _Carry], _Carry], carry: _Carry) -> _Carry:
        """Calls `body(the group's number, its blocks, carry)` for each group that has queries."""

        def step(number: _Counter, carry: _Carry) -> _Carry:
            group = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, number * self.group_size, self.group_size, 1), self.blocks
            )
            return body(number, group, carry)

        if len(self.last_position) == 1:
            return step(0, carry)
        return jax.lax.fori_loop(0, (self.last_position >= 0).sum(), step, carry)

    def over_chunks(
        self, number: _Counter, group: Blocks, body: Callable[[jax.Array, jax.Array, _Carry], _Carry], carry: _Carry
    ) -> _Carry:
        """Calls `body(the keys' indices, the attention mask, carry)` for each chunk that the group can see."""
        length = self.chunk_length

        def step(chunk: _Counter, carry: _Carry) -> _Carry:
            key_index = jax.lax.dynamic_slice_in_dim(group.contexts, chunk * length, length, 2)
            mask = visible(group.positions[..., None], chunk * length + jnp.arange(length), self.window)
            return body(key_index, mask[:, :, None, None], carry)

        if self.chunk_count == 1:
            return step(0, carry)
        first_chunk: _Counter = 0
        if self.window:
            first_chunk = jnp.maximum(self.first_position[number] - self.window + 1, 0) // length
        last_chunk = self.last_position[number] // length
        return jax.lax.fori_loop(first_chunk, last_chunk + 1, step, carry)

    def gather(self, x: jax.Array, index: jax.Array) -> jax.Array:
        """Reads tokens from a stream, as [D, blocks, KV, rows, dim]. The heads that share a key become further rows."""
        x = take(x, index)
        x = jnp.moveaxis(x.reshape(*index.shape, self.kv_heads, -1, x.shape[-1]), 2, 4)
        return jax.lax.collapse(x, 3, 5)

    def scatter_add(self, stream: jax.Array, index: jax.Array, x: jax.Array) -> jax.Array:
        """Adds `x` to those tokens of a stream: the transpose of `gather`."""
        x = jnp.moveaxis(x.reshape(*x.shape[:3], -1, index.shape[-1], x.shape[-1]), 4, 2)
        x = jax.lax.collapse(x, 3, 5).astype(stream.dtype)
        return jax.vmap(lambda stream, index, x: stream.at[index].add(x, mode="drop"))(stream, index, x)


class _Residuals(NamedTuple):
    """What the forward pass saves for the backward pass."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    blocks: Blocks
    sinks: jax.Array | None
    out: jax.Array
    logsumexp: jax.Array  # [D, N, H, 1] of each query's scores


def _masked_scores(queries: jax.Array, keys: jax.Array, mask: jax.Array) -> jax.Array:
    scores = einsum("abkqd,abkld->abkql", queries, keys, jnp.float32)
    by_head = scores.reshape(*scores.shape[:3], -1, *mask.shape[-2:])
    return jnp.where(mask, by_head, HIDDEN).reshape(scores.shape)


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, blocks: Blocks, window: int | None, sinks: jax.Array | None
) -> tuple[jax.Array, _Residuals]:
    loops = _Loops(q, k, blocks, window)

    def add_group(number: _Counter, group: Blocks, streams: _Pair) -> _Pair:
        queries = loops.gather(q, group.queries)

        def add_chunk(key_index: jax.Array, mask: jax.Array, running: _Triple) -> _Triple:
            """One step of the online softmax, whose sums are relative to the highest score so far."""
            numerator, denominator, maximum = running
            scores = _masked_scores(queries, loops.gather(k, key_index), mask)
            new_maximum = jnp.maximum(maximum, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_maximum)
            rescale = jnp.exp(maximum - new_maximum)
            values = loops.gather(v, key_index)
            numerator = rescale * numerator + einsum("abkql,abkld->abkqd", weights.astype(v.dtype), values, jnp.float32)
            denominator = rescale * denominator + weights.sum(-1, keepdims=True)
            return numerator, denominator, new_maximum

        zeros = jnp.zeros(queries.shape, jnp.float32)
        zero_column = zeros[..., :1]
        if sinks is None:
            start = (zeros, zero_column, zero_column + HIDDEN)
        else:  # as if the sink had been read first
            sink_scores = jnp.repeat(sinks.reshape(loops.kv_heads, -1, 1), group.queries.shape[-1], axis=1)
            start = (zeros, zero_column + 1, zero_column + sink_scores)
        numerator, denominator, maximum = loops.over_chunks(number, group, add_chunk, start)

        out, logsumexp = streams
        out = loops.scatter_add(out, group.queries, numerator / denominator)
        logsumexp = loops.scatter_add(logsumexp, group.queries, maximum + jnp.log(denominator))
        return out, logsumexp

    out, logsumexp = loops.over_groups(add_group, (jnp.zeros_like(q), jnp.zeros_like(q[..., :1], jnp.float32)))
    out = checkpoint_name(out, KEPT)
    logsumexp = checkpoint_name(logsumexp, KEPT)
    return out, _Residuals(q, k, v, blocks, sinks, out, logsumexp)


def _backward(window: int | None, residuals: _Residuals, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    q, k, v, blocks, sinks, out, logsumexp = residuals
    loops = _Loops(q, k, blocks, window)
    # The softmax's gradient subtracts this from each weight's: their mean under the weights. FlashAttention calls it D.
    baseline = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def add_group(number: _Counter, group: Blocks, gradients: _Triple) -> _Triple:
        queries = loops.gather(q, group.queries)
        d_outputs = loops.gather(d_out, group.queries)
        logsumexps = loops.gather(logsumexp, group.queries)
        baselines = loops.gather(baseline, group.queries)

        def add_chunk(key_index: jax.Array, mask: jax.Array, sums: _Triple) -> _Triple:
            d_queries, d_k, d_v = sums
            keys = loops.gather(k, key_index)
            values = loops.gather(v, key_index)
            weights = jnp.exp(_masked_scores(queries, keys, mask) - logsumexps)
            d_weights = einsum("abkqd,abkld->abkql", d_outputs, values, jnp.float32)
            d_scores = (weights * (d_weights - baselines)).astype(q.dtype)
            d_queries += einsum("abkql,abkld->abkqd", d_scores, keys, jnp.float32)
            d_keys = einsum("abkql,abkqd->abkld", d_scores, queries, jnp.float32)
            d_k = loops.scatter_add(d_k, key_index, d_keys)
            d_values = einsum("abkql,abkqd->abkld", weights.astype(v.dtype), d_outputs, jnp.float32)
            d_v = loops.scatter_add(d_v, key_index, d_values)
            return d_queries, d_k, d_v

        d_q, d_k, d_v = gradients
        start = (jnp.zeros(queries.shape, jnp.float32), d_k, d_v)
        d_queries, d_k, d_v = loops.over_chunks(number, group, add_chunk, start)
        return loops.scatter_add(d_q, group.queries, d_queries), d_k, d_v

    zeros = jnp.zeros_like(k, jnp.float32)
    d_q, d_k, d_v = loops.over_groups(add_group, (jnp.zeros_like(q), zeros, zeros))
    d_sinks = None
    if sinks is not None:  # as for any score, but with a value of zero
        d_sinks = -(jnp.exp(sinks[:, None] - logsumexp) * baseline).sum((0, 1, 3))
    return d_q.astype(q.dtype), d_k.astype(q.dtype), d_v.astype(q.dtype), None, d_sinks


attend.defvjp(_forward, _backward)
