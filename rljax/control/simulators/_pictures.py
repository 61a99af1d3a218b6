"""Drawing a gym environment."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rljax.errors import UsageError

_FRAME_RATE = 25  # of an environment that names none
_SIDE = 320  # of a drawn observation, in pixels


@contextlib.contextmanager
def drawing(name: str) -> Iterator[None]:
    """Turns a failure to draw the environment `name` into a message."""
    try:
        yield
    except Exception as error:  # each graphics library fails in its own way
        advice = "Without a display, MuJoCo needs MUJOCO_GL=egl or osmesa."
        raise UsageError(f"{name} cannot be drawn: {error} {advice}") from error


def frame_rate(metadata: Mapping[str, Any]) -> float:
    """The frames a second that an environment's metadata asks for."""
    return float(metadata.get("render_fps") or _FRAME_RATE)


def grid(obs: np.ndarray) -> np.ndarray:
    """An RGB picture [H, W, 3] of one observation, with a colour for each channel."""
    import matplotlib

    cells = np.atleast_3d(obs if obs.ndim in (2, 3) else obs.reshape(1, -1))
    colours = matplotlib.colormaps["tab10"](np.arange(cells.shape[-1]) % 10)[:, :3]
    rgb = (cells / max(np.abs(cells).max(), 1)) @ colours
    zoom = max(_SIDE // max(rgb.shape[:2]), 1)
    return (255 * np.abs(rgb).clip(0, 1)).astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
