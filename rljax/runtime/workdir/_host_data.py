"""What a checkpoint holds besides device arrays, as one file of arrays and JSON. Reading it runs no code."""

import dataclasses
import io
import json
from typing import Any

import numpy as np

from rljax.hosts import jsonable
from rljax.types import Batch, Field, Memory, Queued, Rollouts

_CLASSES = {kind.__name__: kind for kind in (Batch, Field, Memory, Queued, Rollouts)}


def to_bytes(value: Any) -> bytes:
    arrays: dict[str, Any] = {}

    def encode(x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.dtype != object:
            arrays[str(len(arrays))] = x
            return {"array": str(len(arrays) - 1)}
        if type(x) in _CLASSES.values():
            return {type(x).__name__: [encode(getattr(x, field.name)) for field in dataclasses.fields(x)]}
        if isinstance(x, dict):  # as pairs, so that a number stays a number when it is a key
            return {"dict": [[encode(key), encode(item)] for key, item in x.items()]}
        if isinstance(x, list | tuple):
            return {"list" if isinstance(x, list) else "tuple": list(map(encode, x))}
        return x

    text = json.dumps(encode(value), default=jsonable)
    file = io.BytesIO()
    np.savez_compressed(file, json=np.frombuffer(text.encode(), np.uint8), allow_pickle=False, **arrays)
    return file.getvalue()


def from_bytes(content: bytes) -> Any:
    with np.load(io.BytesIO(content), allow_pickle=False) as file:

        def decode(x: dict[str, Any]) -> Any:
            ((kind, parts),) = x.items()
            if kind in _CLASSES:
                return _CLASSES[kind](*parts)
            return file[parts] if kind == "array" else {"dict": dict, "list": list, "tuple": tuple}[kind](parts)

        return json.loads(file["json"].tobytes(), object_hook=decode)
