"""The gated delta net (Yang et al. 2024, arXiv:2412.06464): linear attention, with a state of fixed size for a cache.

For each token, a head's matrix S decays, what it holds under the key moves towards the value, and the query reads it:

    S <- exp(decay) S;    S <- S + write k (v - k S);    output = q S

`decay` is the logarithm of the paper's alpha, and `write` is its beta. Tokens are taken a chunk at a time, so that only
one small update for each chunk is sequential.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from rljax import mesh
from rljax.models._layers import Linear, Norm, Shape, float32_vector, param
from rljax.models.architecture import Architecture, Recurrence
from rljax.models.blocked import Indices, take
from rljax.models.product import einsum

CHUNK = 64
# The state that a chunk starts from: that of the chunk before it, zeros, or that at the end of its prompt.
GOES_ON, FROM_NOTHING, FROM_PROMPT = range(3)

Cache = TypeVar("Cache")  # a pytree that belongs to the caller of a layer


class State(NamedTuple):
    """What a layer remembers of the tokens so far."""

    matrix: jax.Array  # [B, heads, key_dim, value_dim], float32
    tail: jax.Array  # [B, taps - 1, channels] the last inputs of the convolution


class Chunks(NamedTuple):
    """The order in which a packed stream [D, N] is read: a prompt, then each context that follows it.

    An index beyond the end of what it points into stands for padding.
    """

    earlier: Indices  # [D, N] the token before each token
    tokens: Indices  # [D, chunks, length] the tokens of each chunk
    places: Indices  # [D, N] where each token lies in the chunks: the inverse of `tokens`
    starts: Indices  # [D, chunks] GOES_ON, FROM_NOTHING or FROM_PROMPT
    of_prompt: Indices  # [D, chunks] whether the chunk is part of a prompt


def in_chunks(spans: Sequence[tuple[np.ndarray, np.ndarray | None]], total: int, count: int, length: int) -> Chunks:
    """Lays out one lane's stream in chunks, such that each span begins a new chunk.

    Args:
      spans: pairs of indices into the stream: (a prompt's, None), or (a context's, its prompt's).
      total: the length of the stream.
      count: the number of chunks.
      length: the tokens in a chunk.
    """
    tokens = np.full(count * length, total)
    starts = np.full(count, GOES_ON)
    of_prompt = np.zeros(count, bool)
    earlier = np.full(total, total)
    places = np.full(total, count * length)
    first_chunk = 0
    for span, prompt in spans:
        if not len(span):
            continue
        if prompt is not None and len(prompt):
            starts[first_chunk] = FROM_PROMPT
            earlier[span[0]] = prompt[-1]
        else:
            starts[first_chunk] = FROM_NOTHING
        earlier[span[1:]] = span[:-1]
        places[span] = first_chunk * length + np.arange(len(span))
        tokens[places[span]] = span
        end_chunk = first_chunk + math.ceil(len(span) / length)
        of_prompt[first_chunk:end_chunk] = prompt is None
        first_chunk = end_chunk
    return Chunks(earlier, tokens.reshape(count, length), places, starts, of_prompt)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a layer hands to the recurrence."""

    mixed: jax.Array  # [B, T, channels] queries, keys and values, before the convolution
    decay: jax.Array  # [B, T, heads]
    write: jax.Array  # [B, T, heads]
    taps: jax.Array  # [channels, taps] the kernel of the convolution
    sizes: Recurrence = dataclasses.field(metadata={"static": True})


# (a layer's inputs, its cache) -> (output [B, T, heads, value_dim], its new cache).
# The caller supplies it, since only the caller knows which token follows which.
Recur = Callable[[Inputs, Cache], tuple[jax.Array, Cache]]


class DeltaNet(nnx.Module):
    """The weights of a gated delta net layer, and all of its computation but the recurrence itself."""

    def __init__(self, lead: Shape, architecture: Architecture, sizes: Recurrence):
        width = architecture.width
        channels = sum(sizes.channels)
        value_channels = sizes.channels[2]
        heads = sizes.value_heads

        def input_projection(size: int) -> Linear:
            return Linear(lead, (size, width), ("tp", "fsdp"), bias=False)

        self.sizes = sizes
        self.mixed = input_projection(channels)
        self.gate = input_projection(value_channels)
        self.write = input_projection(heads)
        self.forget = input_projection(heads)
        self.forget_bias = float32_vector(lead, heads, -2.0)
        self.log_rate = float32_vector(lead, heads, 0.0)
        self.taps = param(lead, (channels, 1, sizes.taps), (None, None, None), stored=jnp.float32)
        self.norm = Norm(lead, sizes.value_dim, dataclasses.replace(architecture, norm_offset=0.0))
        self.out = Linear(lead, (width, value_channels), ("fsdp", "tp"), bias=False)

    def __call__(self, x: jax.Array, recur: Recur[Cache], cache: Cache) -> tuple[jax.Array, Cache]:
        forget = self.forget(x).astype(jnp.float32)
        write = self.write(x).astype(jnp.float32)
        gate = self.gate(x).astype(jnp.float32)
        decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(forget + self.forget_bias[...])
        inputs = Inputs(self.mixed(x), decay, jax.nn.sigmoid(write), self.taps[...][:, 0], self.sizes)
        y, cache = recur(inputs, cache)
        gated = self.norm(y).reshape(gate.shape) * jax.nn.silu(gate)
        return self.out(gated.astype(x.dtype)), cache


def over_rows(inputs: Inputs, state: State | None = None, counts: jax.Array | None = None) -> tuple[jax.Array, State]:
    """Runs the recurrence over plain rows [B, T], starting from `state` or else from zeros.

    Returns the outputs, and the state after the first `counts` [B] tokens of each row (by default, after all).
    """
    rows, length, channels = inputs.mixed.shape
    sizes = inputs.sizes
    if state is None:
        state = State(_zero_matrix(rows, sizes), jnp.zeros((rows, sizes.taps - 1, channels), inputs.mixed.dtype))
    if counts is None:
        counts = jnp.full(rows, length)

    history = jnp.concatenate([state.tail, inputs.mixed], axis=1)
    terms = (history[:, tap : tap + length] * inputs.taps[:, tap] for tap in range(sizes.taps))
    convolved = functools.reduce(jnp.add, terms)

    chunk_length = min(CHUNK, length)
    is_real = (jnp.arange(length) < counts[:, None])[..., None]

    def chunked(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x * is_real, ((0, 0), (0, -length % chunk_length), (0, 0)))
        return padded.reshape(rows, -1, chunk_length, x.shape[-1])

    out, matrix = _delta_rule(chunked(convolved), chunked(inputs.decay), chunked(inputs.write), sizes, state.matrix)
    out = out[:, :length]
    tail = take(history, counts[:, None] + jnp.arange(sizes.taps - 1))
    return out, State(matrix, tail)


def over_stream(inputs: Inputs, chunks: Chunks) -> jax.Array:
    """Runs the recurrence over a packed stream, in which each prompt stands only once.

    Every context after a prompt starts from that prompt's last state, so their gradients add up in it.
    """
    shifted = inputs.mixed
    convolved = shifted * inputs.taps[:, -1]
    for distance in range(1, inputs.sizes.taps):
        shifted = take(shifted, chunks.earlier)
        convolved += shifted * inputs.taps[:, -1 - distance]
    out, _ = _delta_rule(
        take(convolved, chunks.tokens),
        take(inputs.decay, chunks.tokens),
        take(inputs.write, chunks.tokens),
        inputs.sizes,
        _zero_matrix(len(inputs.mixed), inputs.sizes),
        chunks,
    )
    return take(out, chunks.places)


def _zero_matrix(rows: int, sizes: Recurrence) -> jax.Array:
    return jnp.zeros((rows, sizes.value_heads, sizes.key_dim, sizes.value_dim), jnp.float32)


class _ChunkTerms(NamedTuple):
    """All that can be worked out for a chunk without the state that it starts from."""

    values: jax.Array  # what its tokens would write into an empty state
    recall_keys: jax.Array  # times the state: how much of that the state already holds
    queries: jax.Array  # decayed since the chunk's start
    keys: jax.Array  # decayed until the chunk's end
    total_decay: jax.Array
    start: Indices | None  # these two are from `Chunks`, and None for plain rows
    of_prompt: Indices | None


_Carry = tuple[jax.Array, jax.Array | None]  # the present matrix; and in a stream, that at the end of the last prompt


def _delta_rule(
    convolved: jax.Array,
    decay: jax.Array,
    write: jax.Array,
    sizes: Recurrence,
    matrix: jax.Array,
    chunks: Chunks | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The chunkwise gated delta rule, for inputs [B, chunks, length, ...] and the `matrix` to start from.

    Returns the outputs [B, chunks * length, heads, value_dim] and the last matrix. A token whose inputs are all zero
    changes nothing, so zeros serve as padding.
    """
    q, k, v = jnp.split(jax.nn.silu(convolved), list(itertools.accumulate(sizes.channels[:2])), axis=-1)

    def by_head(x: jax.Array, heads: int) -> jax.Array:
        """To [B, value heads, chunks, length, dim]. A key head is repeated for each value head that shares it."""
        x = jnp.repeat(x.reshape(*x.shape[:3], heads, -1), sizes.value_heads // heads, axis=3)
        return mesh.constrain(jnp.moveaxis(x, 3, 1), mesh.LANES, "tp")

    q = _unit_length(by_head(q, sizes.key_heads))
    k = _unit_length(by_head(k, sizes.key_heads))
    v = by_head(v, sizes.value_heads)
    decay = by_head(decay.cumsum(2), sizes.value_heads)  # from here on, it is the sum since the chunk's start
    write = by_head(write, sizes.value_heads)

    # What is left at token i of what token j wrote. Masked before the exponential, which would overflow.
    pair_decay = jnp.exp(jnp.where(jnp.tri(k.shape[-2], dtype=bool), decay - decay.mT, -jnp.inf))
    # Each token's write depends on the earlier ones of its chunk. One triangular system settles them all.
    inverse = _unit_triangular_inverse(write * pair_decay * _matmul(k, k.mT))
    total_decay = decay[..., -1:, :]
    terms = _ChunkTerms(
        values=_matmul(inverse, write * v),
        recall_keys=_matmul(inverse, write * k * jnp.exp(decay)),
        queries=q * jnp.exp(decay),
        keys=k * jnp.exp(total_decay - decay),
        total_decay=jnp.exp(total_decay),
        start=chunks.starts[:, None] if chunks else None,
        of_prompt=chunks.of_prompt[:, None] if chunks else None,
    )

    carry = (matrix, matrix if chunks else None)
    chunks_first = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), terms)
    (matrix, _), outputs = jax.lax.scan(_read_and_write, carry, chunks_first)
    written, recalled = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2), outputs)

    within_chunk = _matmul(pair_decay * _matmul(q, k.mT), written)
    out = (recalled + within_chunk) * sizes.key_dim**-0.5
    return jax.lax.collapse(jnp.moveaxis(out, 1, 3), 1, 3), matrix


def _read_and_write(carry: _Carry, chunk: _ChunkTerms) -> tuple[_Carry, tuple[jax.Array, jax.Array]]:
    """The sequential step. Its outputs are what a chunk's tokens write, and what its queries read from the state."""
    matrix, prompt_matrix = carry
    if chunk.start is not None and prompt_matrix is not None:
        start = chunk.start[..., None, None]
        matrix = jnp.where(start == GOES_ON, matrix, jnp.where(start == FROM_PROMPT, prompt_matrix, 0))
    written = chunk.values - _matmul(chunk.recall_keys, matrix)
    new_matrix = chunk.total_decay * matrix + _matmul(chunk.keys.mT, written)
    if chunk.of_prompt is not None and prompt_matrix is not None:
        prompt_matrix = jnp.where(chunk.of_prompt[..., None, None], new_matrix, prompt_matrix)
    return (new_matrix, prompt_matrix), (written, _matmul(chunk.queries, matrix))


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return einsum("...ij,...jk->...ik", a, b)


def _unit_triangular_inverse(x: jax.Array) -> jax.Array:
    """Inverts the identity plus the part of `x` below its diagonal, by joining ever larger diagonal blocks.

    It needs only matrix products, which can be sharded. A triangular solver's kernel cannot.
    """
    index = jnp.arange(x.shape[-1])
    inverse = jnp.broadcast_to(jnp.eye(x.shape[-1]), x.shape)
    for level in range((x.shape[-1] - 1).bit_length()):
        block = index >> level
        corner = jnp.where((block[:, None] == block + 1) & (block % 2 == 0), x, 0)  # below each pair of blocks
        inverse -= _matmul(_matmul(inverse, corner), inverse)
    return inverse
