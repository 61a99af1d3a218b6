"""A run's spaces.json: the spaces that its networks were made for, and how they were trained to read observations."""

import dataclasses
import json
import pathlib
from typing import TYPE_CHECKING, Any

from rljax.control._pixels import Pixels
from rljax.control.simulators.protocol import Simulator
from rljax.control.specs import Spec, map_parts
from rljax.errors import require
from rljax.types import SavedRun

if TYPE_CHECKING:  # it is optional
    from gymnasium import Space

_FILE = "spaces.json"


@dataclasses.dataclass(frozen=True)
class Conventions:
    """What a run's arrays were made for. A run that takes those over keeps it, whatever a new one would choose.

    Attributes:
      pixels: which numbers of an observation are divided by 255.
      flattens: see `ObservationEncoder`.
      keeps_extras: whether the replay buffer has room for the extras of the agent's `act`.
    """

    pixels: Pixels
    flattens: bool = False
    keeps_extras: bool = True


def save(folder: pathlib.Path, spec: Spec, conventions: Conventions, simulator: Simulator) -> None:
    from rljax.control.simulators._descriptions import describe  # it imports Gymnasium

    content = _shapes(spec) | dataclasses.asdict(conventions.pixels)
    content |= {"flattens": conventions.flattens, "keeps_extras": conventions.keeps_extras}
    content["observation_space"] = describe(simulator.encoder.space)
    content["action_space"] = describe(simulator.action_space)
    (folder / _FILE).write_text(json.dumps(content))


def has_spaces(assets: pathlib.Path) -> bool:
    """Whether a run has recorded its environment's spaces. Release 0.1.0 did not, and not every space can be."""
    saved = _read(assets)
    return bool(saved.get("observation_space") and saved.get("action_space"))


def spaces_of(earlier: SavedRun) -> "tuple[Space, Space] | None":
    """The spaces of the observations and of the actions of that run's environment, if it has recorded them."""
    from rljax.control.simulators._descriptions import described  # it imports Gymnasium

    if not has_spaces(earlier.assets):
        return None
    saved = _read(earlier.assets)
    return described(saved["observation_space"]), described(saved["action_space"])


def conventions_of(earlier: SavedRun) -> Conventions:
    """A key that the file lacks has the value that held before the key existed."""
    saved = _read(earlier.assets)
    image_parts = tuple((start, stop) for start, stop in saved.get("image_parts", ()))
    pixels = Pixels(saved["divides_bytes"], tuple(saved.get("image_arrays", ())), image_parts)
    return Conventions(pixels, saved.get("flattens", True), saved.get("keeps_extras", False))


def check_same_spaces(earlier: SavedRun, spec: Spec, name: str) -> None:
    """Refuses the environment `name` if it does not fit that run's networks."""
    ours = json.loads(json.dumps(_shapes(spec)))
    saved = _read(earlier.assets)
    theirs = {key: saved[key] for key in ("observation", "discrete", "actions", "choices") if key in saved}
    require(
        theirs == ours, f"The run in {earlier.path} has the spaces {json.dumps(theirs)}; {name} has {json.dumps(ours)}."
    )


def _shapes(spec: Spec) -> dict[str, Any]:
    observation = map_parts(lambda array: array.shape, spec.observation)
    shapes = {"observation": observation, "discrete": spec.discrete, "actions": spec.actions}
    if spec.action.kind in ("multi_discrete", "hybrid"):
        shapes["choices"] = spec.action.choices
    return shapes


def _read(assets: pathlib.Path) -> dict[str, Any]:
    return json.loads((assets / _FILE).read_text())
