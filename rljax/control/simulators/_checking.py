"""Checking an observation that a user hands to a trained agent, where a wrong one would only give a wrong action."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rljax.errors import UsageError
from rljax.types import Tree


def batch_of_one(space: spaces.Space, observation: object) -> Tree:
    """The observation with a leading axis of one, as `ObservationEncoder.encode` takes it.

    It may lie outside a Box's bounds, as those of many environments do.
    """
    try:
        return _checked(space, observation, "observation")
    except UsageError as error:
        if isinstance(observation, tuple) and len(observation) in (2, 5) and isinstance(observation[-1], dict):
            raise UsageError(f"{error} It looks like all that reset or step returned. Give only the first.") from None
        raise


def _checked(space: spaces.Space, value: Any, name: str) -> Any:
    if isinstance(space, spaces.Dict):
        entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})  # gymnax has dataclasses
        if not all(key in entries for key in space.spaces):
            found = f"has {list(entries)}" if isinstance(value, Mapping) else f"is a {type(value).__name__}"
            raise UsageError(f"The {name} must be a dict with the keys {list(space.spaces)}, but it {found}.")
        return {key: _checked(part, entries[key], f"{name}[{key!r}]") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space):
            raise UsageError(f"The {name} must be a tuple of {len(space)} parts, as in {space}.")
        return tuple(_checked(part, value[place], f"{name}[{place}]") for place, part in enumerate(space))
    if space.shape is None:  # a OneOf, whose batch is a tuple
        return (value,)
    array = _numbers(value, name)
    is_one_number = array.ndim == 0 and space.shape == (1,)
    if array.shape != space.shape and not is_one_number:
        hint = " It acts on one observation at a time." if array.shape[1:] == space.shape else ""
        raise UsageError(f"The {name} has the shape {array.shape}, but this agent reads {space.shape}.{hint}")
    _check_values(space, array, name)
    return array.reshape(1, *space.shape)


def _numbers(value: object, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(f"The {name} must be an array of numbers, but its parts have unequal shapes.") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"The {name} must be an array of numbers, not this {type(value).__name__}.")
    return array


def _check_values(space: spaces.Space, array: np.ndarray, name: str) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise UsageError(f"The {name} has a number that is not finite.")
    low: Any
    high: Any
    if isinstance(space, spaces.Discrete):
        low = space.start
        high = low + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        low = space.start
        high = low + space.nvec - 1
    elif isinstance(space, spaces.Box) and space.dtype == np.uint8 and array.dtype != np.uint8:
        low = 0
        high = 255  # an image that was scaled to [0, 1] would become black
    else:
        return
    if not ((array % 1 == 0) & (low <= array) & (array <= high)).all():
        raise UsageError(f"The {name} must have only whole numbers from {low} to {high}, as in {space}.")
