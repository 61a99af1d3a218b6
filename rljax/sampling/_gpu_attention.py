"""`_cache.attend` as one GPU kernel, which reads each row's cache only as far as it is written, and no dead row's."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from rljax.models.blocked import HIDDEN
from rljax.sampling._cache import CHUNK, Cache, Seating, append

_SPAN = 1024  # keys for one program: a long row is shared among several, or the last few rows would idle the GPU


def suits(q: jax.Array, own: Cache) -> bool:
    return q.dtype == jnp.bfloat16 and q.shape[-1] in (64, 128, 256) and own.keys.shape[-2] % CHUNK == 0


def attend(
    q: jax.Array,
    new: Cache,
    prompt: Cache,
    own: Cache,
    seating: Seating,
    window: int | None,
    sinks: Any = None,
    interpret: bool = False,
) -> tuple[jax.Array, Cache]:
    own = append(own, new, seating)
    slots, heads, dim = q.shape
    kv_heads, length = own.keys.shape[1:3]
    spans = math.ceil(max(length, prompt.keys.shape[2]) / _SPAN)
    asked = seating.row // seating.slot.shape[1]
    rows = jnp.stack([asked, seating.cached[asked] * seating.live, (seating.written + 1) * seating.live])
    shape = (slots, spans, heads)
    out, log_weight = pl.pallas_call(
        functools.partial(_kernel, window=window),
        grid=(slots, kv_heads, spans),
        out_shape=[
            jax.ShapeDtypeStruct((*shape, dim), q.dtype if spans == 1 else jnp.float32),
            jax.ShapeDtypeStruct(shape, jnp.float32),
        ],
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name="decode_attention",
    )(rows, q, *prompt, *own)
    out = out[:, 0] if spans == 1 else (out * jax.nn.softmax(log_weight, axis=1)[..., None]).sum(1)
    if sinks is not None:  # the keys keep only the share that the sink leaves them
        out = out * jax.nn.sigmoid(jax.nn.logsumexp(log_weight, axis=1) - sinks)[..., None]
    return out.astype(q.dtype), own


def _kernel(rows: Any, queries: Any, *refs: Any, window: int | None) -> None:
    prompt = refs[:2]
    own = refs[2:4]
    (out, log_weight) = refs[4:]
    slot, head, span = (pl.program_id(axis) for axis in range(3))
    asked, cached, written = (rows[i, slot] for i in range(3))
    sharing = queries.shape[1] // own[0].shape[1]
    height = max(pl.next_power_of_2(sharing), 16)  # the least that the matrix unit takes
    heads = pl.ds(head * sharing, height)
    real = jnp.arange(height) < sharing
    q = triton.load(queries.at[slot, heads, :], mask=real[:, None], other=0.0)

    def read(cache: Any, index: jax.Array, count: jax.Array, after: Any, carry: Any) -> Any:
        """Adds this span's share of `count` keys, which `after` further keys follow."""

        def add_block(i: jax.Array, carry: Any) -> Any:
            total, peak, weight = carry
            keys, values = (x[index, head, pl.ds(i * CHUNK, CHUNK), :] for x in cache)
            places = i * CHUNK + jnp.arange(CHUNK)
            seen = places < count
            if window is not None:
                seen &= places >= count + after - window
            scores = jnp.where(seen[None], triton.dot(q, keys, trans_b=True), HIDDEN)
            new_peak = jnp.maximum(peak, scores.max(1))
            weights = jnp.exp(scores - new_peak[:, None])
            fade = jnp.exp(peak - new_peak)
            total = fade[:, None] * total + triton.dot(weights.astype(q.dtype), values)
            return total, new_peak, fade * weight + weights.sum(1)

        end = pl.cdiv(jnp.minimum(count, (span + 1) * _SPAN), CHUNK)
        return jax.lax.fori_loop(span * (_SPAN // CHUNK), end, add_block, carry)

    carry = jnp.zeros(q.shape, jnp.float32), jnp.full(height, HIDDEN, jnp.float32), jnp.zeros(height, jnp.float32)
    total, peak, weight = read(own, slot, written, 0, read(prompt, asked, cached, written, carry))
    weight = jnp.maximum(weight, 1.0)  # it is at least 1 wherever a key was read
    triton.store(out.at[slot, span, heads, :], (total / weight[:, None]).astype(out.dtype), mask=real[:, None])
    triton.store(log_weight.at[slot, span, heads], peak + jnp.log(weight), mask=real)
