"""A model's weights as a flat dict of arrays: the form that is sharded, optimised and checkpointed."""

import dataclasses
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from rljax import mesh as meshes
from rljax.errors import require
from rljax.models import _quantized
from rljax.models.decoder import ENCODER, Decoder, is_adapter
from rljax.models.denoisers.denoiser import Denoiser
from rljax.models.flax_model import FlaxModel, LanguageModel
from rljax.optimizers import Stack

Weights = dict[str, jax.Array]  # by name, which is a path joined with "/"
Layout = dict[str, jax.ShapeDtypeStruct]  # the shape, type and sharding of each
Leaf = TypeVar("Leaf", jax.Array, jax.ShapeDtypeStruct)  # of either
Model = TypeVar("Model", bound=LanguageModel)

_LARGE = 1 << 12  # a user's array with fewer elements is not worth splitting
# The last parts of the names of the decoder's projections, which are stored [out, in] as in Hugging Face checkpoints.
_OUT_BY_IN = ("weight", "lora_a", "lora_b", "head", "projection", "router", "mlp_share")
_OF_EACH_EXPERT = ("experts/gate/", "experts/up/", "experts/down/")
_STACK_IN_ENCODER = re.compile(r"(.*/(?:layers|early_mergers))/(.*)")


def _params(model: Decoder) -> dict[str, nnx.Param]:
    found = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): param for path, param in found}


def _names(model: LanguageModel) -> list[str]:
    """The names of a model's weights, in the order of its leaves."""
    return sorted(model.weights) if isinstance(model, FlaxModel) else list(_params(model))


def weights_of(model: LanguageModel) -> Weights:
    """All of a model's weights, by name."""
    return dict(zip(_names(model), jax.tree.leaves(model), strict=True))


def filled(model: Model, weights: Mapping[str, jax.Array | jax.ShapeDtypeStruct]) -> Model:
    """A model like `model` that holds `weights`. Given a layout, it is an abstract model: shapes, and no arrays."""
    return jax.tree.unflatten(jax.tree.structure(model), [weights[name] for name in _names(model)])


def is_plain(name: str) -> bool:
    """Whether a model without adapters or quantisation has this weight too."""
    return not is_adapter(name) and not name.endswith("/steps")


def is_trained(model: LanguageModel, name: str) -> bool:
    """Whether the model's weight of this name is trained."""
    return model.trains(name)


@dataclasses.dataclass(frozen=True)
class _Named:
    """An NNX filter for the variables of these names. Equal filters compare equal, so `nnx.jit` compiles once."""

    names: frozenset[str]

    def __call__(self, path: Sequence[str | int], variable: object) -> bool:
        return "/".join(map(str, path)) in self.names


def trained(model: Decoder) -> nnx.filterlib.Filter:
    """An NNX filter for the parameters that are trained: under LoRA the adapters, and otherwise all.

    Give it to `nnx.Optimizer(model, tx, wrt=...)` and to `nnx.grad(loss, argnums=nnx.DiffState(0, ...))`.
    """
    require(isinstance(model, Decoder), f"trained takes a Decoder, as models.load gives, not a {type(model).__name__}.")
    return _Named(frozenset(filter(model.trains, _names(model))))


def _steps_name(name: str) -> str:
    """The name under which a quantised weight has its step sizes."""
    return f"{name.removesuffix('weight')}steps"


def merged(model: Decoder, weights: Weights, name: str) -> jax.Array:
    """One weight in float32: dequantised, and with its adapter added in, if `weights` has one."""
    value = weights[name]
    if _steps_name(name) in weights:
        value = _dequantize(value, weights[_steps_name(name)])
    stem = name.removesuffix("weight")
    if f"{stem}lora_a" not in weights:
        return jax.device_put(value).astype(jnp.float32)
    return _with_adapter(value, weights[f"{stem}lora_a"], weights[f"{stem}lora_b"], model.lora_scale)


_dequantize = jax.jit(_quantized.dequantize)


@jax.jit  # one program for each shape of weight, where eager operations would compile four
def _with_adapter(weight: jax.Array, lora_a: jax.Array, lora_b: jax.Array, scale: float) -> jax.Array:
    return weight.astype(jnp.float32) + scale * jnp.matmul(lora_b, lora_a, precision="highest")


