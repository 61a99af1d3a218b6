"""Splits an NNX or Linen module into a flat dict of plain arrays, and a hashable definition that can run on them."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors as flax_errors
from flax import linen, nnx
from jax.tree_util import KeyPath, PyTreeDef

from rljax import mesh
from rljax.errors import UsageError, require
from rljax.models.decoder import Decoder

_WEIGHT_AXES = ("fsdp", "tp")


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """What a module says about one of its arrays."""

    name: str
    dtype: jnp.dtype  # the type that the module holds it in
    trained: bool
    axes: tuple[mesh.Axis, ...] | None = None  # the mesh axes that split each dimension, if the module names them
    key_impl: str | None = None  # for a random key, which is held as its integers


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """A module without its arrays.

    It equals only itself, so each new module is traced anew: its code may read a global that has changed since.
    """

    kind: type
    graph: nnx.GraphDef | linen.Module
    tree: PyTreeDef  # of the NNX state, or of the Linen variables
    specs: tuple[WeightSpec, ...]  # in the order of the tree's leaves
    decoders: tuple[str, ...] = ()  # how the names begin of the weights of each `Decoder` in the module

    def offers(self, *methods: str) -> bool:
        """Whether the module's class has all of these methods. A field or submodule of such a name does not count."""
        return all(callable(getattr(self.kind, method, None)) for method in methods)

    def run(self, weights: Mapping[str, jax.Array], method: str, *arguments: object) -> Any:
        """Calls a method of the module, with `weights` in the module's own types. Changes to its state are dropped."""
        variables = jax.tree.unflatten(self.tree, [_restored(spec, weights[spec.name]) for spec in self.specs])
        if not isinstance(self.graph, linen.Module):
            return getattr(nnx.merge(self.graph, variables), method)(*arguments)
        try:
            return self.graph.apply(variables, *arguments, method=method)
        except (flax_errors.InvalidRngError, flax_errors.ModifyScopeVariableError) as error:
            raise UsageError(
                f"{self.kind.__name__} needs random numbers or updates its variables, but the sampler and the trainer "
                "must compute the same outputs. Give its dropout deterministic=True, and its batch norm "
                "use_running_average=True."
            ) from error


def split(module: object, seed: int, *examples: jax.Array) -> tuple[Definition, dict[str, jax.Array]]:
    """A module's definition and arrays. An unbound Linen module is first initialised on `examples` of its inputs."""
    if isinstance(module, nnx.Module):
        definition, arrays = _split_nnx(module)
    elif isinstance(module, linen.Module):
        definition, arrays = _split_linen(module, seed, *examples)
    else:
        found = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
        raise UsageError(f"The model must be an instance of a Flax NNX or Linen module, not {found}.")
    check_names([spec.name for spec in definition.specs])
    return definition, {spec.name: array for spec, array in zip(definition.specs, arrays, strict=True)}


def check_names(names: Sequence[str]) -> None:
    counts = collections.Counter(name.replace("/", ".") for name in names)
    clashes = [name for name, count in counts.items() if count > 1]
    require(not clashes, f"Two weights would each be saved as {', '.join(clashes)}. Rename one of them.")


def _split_nnx(original: nnx.Module) -> tuple[Definition, list[jax.Array]]:
    module = nnx.clone(original)
    module.eval()
    decoders = {
        "".join(f"{part}/" for part in path): submodule
        for path, submodule in nnx.iter_modules(module)
        if isinstance(submodule, Decoder)
    }
    graph, state = nnx.split(module)
    specs = []
    arrays = []
    for path, variable in jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, nnx.Variable)):
        name = _name(path)
        trained = isinstance(variable, nnx.Param)
        metadata = variable.get_metadata() if isinstance(variable, nnx.Variable) else {}
        axes = _our_axes(metadata.get("out_sharding"))
        for prefix, decoder in decoders.items():
            if name.startswith(prefix):
                trained = decoder.trains(name.removeprefix(prefix))
                axes = metadata["axes"]
        # A variable may hold a tree of arrays. Its first key is always "value".
        for inner_path, leaf in jax.tree.leaves_with_path(variable):
            spec, array = _described(_name((*path, *inner_path[1:])), leaf, trained, axes)
            specs.append(spec)
            arrays.append(array)
    return Definition(type(module), graph, jax.tree.structure(state), tuple(specs), tuple(decoders)), arrays


def _split_linen(module: linen.Module, seed: int, *examples: jax.Array) -> tuple[Definition, list[jax.Array]]:
    if module.scope is None:
        variables = jax.jit(module.init)(jax.random.key(seed), *examples)
    else:
        module, variables = module.unbind()
    boxes, tree = jax.tree.flatten_with_path(variables, is_leaf=lambda node: isinstance(node, linen.Partitioned))
    specs = []
    arrays = []
    for path, box in boxes:
        name = _name(path)
        boxed = isinstance(box, linen.Partitioned)
        axes = _our_axes(box.names) if boxed else None
        spec, array = _described(name, box.value if boxed else box, name.startswith("params/"), axes)
        specs.append(spec)
        arrays.append(array)
    return Definition(type(module), module, tree, tuple(specs)), arrays


def _name(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _described(
    name: str, leaf: jax.typing.ArrayLike, trained: bool, axes: tuple[mesh.Axis, ...] | None
) -> tuple[WeightSpec, jax.Array]:
    """One leaf as a plain array, with what it takes to give it back to the module."""
    require(not isinstance(leaf, jax.ShapeDtypeStruct), f"The module's {name} is only a shape. It must be an array.")
    array = jnp.asarray(leaf)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        integers = jax.random.key_data(array)
        return WeightSpec(name, integers.dtype, False, key_impl=str(jax.random.key_impl(array))), integers
    return WeightSpec(name, array.dtype, trained and jnp.issubdtype(array.dtype, jnp.floating), axes), array


def _restored(spec: WeightSpec, array: jax.Array) -> jax.Array:
    if spec.key_impl:
        return jax.random.wrap_key_data(array, impl=spec.key_impl)
    return jnp.asarray(array, spec.dtype)


def _our_axes(annotation: Sequence[mesh.Axis] | jax.NamedSharding | None) -> tuple[mesh.Axis, ...] | None:
    """A sharding annotation without the axes that do not split weights here. None if it names only such axes."""
    if annotation is None:
        return None
    entries = annotation.spec if isinstance(annotation, jax.NamedSharding) else annotation
    named = [mesh.axis_names(axis) for axis in entries]
    ours = tuple(tuple(name for name in names if name in _WEIGHT_AXES) or None for names in named)
    return None if any(named) and not any(ours) else ours
