"""Projections with LoRA, and norms.

Modules are built hollow: a parameter starts as a shape, with the mesh axes that it is split on. `_weights.py` fills
them. `lead` is the leading shape of a stack of layers, or () outside one.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from rljax import mesh
from rljax.models import _quantized
from rljax.models.architecture import Architecture
from rljax.models.product import einsum, project

Shape = tuple[int, ...]


def param(
    lead: Shape, shape: Shape, axes: tuple[mesh.Axis, ...], stored: Any = None, start: float | None = None
) -> nnx.Param:
    """It is always kept in the type `stored`, if given. From scratch it is `start` throughout, or else random."""
    value: Any = jax.ShapeDtypeStruct(lead + shape, jnp.float32)
    return nnx.Param(value, axes=(None,) * len(lead) + axes, stored=stored, start=start)


def exact(lead: Shape, size: int, start: float) -> nnx.Param:
    """A vector that stays in float32."""
    return param(lead, (size,), (None,), jnp.float32, start)


class Linear(nnx.Module):
    """A projection, stored [out, in] as in Hugging Face checkpoints, with an optional low-rank adapter."""

    def __init__(self, lead: Shape, shape: Shape, axes: tuple[str, str], bias: bool):
        self.weight = param(lead, shape, axes)
        self.bias = param(lead, shape[:1], (None,), start=0.0) if bias else nnx.data(None)
        self.lora_a = nnx.data(None)
        self.lora_b = nnx.data(None)
        self.steps = nnx.data(None)
        self.lora_scale = 1.0

    def adapt(self, rank: int, scale: float) -> None:
        (count, outputs, inputs) = self.weight.shape
        axes = self.weight.axes
        self.lora_a = param((count,), (rank, inputs), (None, axes[2]))
        self.lora_b = param((count,), (outputs, rank), (axes[1], None), start=0.0)
        self.lora_scale = scale

    def narrow(self, dtype: str) -> None:
        """Stores the weight as `dtype`. After `adapt`, which reads its shape."""
        shape = self.weight.shape
        axes = self.weight.axes
        if dtype not in _quantized.STORED:
            self.weight = param((), shape, axes, jnp.dtype(dtype))
        elif shape[-1] % 2 == 0:
            values, steps = _quantized.shapes(shape, dtype)
            self.weight = param((), values, axes, _quantized.STORED[dtype])
            self.steps = param((), steps, axes)

    def matrix(self, index: Any = ...) -> jax.Array:
        weight = self.weight[...][index]
        return weight if self.steps is None else _quantized.dequantize(weight, self.steps[...][index])

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.finish(x, project(x, self.matrix()))

    def finish(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Adds the bias and the adapter to `y`, the product of `x` and the weight."""
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        if self.lora_a is not None:
            # With a batch axis, the backward pass does not keep this product. It is as large as `y`, and cheap.
            low = project(x, self.lora_a[...])
            up = self.lora_b[...].astype(x.dtype)
            y += self.lora_scale * einsum("b...r,bor->b...o", low[None], up[None])[0]
        return y


class Parallel(nnx.Module):
    """Projections of one input. They are stored apart, and can be joined into one product for decoding."""

    def __init__(self, **parts: Linear):
        self.names = tuple(parts)
        self.sizes = tuple(part.weight.shape[-2] for part in parts.values())
        self.joined = nnx.data(None)
        for name, part in parts.items():
            setattr(self, name, part)

    def join(self) -> None:
        parts = [getattr(self, name) for name in self.names]
        if parts[0].steps is not None:
            return
        self.joined = parts[0].weight.replace(jnp.concatenate([part.weight[...] for part in parts], axis=-2))
        for part in parts:
            part.weight = nnx.data(None)

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        parts = [getattr(self, name) for name in self.names]
        if self.joined is None:
            return [part(x) for part in parts]
        products = jnp.split(project(x, self.joined[...]), list(itertools.accumulate(self.sizes))[:-1], axis=-1)
        return [part.finish(x, y) for part, y in zip(parts, products, strict=True)]


class Norm(nnx.Module):
    """RMSNorm, or GPT-2's LayerNorm, computed in float32."""

    def __init__(self, lead: Shape, width: int, architecture: Architecture):
        self.offset = architecture.norm_offset
        self.eps = architecture.norm_eps
        self.scale = exact(lead, width, 1 - self.offset)
        self.bias = exact(lead, width, 0.0) if architecture.gpt2 else nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(-1, keepdims=True)
        y = normalised(y, self.eps) * (self.offset + self.scale[...].astype(jnp.float32))
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def normalised(x: jax.Array, eps: float) -> jax.Array:
    """In float32, with a root mean square of 1."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