def layout(model: LanguageModel, mesh: Mesh | None, frozen: bool = False, fsdp: meshes.Axis = "fsdp") -> Layout:
    """Each weight's shape, type and sharding, as a `jax.ShapeDtypeStruct`.

    Trained weights are float32. Frozen ones are in the decoder's compute type, or in a Flax module's own types.

    Args:
      model: it may be abstract.
      mesh: None leaves out the shardings.
      frozen: lays out a copy of which nothing is trained.
      fsdp: the mesh axis, or axes, to use where a weight names "fsdp".
    """

    def like(shape: tuple[int, ...], dtype: jax.typing.DTypeLike, axes: Sequence[meshes.Axis]) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, _spec(mesh, shape, axes)) if mesh else None
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    found = Layout()
    if isinstance(model, FlaxModel):
        for name, weight in weights_of(model).items():
            spec = model.specs[name]
            dtype = jnp.float32 if spec.trained and not frozen else spec.dtype
            axes = _default_axes(weight.shape, mesh, fsdp) if spec.axes is None else _with_fsdp(spec.axes, fsdp)
            found[name] = like(weight.shape, dtype, axes)
    else:
        for name, param in _params(model).items():
            dtype = jnp.float32 if model.trains(name) and not frozen else model.dtype
            found[name] = like(param.shape, param.stored or dtype, _with_fsdp(param.axes, fsdp))
    return found


def denoiser_layout(model: Denoiser, mesh: Mesh) -> Layout:
    """As `layout`, for a denoiser."""
    named = {spec.name: spec.axes for spec in model.definition.specs}
    found = Layout()
    for name, weight in model.weights.items():
        axes = named.get(name) or _default_axes(weight.shape, mesh, "fsdp")
        dtype = jnp.float32 if model.trains(name) else weight.dtype
        found[name] = jax.ShapeDtypeStruct(
            weight.shape, dtype, sharding=NamedSharding(mesh, _spec(mesh, weight.shape, axes))
        )
    return found


def _spec(mesh: Mesh, shape: tuple[int, ...], axes: Sequence[meshes.Axis]) -> jax.P:
    """As `mesh.spec`. Where several dimensions name an axis, only the first that it divides is split."""
    usable = tuple(meshes.spec(mesh, shape, axes))
    return jax.P(*(None if axis in usable[:index] else axis for index, axis in enumerate(usable)))


def _with_fsdp(axes: Sequence[meshes.Axis], fsdp: meshes.Axis) -> list[meshes.Axis]:
    """Puts `fsdp` wherever `axes` name "fsdp"."""
    replaced: list[meshes.Axis] = []
    for axis in axes:
        names: list[str] = []
        for name in meshes.axis_names(axis):
            names += meshes.axis_names(fsdp) if name == "fsdp" else [name]
        replaced.append(tuple(names) or None)
    return replaced


def _default_axes(shape: tuple[int, ...], mesh: Mesh | None, fsdp: meshes.Axis) -> list[meshes.Axis]:
    """Splits a large array over `fsdp`, on the longest dimension that it divides."""
    axes: list[meshes.Axis] = [None] * len(shape)
    if mesh is None or math.prod(shape) < _LARGE:
        return axes
    devices = math.prod(mesh.shape[name] for name in meshes.axis_names(fsdp))
    divisible = [length for length in shape if length % devices == 0]
    if divisible:
        axes[shape.index(max(divisible))] = fsdp
    return axes


def stacks(model: LanguageModel) -> dict[str, Stack]:
    """The weights that are stacked over layers, or stored [out, in], as `optimizers.per_matrix` takes them.

    Those are the weights of a `Decoder`, also of one within a `FlaxModel`.
    """
    prefixes = model.definition.decoders if isinstance(model, FlaxModel) else ("",)
    weights = weights_of(model)
    found = {}
    for prefix in prefixes:
        shapes = {name.removeprefix(prefix): weights[name].shape for name in weights if name.startswith(prefix)}
        for name, stack in _decoder_stacks(shapes).items():
            found[prefix + name] = stack._replace(names=tuple(prefix + each for each in stack.names))
    return found


