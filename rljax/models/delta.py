"""The gated delta net (Yang et al. 2024, arXiv:2412.06464): linear attention, with a state of fixed size for a cache.

For each token, a head's matrix S decays, what it holds under the key moves towards the value, and the query reads it:

    S <- exp(decay) S;    S <- S + write k (v - k S);    output = q S

Tokens are taken a chunk at a time, so that only one small update for each chunk is sequential.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from rljax import mesh
from rljax.models._layers import Linear, Norm, Shape, exact, param
from rljax.models.architecture import Architecture, Recurrence
from rljax.models.blocked import take
from rljax.models.product import einsum

CHUNK = 64
GOES_ON, FROM_NOTHING, FROM_PROMPT = range(3)


class State(NamedTuple):
    matrix: jax.Array  # [B, heads, key_dim, value_dim], float32
    tail: jax.Array  # [B, taps - 1, channels] the last inputs of the convolution


class Chunks(NamedTuple):
    """The order in which a stream [D, N] is read: a prompt, then each context that follows it. N means "nothing"."""

    earlier: Any  # [D, N] the token before each
    tokens: Any  # [D, chunks, length] into N
    places: Any  # [D, N] the inverse of `tokens`
    starts: Any  # [D, chunks] the state that each begins with
    of_prompt: Any  # [D, chunks]


def in_chunks(spans: Sequence[tuple[np.ndarray, np.ndarray | None]], total: int, count: int, length: int) -> Chunks:
    """One lane's. A span is the places of a prompt with None, or those of a context with its prompt's."""
    tokens = np.full(count * length, total)
    starts = np.full(count, GOES_ON)
    of_prompt = np.zeros(count, bool)
    earlier = np.full(total, total)
    places = np.full(total, count * length)
    first = 0
    for own, prompt in (span for span in spans if len(span[0])):
        before = own[:0] if prompt is None else prompt[-1:]
        end = first - -len(own) // length
        earlier[own] = [*(before if len(before) else [total]), *own[:-1]]
        places[own] = first * length + np.arange(len(own))
        tokens[places[own]] = own
        starts[first] = FROM_PROMPT if len(before) else FROM_NOTHING
        of_prompt[first:end] = prompt is None
        first = end
    return Chunks(earlier, tokens.reshape(count, length), places, starts, of_prompt)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    mixed: jax.Array  # [B, T, channels] queries, keys and values, before the convolution
    decay: jax.Array  # [B, T, heads]
    write: jax.Array  # [B, T, heads]
    taps: jax.Array  # [channels, taps]
    sizes: Recurrence = dataclasses.field(metadata={"static": True})


# (a layer's inputs, its cache) -> (output [B, T, heads, value_dim], its new cache). The caller knows what follows what.
Recur = Callable[[Inputs, Any], tuple[jax.Array, Any]]


class DeltaNet(nnx.Module):
    def __init__(self, lead: Shape, architecture: Architecture, sizes: Recurrence):
        width = architecture.width
        values = sizes.channels[2]
        heads = sizes.value_heads
        self.sizes = sizes
        self.mixed, self.gate, self.write, self.forget = (
            Linear(lead, (size, width), ("tp", "fsdp"), False) for size in (sum(sizes.channels), values, heads, heads)
        )
        self.forget_bias = exact(lead, heads, -2.0)
        self.log_rate = exact(lead, heads, 0.0)
        self.taps = param(lead, (sum(sizes.channels), 1, sizes.taps), (None, None, None), stored=jnp.float32)
        self.norm = Norm(lead, sizes.value_dim, dataclasses.replace(architecture, norm_offset=0.0))
        self.out = Linear(lead, (width, values), ("fsdp", "tp"), False)

    def __call__(self, x: jax.Array, recur: Recur, cache: Any) -> tuple[jax.Array, Any]:
        forget, write, gate = (linear(x).astype(jnp.float32) for linear in (self.forget, self.write, self.gate))
        decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(forget + self.forget_bias[...])
        y, cache = recur(Inputs(self.mixed(x), decay, jax.nn.sigmoid(write), self.taps[...][:, 0], self.sizes), cache)
        return self.out((self.norm(y).reshape(gate.shape) * jax.nn.silu(gate)).astype(x.dtype)), cache


def over_rows(inputs: Inputs, state: State | None = None, counts: jax.Array | None = None) -> tuple[jax.Array, State]:
    """Reads rows [B, T] on from `state`. The state that it gives is that after the first `counts` [B] of each."""
    (rows, length, channels) = inputs.mixed.shape
    s = inputs.sizes
    state = state or State(_nothing(rows, s), jnp.zeros((rows, s.taps - 1, channels), inputs.mixed.dtype))
    counts = jnp.full(rows, length) if counts is None else counts
    joined = jnp.concatenate([state.tail, inputs.mixed], axis=1)
    size = min(CHUNK, length)
    mixed = functools.reduce(jnp.add, (joined[:, i : i + length] * inputs.taps[:, i] for i in range(s.taps)))
    real = (jnp.arange(length) < counts[:, None])[..., None]
    parts = (
        jnp.pad(x * real, ((0, 0), (0, -length % size), (0, 0))).reshape(rows, -1, size, x.shape[-1])
        for x in (mixed, inputs.decay, inputs.write)
    )
    out, matrix = _delta_rule(*parts, sizes=s, matrix=state.matrix)
    return out[:, :length], State(matrix, take(joined, counts[:, None] + jnp.arange(s.taps - 1)))


def over_stream(inputs: Inputs, chunks: Chunks) -> jax.Array:
    """Reads a stream in which a prompt stands once. Its last state, and so its gradient, serves all that follow it."""
    shifted = itertools.accumulate([chunks.earlier] * (inputs.sizes.taps - 1), take, initial=inputs.mixed)
    mixed = sum(x * inputs.taps[:, -1 - i] for i, x in enumerate(shifted))
    parts = (take(x, chunks.tokens) for x in (mixed, inputs.decay, inputs.write))  # type: ignore[arg-type]
    out, _ = _delta_rule(*parts, sizes=inputs.sizes, matrix=_nothing(len(inputs.mixed), inputs.sizes), chunks=chunks)
    return take(out, chunks.places)


def _nothing(rows: int, sizes: Recurrence) -> jax.Array:
    return jnp.zeros((rows, sizes.value_heads, sizes.key_dim, sizes.value_dim), jnp.float32)


def _delta_rule(
    *parts: jax.Array, sizes: Recurrence, matrix: jax.Array, chunks: Chunks | None = None
) -> tuple[jax.Array, jax.Array]:
    """Outputs [B, chunks * length, heads, value_dim] and the last matrix, from inputs [B, chunks, length, ...].

    A token whose inputs are all zero changes nothing.
    """
    mixed, decay, write = parts
    q, k, v = jnp.split(jax.nn.silu(mixed), list(itertools.accumulate(sizes.channels[:2])), axis=-1)

    def by_head(x: jax.Array, heads: int) -> jax.Array:  # [B, heads, chunks, length, D]
        x = jnp.repeat(x.reshape(*x.shape[:3], heads, -1), sizes.value_heads // heads, axis=3)
        return mesh.constrain(jnp.moveaxis(x, 3, 1), mesh.LANES, "tp")

    q, k = (by_head(x, sizes.key_heads) for x in (q, k))
    q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    v, decay, write = (by_head(x, sizes.value_heads) for x in (v, decay.cumsum(2), write))
    # What is left at token i of what token j wrote. Masked before the exponential, which would overflow.
    left = jnp.exp(jnp.where(jnp.tri(k.shape[-2], dtype=bool), decay - decay.mT, -jnp.inf))
    solve = _inverse(write * left * _times(k, k.mT))
    fresh = _times(solve, write * v)
    recall = _times(solve, write * k * jnp.exp(decay))
    last = decay[..., -1:, :]

    def step(carry: Any, chunk: Any) -> tuple[Any, Any]:
        (matrix, prompt) = carry
        (fresh, recall, queries, keys, kept, *flags) = chunk
        if flags:
            start, of_prompt = (x[..., None, None] for x in flags)
            matrix = jnp.where(start == GOES_ON, matrix, jnp.where(start == FROM_PROMPT, prompt, 0))
        written = fresh - _times(recall, matrix)
        after = kept * matrix + _times(keys.mT, written)
        return (after, jnp.where(of_prompt, after, prompt) if flags else None), (written, _times(queries, matrix))

    flags = [chunks.starts[:, None], chunks.of_prompt[:, None]] if chunks else []
    each = [fresh, recall, q * jnp.exp(decay), k * jnp.exp(last - decay), jnp.exp(last), *flags]
    first = matrix, matrix if chunks else None
    (matrix, _), found = jax.lax.scan(step, first, [jnp.moveaxis(x, 2, 0) for x in each])
    written, recalled = (jnp.moveaxis(x, 0, 2) for x in found)
    out = (recalled + _times(left * _times(q, k.mT), written)) * sizes.key_dim**-0.5
    return jax.lax.collapse(jnp.moveaxis(out, 1, 3), 1, 3), matrix


def _times(a: jax.Array, b: jax.Array) -> jax.Array:
    return einsum("...ij,...jk->...ik", a, b)


def _inverse(x: jax.Array) -> jax.Array:
    """Of the identity plus what lies below the diagonal of `x`, by joining ever larger blocks.

    It takes only products, which split over a mesh as a triangular solver's kernel does not.
    """
    index = jnp.arange(x.shape[-1])
    inverse = jnp.broadcast_to(jnp.eye(x.shape[-1]), x.shape)
    for level in range((x.shape[-1] - 1).bit_length()):
        block = index >> level
        corner = jnp.where((block[:, None] == block + 1) & (block % 2 == 0), x, 0)
        inverse -= _times(_times(inverse, corner), inverse)
    return inverse
