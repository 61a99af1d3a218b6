"""A run's spaces.json: the shapes that its networks were made for, and the scale of the observations that they read."""

import json
import pathlib
from typing import Any

from rljax.control.simulators.pixels import Pixels
from rljax.control.simulators.simulators import Spec
from rljax.errors import require
from rljax.types import SavedRun

_FILE = "spaces.json"


def save(folder: pathlib.Path, spec: Spec, pixels: Pixels) -> None:
    content = _shapes(spec) | {"divides_bytes": pixels.divides_bytes}
    if pixels.image_parts:
        content["image_parts"] = pixels.image_parts
    (folder / _FILE).write_text(json.dumps(content))


def check_same(earlier: SavedRun, spec: Spec, name: str) -> None:
    """Refuses an environment that does not fit that run's networks."""
    ours = _shapes(spec)
    saved = _read(earlier)
    theirs = {key: saved[key] for key in ours}
    require(
        theirs == ours, f"The run in {earlier.path} has the spaces {json.dumps(theirs)}; {name} has {json.dumps(ours)}."
    )


def pixels_of(earlier: SavedRun) -> Pixels:
    saved = _read(earlier)
    image_parts = tuple((start, stop) for start, stop in saved.get("image_parts", ()))
    return Pixels(saved["divides_bytes"], image_parts)


def _shapes(spec: Spec) -> dict[str, Any]:
    return {"observation": list(spec.shape), "discrete": spec.discrete, "actions": spec.actions}


def _read(earlier: SavedRun) -> dict[str, Any]:
    return json.loads((earlier.assets / _FILE).read_text())