def _decoder_stacks(shapes: dict[str, tuple[int, ...]]) -> dict[str, Stack]:
    layer_counts = {int(name.split("/")[1]): shape[0] for name, shape in shapes.items() if name.startswith("blocks/")}
    found = {}
    for name, shape in shapes.items():
        transposed = name.rpartition("/")[2] in _OUT_BY_IN
        if name.startswith("blocks/"):
            _, block, path = name.split("/", 2)
            first = sum(count for index, count in layer_counts.items() if index < int(block))
            layers = [f"layers/{first + layer}" for layer in range(shape[0])]
            if path.startswith(_OF_EACH_EXPERT):
                path = path.removeprefix("experts/")
                names = [f"{layer}/experts/{expert}/{path}" for layer in layers for expert in range(shape[1])]
                found[name] = Stack(2, transposed, tuple(names))
            else:
                found[name] = Stack(1, transposed, tuple(f"{layer}/{path}" for layer in layers))
        elif name.startswith(ENCODER) and (stack := _STACK_IN_ENCODER.fullmatch(name)):
            found[name] = Stack(1, transposed, tuple(f"{stack[1]}/{layer}/{stack[2]}" for layer in range(shape[0])))
        elif transposed:
            found[name] = Stack(0, transposed, (name,))
    return found


def build(model: Decoder, mesh: Mesh | None, make: Callable[[str, jax.ShapeDtypeStruct], jax.Array]) -> Weights:
    """Makes each weight with `make(name, like)`. Any quantising is done at once, so all never exist unquantised."""
    likes = layout(model, mesh)
    found = Weights()
    for name, like in likes.items():
        steps_name = _steps_name(name)
        if steps_name in likes:
            steps = likes[steps_name]
            inputs = like.shape[-1]
            if model.frozen_dtype == "int4":
                inputs *= 2  # two int4 values share a byte
            whole = make(name, like.update(shape=(*like.shape[:-1], inputs), dtype=model.dtype))
            quantized = _quantize(whole, model.frozen_dtype, steps.dtype)
            found[name], found[steps_name] = jax.device_put(quantized, (like.sharding, steps.sharding))
        elif not name.endswith("/steps"):
            found[name] = make(name, like)
    return {name: found[name] for name in likes}


_quantize = jax.jit(_quantized.quantize, static_argnums=(1, 2))


def place(like: jax.ShapeDtypeStruct | jax.Array, read: Callable[[tuple[slice, ...]], np.ndarray]) -> jax.Array:
    """Builds a weight with the shape, type and sharding of `like`. It reads only this process's slices of it."""

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        parts = index or (slice(None),) * like.ndim
        bounded = tuple(slice(*part.indices(length)[:2]) for part, length in zip(parts, like.shape, strict=True))
        return read(bounded).astype(like.dtype, copy=False)

    if like.sharding is None:
        return jax.device_put(shard(None))
    return jax.make_array_from_callback(like.shape, like.sharding, shard)


def initial(model: Decoder, name: str, like: jax.ShapeDtypeStruct, seed: int) -> jax.Array:
    """A fresh value for a weight that no checkpoint supplies. It does not depend on the mesh."""
    constant = _params(model)[name].start
    if constant is not None:
        return place(like, np.broadcast_to(np.float32(constant), like.shape).__getitem__)
    std = like.shape[-1] ** -0.5  # which keeps the scale of a matrix's input
    if is_adapter(name):
        std *= 3**-0.5  # the variance of PEFT's uniform start
    elif name in ("embedding", "head"):
        std *= 0.2
    elif name.endswith("/kernel"):  # of an encoder's patches, [out, ...]
        std = math.prod(like.shape[1:]) ** -0.5
    elif name.startswith(ENCODER) and name.endswith("/positions"):  # or a patch's content would drown its place
        std = 0.5
    stream = zlib.crc32(name.encode())
    if like.size < 1 << 20:  # not worth a compilation
        values = std * np.random.default_rng([seed, stream]).standard_normal(like.shape)
        return place(like, values.__getitem__)

    def draw(seed: int, stream: int) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed), stream)
        return (std * jax.random.normal(key, like.shape)).astype(like.dtype)

    return jax.jit(draw, out_shardings=like.sharding)(seed, stream >> 1)
