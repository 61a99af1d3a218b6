"""A model's weights as a flat dict of arrays: the form that is sharded, optimised and checkpointed."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from rljax import mesh as meshes
from rljax.models import _quantized
from rljax.models.decoder import Decoder

Weights = dict[str, Any]


def _params(model: Decoder) -> dict[str, nnx.Param]:
    found = jax.tree.leaves_with_path(model, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): param for path, param in found}


def weights_of(model: Decoder) -> Weights:
    return dict(zip(_params(model), jax.tree.leaves(model), strict=True))


def filled(model: Decoder, weights: Weights) -> Decoder:
    """A model like `model` that holds `weights`."""
    return jax.tree.unflatten(jax.tree.structure(model), [weights[name] for name in _params(model)])


def is_adapter(name: str) -> bool:
    return name.endswith(("/lora_a", "/lora_b"))


def is_plain(name: str) -> bool:
    """Whether a model without adapters or quantisation has this weight too."""
    return not is_adapter(name) and not name.endswith("/steps")


def is_trained(model: Decoder, name: str) -> bool:
    if name.endswith("layer_scalar"):  # transformers does not train it either
        return False
    return not model.lora_rank or is_adapter(name) or (name == "head" and model.architecture.labels > 0)


def _steps(name: str) -> str:
    return f"{name.removesuffix('weight')}steps"


def merged(model: Decoder, weights: Weights, name: str) -> jax.Array:
    """One weight in float32, with its adapter added in, if `weights` has that."""
    value = jnp.asarray(weights[name])
    stem = name.removesuffix("weight")
    value = _quantized.dequantize(value, weights[_steps(name)]) if _steps(name) in weights else value
    value = value.astype(jnp.float32)
    if f"{stem}lora_a" not in weights:
        return value
    return value + model.lora_scale * jnp.matmul(
        weights[f"{stem}lora_b"], weights[f"{stem}lora_a"], precision="highest"
    )


def layout(model: Decoder, mesh: Mesh | None, frozen: bool = False, fsdp: meshes.Axis = "fsdp") -> Weights:
    """Each weight's shape, type and sharding. Trained weights are float32; frozen matrices are in the compute type.

    `fsdp` is the mesh axis, or axes, to use where a weight names "fsdp".
    """

    def sharding(param: nnx.Param) -> NamedSharding | None:
        axes = [fsdp if axis == "fsdp" else axis for axis in param.axes]
        return NamedSharding(mesh, meshes.spec(mesh, param.shape, axes)) if mesh else None

    return {
        name: jax.ShapeDtypeStruct(
            param.shape,
            param.stored or (jnp.float32 if is_trained(model, name) and not frozen else model.dtype),
            sharding=sharding(param),
        )
        for name, param in _params(model).items()
    }


def build(model: Decoder, mesh: Mesh | None, make: Callable[[str, jax.ShapeDtypeStruct], jax.Array]) -> Weights:
    """The weights that `make(name, like)` gives. Each is quantised as it comes, so all never exist unquantised."""
    likes = layout(model, mesh)
    found = Weights()
    for name, like in likes.items():
        if steps := likes.get(_steps(name)):
            inputs = like.shape[-1] * (2 if model.frozen_dtype == "int4" else 1)
            whole = make(name, like.update(shape=(*like.shape[:-1], inputs), dtype=model.dtype))
            pair = _quantize(whole, model.frozen_dtype, steps.dtype)
            found[name], found[_steps(name)] = jax.device_put(pair, (like.sharding, steps.sharding))
        elif not name.endswith("/steps"):
            found[name] = make(name, like)
    return {name: found[name] for name in likes}


_quantize = jax.jit(_quantized.quantize, static_argnums=(1, 2))


def place(like: Any, read: Callable[[tuple[slice, ...]], np.ndarray]) -> jax.Array:
    """Builds one weight from only the slices that this process's devices hold."""

    def shard(index: Any) -> np.ndarray:
        return read(tuple(slice(*part.indices(n)[:2]) for part, n in zip(index, like.shape, strict=True))).astype(
            like.dtype, copy=False
        )

    if like.sharding is None:
        return jnp.asarray(shard((slice(None),) * like.ndim))
    return jax.make_array_from_callback(like.shape, like.sharding, shard)


def initial(model: Decoder, name: str, like: jax.ShapeDtypeStruct, seed: int) -> jax.Array:
    """A fresh value for a weight that no checkpoint supplies. It does not depend on the mesh."""
    if (value := _params(model)[name].start) is not None:
        return place(like, np.broadcast_to(np.float32(value), like.shape).__getitem__)
    # Adapters get the variance of PEFT's uniform start; other matrices keep the scale of their input.
    std = like.shape[-1] ** -0.5 * (3**-0.5 if is_adapter(name) else 0.2 if name in ("embedding", "head") else 1)

    def draw(seed: int, stream: int) -> jax.Array:
        return (std * jax.random.normal(jax.random.fold_in(jax.random.key(seed), stream), like.shape)).astype(
            like.dtype
        )

    if like.size < 1 << 20:  # not worth a compilation
        values = std * np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(like.shape)
        return place(like, values.__getitem__)
    return jax.jit(draw, out_shardings=like.sharding)(seed, zlib.crc32(name.encode()) >> 1)
