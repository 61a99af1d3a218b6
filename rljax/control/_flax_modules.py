"""Runs a Linen or an NNX module as a pure function of two flat dicts of arrays: its weights, and its other variables.

The variables are batch statistics, and the state of dropout's random numbers. Only a call in training changes them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import errors, nnx, traverse_util
from jax import Array

from rljax.errors import UsageError

Arrays = dict[str, Array]

_DROPOUT_KEY = "dropout_key"  # the variable of a Linen module that draws random numbers


class PureModule(Protocol):
    """A module without its arrays. It is hashable, so that it can be a static part of a pytree."""

    def run(self, params: Arrays, variables: Arrays, inputs: Sequence[object], training: bool) -> tuple[Any, Arrays]:
        """The module's outputs, and its variables afterwards."""


def split(module: Any, key: Array, inputs: Sequence[object]) -> tuple[PureModule, Arrays, Arrays]:
    """The pure module, its weights and its variables. A Linen module is initialised by `key`, on `inputs`."""
    if _makes_nnx_module(module):
        module = module(nnx.Rngs(key))
    if isinstance(module, nnx.Module):
        return _Nnx.split(module)
    if isinstance(module, nn.Module):
        return _Linen.split(module, key, inputs)
    raise UsageError(f"A Net needs a Flax module, NNX or Linen, and not a {type(module).__name__}.")


def _makes_nnx_module(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, nnx.Module)
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def mode_arguments(fn: Callable[..., object], training: bool) -> dict[str, bool]:
    """The arguments that tell a module or a function whether it is training, by whichever usual name it has."""
    parameters = inspect.signature(fn).parameters
    usual = {"train": training, "training": training, "deterministic": not training}
    return {name: value for name, value in usual.items() if name in parameters}


def is_training(module: nn.Module) -> bool:
    """Whether a Linen module, at any depth within a `Net`, is being initialised or is a part of an update."""
    return module.is_mutable_collection("batch_stats")


@dataclasses.dataclass(frozen=True)
class _Linen:
    module: nn.Module

    @classmethod
    def split(cls, module: nn.Module, key: Array, inputs: Sequence[object]) -> tuple["_Linen", Arrays, Arrays]:
        collections = dict(module.init(key, *inputs, **mode_arguments(module, True)))
        params = _flat(collections.pop("params", {}))
        variables = _flat(collections)
        pure = cls(module)
        try:
            jax.eval_shape(lambda: pure.run(params, variables, inputs, True))
        except errors.InvalidRngError:
            variables[_DROPOUT_KEY] = jax.random.key_data(jax.random.fold_in(key, 1))
        return pure, params, variables

    def run(self, params: Arrays, variables: Arrays, inputs: Sequence[object], training: bool) -> tuple[Any, Arrays]:
        others = _nested({name: array for name, array in variables.items() if name != _DROPOUT_KEY})
        collections = {"params": _nested(params), **others}
        mode = mode_arguments(self.module, training)
        if not training:
            return self.module.apply(collections, *inputs, **mode), variables
        rngs = {}
        updated = dict(variables)
        if _DROPOUT_KEY in variables:
            # Linen falls back on the stream "params" for any that it is not given, whatever its name.
            rngs["params"], next_key = jax.random.split(jax.random.wrap_key_data(variables[_DROPOUT_KEY]))
            updated[_DROPOUT_KEY] = jax.random.key_data(next_key)
        outputs, changed = self.module.apply(collections, *inputs, **mode, rngs=rngs, mutable=["batch_stats", *others])
        return outputs, updated | _flat(changed)


def _flat(tree: Any) -> Arrays:
    return traverse_util.flatten_dict(tree, sep="/")


def _nested(arrays: Arrays) -> dict[str, Any]:
    return traverse_util.unflatten_dict(arrays, sep="/")


@dataclasses.dataclass(frozen=True)
class _Nnx:
    graph: nnx.GraphDef
    structure: Any  # of the module's state, whose leaves are the arrays called `names`
    names: tuple[str, ...]
    random_keys: frozenset[str]  # the arrays that are kept as key data, since NumPy has no type for keys

    @classmethod
    def split(cls, module: nnx.Module) -> tuple["_Nnx", Arrays, Arrays]:
        graph, state = nnx.split(module)
        arrays = _named_arrays(state)
        random_keys = frozenset(name for name, array in arrays.items() if _is_key(array))
        pure = cls(graph, jax.tree.structure(state), tuple(arrays), random_keys)
        params = _named_arrays(nnx.state(module, nnx.Param))
        return pure, params, pure._variables(arrays, params)

    def run(self, params: Arrays, variables: Arrays, inputs: Sequence[object], training: bool) -> tuple[Any, Arrays]:
        arrays = params | variables
        arrays |= {name: jax.random.wrap_key_data(arrays[name]) for name in self.random_keys}
        module = nnx.merge(self.graph, jax.tree.unflatten(self.structure, [arrays[name] for name in self.names]))
        if not training:
            module.eval()
            return module(*inputs, **mode_arguments(module, False)), variables
        module.train()
        outputs = module(*inputs, **mode_arguments(module, True))
        return outputs, self._variables(_named_arrays(nnx.state(module)), params)

    def _variables(self, arrays: Arrays, params: Arrays) -> Arrays:
        variables = {name: arrays[name] for name in self.names if name not in params}
        return variables | {name: jax.random.key_data(variables[name]) for name in self.random_keys}


def _named_arrays(state: nnx.State) -> Arrays:
    """The arrays of an NNX state by their attributes' paths, in the order of its leaves."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value"): array
        for path, array in jax.tree.leaves_with_path(state)
    }


def _is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)
