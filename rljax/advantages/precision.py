"""Keeping the formulas in float32, whatever type a model computes in."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def in_float32(formula: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Casts a formula's 16-bit floating-point arguments to float32.

    A sum of log-probabilities in bfloat16 keeps three digits, and the difference of two such sums may keep none.
    """

    def widened(x: object) -> object:
        if str(getattr(x, "dtype", "")) in ("bfloat16", "float16"):
            return jnp.asarray(x, jnp.float32)
        return x

    @functools.wraps(formula)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        args, kwargs = jax.tree.map(widened, (args, kwargs))
        return formula(*args, **kwargs)

    return call
