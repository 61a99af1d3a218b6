"""Projections with LoRA, norms and the rotary embedding.

Modules are built hollow: a parameter starts as a shape, with the mesh axes that it is split on. `_weights.py` fills
them. `lead` is the leading shape of a stack of layers, or () outside one.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from rljax import mesh
from rljax.models._architecture import Architecture
from rljax.models._product import project

Shape = tuple[int, ...]


def param(lead: Shape, shape: Shape, axes: tuple[mesh.Axis, ...], kind: Any = nnx.Param) -> nnx.Param:
    return kind(jax.ShapeDtypeStruct(lead + shape, jnp.float32), axes=(None,) * len(lead) + axes)


class Linear(nnx.Module):
    """A projection, stored [out, in] as in Hugging Face checkpoints, with an optional low-rank adapter."""

    def __init__(self, lead: Shape, shape: Shape, axes: tuple[str, str], bias: bool, rank: int, scale: float):
        self.weight = param(lead, shape, axes)
        self.bias = param(lead, shape[:1], (None,)) if bias else nnx.data(None)
        self.lora_a = param(lead, (rank, shape[1]), (None, axes[1]), nnx.LoRAParam) if rank else nnx.data(None)
        self.lora_b = param(lead, (shape[0], rank), (axes[0], None), nnx.LoRAParam) if rank else nnx.data(None)
        self.lora_scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.finish(x, project(x, self.weight[...]))

    def finish(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Adds the bias and the adapter to `y`, the product of `x` and the weight."""
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        if self.lora_a is not None:
            y += self.lora_scale * project(project(x, self.lora_a[...]), self.lora_b[...])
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
    """RMSNorm, or GPT-2's LayerNorm, computed in float32. Gemma stores its scale less one."""

    def __init__(self, lead: Shape, width: int, architecture: Architecture):
        self.scale = param(lead, (width,), (None,))
        self.bias = param(lead, (width,), (None,)) if architecture.gpt2 else nnx.data(None)
        self.offset = float(architecture.gemma)
        self.eps = architecture.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps)
        y *= self.offset + self.scale[...].astype(jnp.float32)
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def rotation(positions: jax.Array, frequencies: tuple[float, ...]) -> tuple[jax.Array, jax.Array] | None:
    """Cosines and sines [B, T, 1, D/2] for positions [B, T]; None for a model without rotary embeddings."""
    if not frequencies:
        return None
    angles = positions[..., None, None].astype(jnp.float32) * jnp.asarray(frequencies, jnp.float32)
    # Without the barrier the compiler would work them out again inside every layer.
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


def rotate(x: jax.Array, turn: tuple[jax.Array, jax.Array] | None, scale: float = 1.0) -> jax.Array:
    """Rotates and scales heads [B, T, H, D], rounding once."""
    y = x.astype(jnp.float32) * scale
    if turn is not None:
        (cos, sin), (first, second) = turn, jnp.split(y, 2, axis=-1)
        y = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return y.astype(x.dtype)
