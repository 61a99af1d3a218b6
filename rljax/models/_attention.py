"""Causal attention: a plain form for any device, and fused kernels for accelerators.

Queries are [B, Q, H, D] and already scaled; keys and values are [B, L, KV, D], and key `j` is at position `j`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rljax import mesh
from rljax.models._product import einsum

HIDDEN = -1e30  # not -inf, which would make NaN of a query that sees nothing
KEPT = "attention"  # names what is worth keeping for the backward pass
_CACHED_SCORES = 1 << 20
TILE = 128  # the fused kernels take lengths that are a multiple of this


def visible(query_positions: jax.Array, key_positions: jax.Array, window: int | None) -> jax.Array:
    distance = query_positions - key_positions
    return (distance >= 0) if window is None else (distance >= 0) & (distance < window)


def masked(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array, window: int | None) -> jax.Array:
    """Attention for queries at any `positions` [B, Q]. It holds all the scores at once."""
    batch, queries, heads, dim = q.shape
    kv_heads = k.shape[2]
    # The heads that share a key become further rows of one matrix product.
    q = q.reshape(batch, queries, kv_heads, -1, dim).transpose(0, 2, 1, 3, 4).reshape(batch, kv_heads, -1, dim)
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    out = _attend(window, q, k, v, jnp.repeat(positions, heads // kv_heads, axis=1))
    return out.reshape(batch, kv_heads, queries, -1, dim).transpose(0, 2, 1, 3, 4).reshape(batch, queries, heads, dim)


def _scores(window: int | None, q: jax.Array, k: jax.Array, positions: jax.Array) -> jax.Array:
    seen = visible(positions[:, None, :, None], jnp.arange(k.shape[2]), window)
    return jnp.where(seen, einsum("bkqd,bkld->bkql", q, k, jnp.float32), HIDDEN)


def _in_pieces(fn: Callable[..., Any], q: jax.Array, k: jax.Array, *rest: jax.Array) -> Any:
    """Calls `fn` on a few rows at a time where that keeps the scores in a CPU's cache."""
    most = max(_CACHED_SCORES // (q[0, ..., 0].size * k.shape[2]), 1)
    if mesh.platform() != "cpu" or jax.sharding.get_abstract_mesh().size > 1 or len(q) <= 2 * most:
        return fn(q, k, *rest)
    size = next(n for n in range(most, 0, -1) if len(q) % n == 0)
    results = jax.lax.map(lambda xs: fn(*xs), [x.reshape(-1, size, *x.shape[1:]) for x in (q, k, *rest)])
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)


def _forward(window: int | None, *inputs: jax.Array) -> tuple[jax.Array, Any]:
    def forward(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = _scores(window, q, k, positions)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        out = einsum("bkql,bkld->bkqd", weights.astype(v.dtype), v, jnp.float32) / total
        return out.astype(v.dtype), peak + jnp.log(total)

    out, normaliser = (checkpoint_name(x, KEPT) for x in _in_pieces(forward, *inputs))
    return out, (*inputs, out, normaliser)


def _backward(window: int | None, saved: Any, d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    """FlashAttention's rule, which goes over the scores far fewer times than differentiating the softmax does."""

    def backward(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        q, k, v, positions, out, normaliser, d_out = arrays
        weights = jnp.exp(_scores(window, q, k, positions) - normaliser)
        mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
        d_scores = (weights * (einsum("bkqd,bkld->bkql", d_out, v, jnp.float32) - mean)).astype(q.dtype)
        d_values = einsum("bkql,bkqd->bkld", weights.astype(v.dtype), d_out)
        return einsum("bkql,bkld->bkqd", d_scores, k), einsum("bkql,bkqd->bkld", d_scores, q), d_values

    return *_in_pieces(backward, *saved, d_out), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(window: int | None, q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
    return _forward(window, q, k, v, positions)[0]


_attend.defvjp(_forward, _backward)


def recent_gpu() -> bool:
    """Whether the program is for an NVIDIA GPU that the fused kernels run on: Ampere or later."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", "0"))
    return mesh.platform() == "gpu" and capability[0].isdigit() and float(capability) >= 8


def has_kernel(dtype: Any, head_dim: int) -> bool:
    """Whether the device has a fused kernel for such heads."""
    if recent_gpu():
        return dtype == jnp.bfloat16 and head_dim % 8 == 0 and head_dim <= 128
    return mesh.platform() == "tpu" and head_dim % 64 == 0


def causal(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None, lengths: jax.Array | None = None) -> jax.Array:
    """Attention over whole rows. Outputs beyond `lengths` [B] mean nothing, so a kernel may skip them."""
    batch, length = q.shape[:2]
    if not has_kernel(q.dtype, q.shape[-1]):
        return masked(q, k, v, jnp.broadcast_to(jnp.arange(length), (batch, length)), window)
    kernel = functools.partial(
        _cudnn if mesh.platform() == "gpu" else _splash, window=window if window and window < length else None
    )
    q, k, v = (jnp.pad(x, ((0, 0), (0, -length % TILE), (0, 0), (0, 0))) for x in (q, k, v))
    lengths = jnp.full(batch, length) if lengths is None else lengths
    devices = jax.sharding.get_abstract_mesh()
    if not devices.empty and devices.size > 1:
        # A kernel is opaque to the compiler, so each device is handed its own rows and heads.
        tp = devices.shape["tp"]
        if k.shape[2] % tp and q.shape[2] % tp == 0:
            k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
        heads = mesh.spec(devices, k.shape, (mesh.LANES, None, "tp"))
        specs = (heads, heads, heads, jax.P(heads[0]))
        kernel = jax.shard_map(kernel, in_specs=specs, out_specs=heads, check_vma=False)  # type: ignore[assignment]
    return kernel(q, k, v, lengths)[:, :length]


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, window: int | None) -> jax.Array:
    lengths = jnp.maximum(lengths, 1).astype(jnp.int32)
    # The kernel leaves what it skips unwritten, in both directions. Masking on each side keeps that out.
    real = (jnp.arange(q.shape[1]) < lengths[:, None])[..., None, None]
    out = jax.nn.dot_product_attention(
        *(jnp.where(real, x, 0) for x in (q, k, v)),
        scale=1.0,
        is_causal=True,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        local_window_size=(window - 1, 0) if window else None,
        implementation="cudnn",
    )
    return jnp.where(real, out, 0)


def _splash(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, window: int | None, interpret: bool = False
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    shape = (q.shape[1],) * 2
    mask = splash.LocalMask(shape, (window - 1, 0), offset=0) if window else splash.CausalMask(shape)
    size = next(size for size in (512, 256, TILE) if shape[0] % size == 0)
    sizes = dict.fromkeys(("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), size)
    with jax.ensure_compile_time_eval():  # the kernel is cached, so its tables must not belong to one trace
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * q.shape[2]),
            block_sizes=splash.BlockSizes(**sizes),  # type: ignore[arg-type]
            interpret=interpret,
        )
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)
