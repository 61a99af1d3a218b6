"""Drawing a gym environment."""

import copy
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rljax.control.simulators.simulators import Gymnasium, Gymnax
from rljax.errors import UsageError, require

_SIDE = 320


def picture(simulator: Gymnax | Gymnasium, state: Any, obs: Any) -> np.ndarray:
    """RGB [H, W, 3] of the first environment. gymnax's, but for classic control, are drawn from the observation."""
    from gymnax.visualize import vis_gym

    try:
        if isinstance(simulator, Gymnasium):
            return copy.copy(simulator.vectors[0].render()[0])  # it may draw every frame on one array
        if simulator.name in vis_gym.SUPPORTED_GYM_ENVS:
            return vis_gym.render_gym_frame(simulator.name, jax.tree.map(lambda x: x[0, 0], state), simulator.params)
    except Exception as error:  # each graphics library fails in its own way
        advice = "Without a display, MuJoCo needs MUJOCO_GL=egl or osmesa."
        raise UsageError(f"{simulator.name} cannot be drawn: {error} {advice}") from error
    return _grid(np.asarray(obs[0, 0], np.float32))


def _grid(obs: np.ndarray) -> np.ndarray:
    import matplotlib

    cells = np.atleast_3d(obs.reshape(1, -1) if obs.ndim not in (2, 3) else obs)
    colours = matplotlib.colormaps["tab10"](np.arange(cells.shape[-1]) % 10)[:, :3]
    rgb = (cells / max(np.abs(cells).max(), 1)) @ colours
    size = max(_SIDE // max(rgb.shape[:2]), 1)
    return (255 * np.abs(rgb).clip(0, 1)).astype(np.uint8).repeat(size, 0).repeat(size, 1)


def save_gif(pictures: Sequence[np.ndarray], path: str) -> None:
    from PIL import Image

    require(pictures and pictures[0] is not None, "This environment draws nothing.")
    first, *rest = (Image.fromarray(x) for x in pictures)
    first.save(os.path.expanduser(path), "GIF", save_all=True, append_images=rest, duration=40, loop=0)
