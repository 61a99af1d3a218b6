"""Matrix products."""

from typing import Any

import jax
import jax.numpy as jnp

from rljax import mesh

_FEW_ROWS = 64


def einsum(spec: str, a: jax.Array, b: jax.Array, out_dtype: Any = None) -> jax.Array:
    """Float32 means float32: by default an accelerator would round the operands to 11 bits or fewer."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=out_dtype)


def project(x: jax.Array, weight: jax.Array, out_dtype: Any = None) -> jax.Array:
    """`x @ weight.T` in the type of `x`, for a weight of shape [out, in]."""
    rows = x.reshape(-1, x.shape[-1])
    weight = weight.astype(x.dtype)
    if mesh.platform() == "cpu" and len(rows) <= _FEW_ROWS:
        if x.dtype != jnp.float32:
            # A CPU widens each weight first. Made to wait for its input, it does not widen all layers' at once.
            weight = jnp.where(jnp.abs(rows[0, 0]) < 0, 0, weight)
        # With few rows the CPU kernel is faster when the weight is on the left. The barrier keeps it there.
        y = jax.lax.optimization_barrier(einsum("oi,ni->on", weight, rows, out_dtype)).T
    else:
        y = einsum("ni,oi->no", rows, weight) if out_dtype in (None, x.dtype) else _widening(rows, weight)
    return y.reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _widening(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """A float32 product of narrower operands."""
    return einsum("ni,oi->no", rows, weight, jnp.float32)


# Its derivative stays narrow. Otherwise both products of the backward pass would run in float32, at half the speed.
_widening.defjvps(
    lambda d_rows, _, rows, weight: einsum("ni,oi->no", d_rows, weight).astype(jnp.float32),
    lambda d_weight, _, rows, weight: einsum("ni,oi->no", rows, d_weight).astype(jnp.float32),
)
