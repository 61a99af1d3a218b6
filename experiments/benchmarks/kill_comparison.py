"""Compares two workdirs exactly, for kills.py. Only what depends on the clock or on a random name is left out."""

import hashlib
import json
import pathlib
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore
from tensorboardX.proto.event_pb2 import Event

_TIMING = "time/"


def differences(found: pathlib.Path, expected: pathlib.Path) -> list[str]:
    """Returns the names of the files and arrays that differ, or that only one of the workdirs has."""
    first = contents(found)
    second = contents(expected)
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def contents(workdir: pathlib.Path) -> dict[str, str]:
    """Returns a digest of each file and of each saved array, with those of the workdir's phases and needed runs."""
    return {name: hashlib.sha256(content).hexdigest() for name, content in _parts(workdir, "")}


def _parts(folder: pathlib.Path, prefix: str) -> Iterator[tuple[str, bytes]]:
    for path in folder.iterdir():
        name = prefix + path.name
        if (path / "manifest.ocdbt").exists():  # Orbax names its files at random, so this reads what they hold
            store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{path.absolute()}"}).result()
            for key in store.list().result():
                yield f"{name}/{key.decode()}", store.read(key).result().value
        elif path.name == "tensorboard":
            yield name, _text([list(_scalars(events)) for events in path.iterdir()])
        elif path.is_dir():
            yield f"{name}/", b""
            yield from _parts(path, f"{name}/")
        elif path.suffix == ".npz":
            with np.load(path) as arrays:
                for key, array in arrays.items():
                    if key == "json":
                        yield f"{name}/{key}", _text(json.loads(array.tobytes()))
                    else:
                        yield f"{name}/{key}", _text([str(array.dtype), array.shape]) + array.tobytes()
        elif path.name == "metrics.jsonl":
            yield name, _text([json.loads(line) for line in path.read_text().splitlines()])
        elif path.name == "progress.json":
            yield name, _text(_progress(path))
        elif path.name != ".lock":
            yield name, path.read_bytes()


def _progress(file: pathlib.Path) -> dict[str, Any]:
    progress = json.loads(file.read_text())
    del progress["files"]  # Orbax's
    progress.get("logs", {}).pop("metrics.jsonl", None)  # a size, which includes the digits of timings
    progress.pop("only_as_best", None)  # SIGTERM makes a regular checkpoint of whichever step it reaches
    for version in progress.get("needs", {}).values():
        del version["digest"]  # of Orbax's files
    return progress


def _scalars(file: pathlib.Path) -> Iterator[tuple[str, int, float]]:
    """Reads TensorBoard's events. Each record is a length, its checksum, an event, and the event's checksum."""
    content = file.read_bytes()
    start = 0
    while start < len(content):
        (length,) = struct.unpack_from("<Q", content, start)
        event = Event.FromString(content[start + 12 : start + 12 + length])
        for value in event.summary.value:
            if not value.tag.startswith(_TIMING):
                yield value.tag, event.step, value.simple_value
        start += length + 16


def _text(value: object) -> bytes:
    return json.dumps(_untimed(value), sort_keys=True).encode()


def _untimed(value: object) -> object:
    """Drops timings, from dicts and from the [key, value] pairs in which an .npz file describes a dict."""
    if isinstance(value, dict):
        return {key: _untimed(item) for key, item in value.items() if not key.startswith(_TIMING)}
    if isinstance(value, list):
        return [_untimed(item) for item in value if not _is_timing(item)]
    return value


def _is_timing(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and item[0].startswith(_TIMING)
