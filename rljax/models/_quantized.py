"""Frozen matrices in 8 or 4 bits: integers, and a step size (a scale) for each group of 32 inputs."""

import functools
import math

import jax
import jax.numpy as jnp
import qwix
from jax.typing import DTypeLike

# Two 4-bit numbers share a byte, so that they take half a byte each on every device and in every file format.
STORED = {"int8": jnp.int8, "int4": jnp.uint8}
_GROUP_SIZE = 32


def shapes(shape: tuple[int, ...], dtype: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shapes of the stored integers and of the steps, for a matrix [..., out, in]."""
    *leading, inputs = shape
    columns = inputs // 2 if dtype == "int4" else inputs
    groups = inputs // math.gcd(inputs, _GROUP_SIZE)
    return (*leading, columns), (*leading, groups)


def quantize(matrix: jax.Array, dtype: str, step_dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Rounds a matrix [..., out, in] to "int8" or "int4". Returns the stored integers and the steps."""
    input_axis = matrix.ndim - 1
    quantized = qwix.quantize(
        matrix.astype(jnp.float32),
        jnp.dtype(dtype),
        channelwise_axes=range(input_axis),
        tiled_axes={input_axis: math.gcd(matrix.shape[input_axis], _GROUP_SIZE)},
    )
    values = quantized.qvalue.astype(jnp.int8)
    if dtype == "int4":  # even columns go into the low half of a byte, and odd ones into the high half
        values = ((values[..., ::2] & 15) | (values[..., 1::2] << 4)).view(jnp.uint8)
    return values, quantized.scale.astype(step_dtype)


@functools.partial(jax.jit, inline=True)  # an export calls it outside any program, once for each shape
def dequantize(values: jax.Array, steps: jax.Array) -> jax.Array:
    """Returns the matrix that `quantize` rounded, in the type of the steps."""
    if values.dtype == jnp.uint8:  # each half is moved to the top of the byte and down again, which extends its sign
        pairs = (values.view(jnp.int8)[..., None] << jnp.array([4, 0], jnp.int8)) >> 4
        values = jax.lax.collapse(pairs, -2)
    return qwix.dequantize(qwix.QArray(values, steps))
