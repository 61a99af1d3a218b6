"""A trained agent outside its run: acting on an environment's own observations, and playing an episode on film."""

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax.control import _restoring
from rljax.control._actor import EVALUATING, stream_keys
from rljax.control._filming import Camera
from rljax.control.films import Film
from rljax.types import SavedRun


def film(config: ConfigDict, saved: SavedRun, most_frames: int) -> Film:
    """Plays the first episode of an evaluation, with the first agent of a saved run."""
    restored = _restoring.restore(config, saved, seed=None)
    camera = Camera(restored.agent, config, restored.encoder.flattens)
    one = jax.device_put(jax.tree.map(lambda array: array[None], restored.arrays))
    keys = stream_keys(np.array([restored.seed]), EVALUATING, 0)
    return camera.film(one, keys, restored.env_steps, config.eval.max_steps, most_frames)
