"""Gymnasium's spaces as JSON values, so that a trained agent can be used where its environment cannot be made."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rljax.config import record

Description = dict[str, Any]  # "type" names the space's class, and the other keys are its attributes


def describe(space: spaces.Space) -> Description | None:
    """Describes a space. The result is None if a part of it is of another kind than those below."""
    if isinstance(space, spaces.Dict):
        entries = {key: describe(part) for key, part in space.items()}
        is_whole = all(entries.values()) and all(isinstance(key, str) for key in entries)
        return {"type": "Dict", "spaces": entries} if is_whole else None
    if isinstance(space, spaces.Tuple):
        parts = [describe(part) for part in space]
        return {"type": "Tuple", "spaces": parts} if all(parts) else None
    array = {"shape": space.shape, "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **array, "low": _compact(space.low), "high": _compact(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **array, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **array, "nvec": _compact(space.nvec), "start": _compact(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **array}
    return None


def described(description: Description) -> spaces.Space:
    """The inverse of `describe`."""

    def array(name: str) -> np.ndarray:
        return np.full(description["shape"], np.array(description[name], description["dtype"]))

    match description["type"]:
        case "Dict":  # as a list, since Gymnasium would sort a dict
            return spaces.Dict([(key, described(part)) for key, part in description["spaces"].items()])
        case "Tuple":
            return spaces.Tuple([described(part) for part in description["spaces"]])
        case "Box":
            return spaces.Box(array("low"), array("high"), dtype=description["dtype"])
        case "Discrete":
            return spaces.Discrete(description["n"], start=description["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(array("nvec"), description["dtype"], start=array("start"))
        case _:
            shape = description["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)


def _compact(array: np.ndarray) -> object:
    """One number if all are equal, as an image's bounds are; otherwise nested lists. Infinities become text."""
    distinct = np.unique(array)
    return record(distinct.item() if len(distinct) == 1 else array.tolist())
