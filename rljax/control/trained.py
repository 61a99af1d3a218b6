"""A trained agent outside its run: acting on an environment's own observations, and playing an episode on film."""

import logging
import math
import os
import pathlib
from typing import TYPE_CHECKING, SupportsFloat

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax.control import _assets, _restoring
from rljax.control._acting import Acting
from rljax.control._actor import EVALUATING, stream_keys
from rljax.control._filming import Camera
from rljax.control.films import Film
from rljax.control.specs import ActionPart, map_parts
from rljax.errors import UsageError, require
from rljax.types import SavedRun, Tree

if TYPE_CHECKING:  # it is optional
    from gymnasium import Space

log = logging.getLogger("rljax")


class TrainedAgent:
    """A callable from one observation, as its environment gives it, to an action that the environment takes.

    `runtime.load_agent` makes it. It normalises and stacks observations as its run did, and carries its memory from
    call to call, so call `reset()` whenever the environment is reset.

    Attributes:
      step: the step of its checkpoint.
      seed: which of the run's seeds it was trained with.
      observation_space: the Gymnasium space that it was trained to read.
      action_space: the Gymnasium space of its actions.
    """

    def __init__(self, config: ConfigDict, saved: SavedRun, step: int, seed: int | None, explore: bool):
        """Internal: `runtime.load_agent` finds these arguments."""
        restored = _restoring.restore(config, saved, seed)
        self.step = step
        self.seed = restored.seed
        self.observation_space: Space = restored.encoder.space
        self.action_space: Space = restored.action_space
        self._origin = {"agent": saved.config["recipe"]["agent"]["fn"], "env": saved.config["env"]["name"]}
        self._acting = Acting(restored, explore)
        self._act = jax.jit(self._acting.act)
        self._first_carried = jax.jit(self._acting.start)()
        self._has_warned = False
        self.reset(seed=restored.seed)

    def reset(self, *, seed: int | None = None) -> None:
        """Begins an episode, by clearing its memory and frames. A `seed` restarts the draws by which it explores."""
        self._carried = self._first_carried
        self._is_first = True
        if seed is not None:
            self._key = np.random.default_rng(seed).integers(2**32, size=2, dtype=np.uint32)

    def __call__(self, observation: Tree, reward: SupportsFloat | None = None) -> Tree:
        """Returns the action for an observation: an `int` for `Discrete`, and otherwise NumPy arrays.

        Args:
          observation: one, and not a batch. One that does not fit `observation_space` raises `UsageError`.
          reward: what the last action earned. Of the shipped methods only `decision_transformer` reads it, to lower
            its return to go.
        """
        from rljax.control.simulators._checking import batch_of_one  # it imports Gymnasium, which is optional

        restored = self._acting.restored
        frame = restored.encoder.encode(batch_of_one(self.observation_space, observation))
        action, self._carried = self._act(frame, self._carried, self._checked_reward(reward), self._key)
        self._is_first = False
        self._key = self._key + np.uint32(1)
        return map_parts(_on_host, restored.agent.spec.action.parts, action)

    def _checked_reward(self, reward: SupportsFloat | None) -> np.float32:
        if reward is None:
            if not (self._is_first or self._has_warned) and self._acting.reads.reward:
                log.warning("This agent reads rewards, and takes them to be 0. Call it as agent(observation, reward).")
                self._has_warned = True
            return np.float32(0)
        try:
            number = float(np.asarray(reward).item())
        except (TypeError, ValueError) as error:
            raise UsageError(f"The reward must be one number, not {reward!r}.") from error
        if not math.isfinite(number):
            raise UsageError(f"The reward must be finite, not {number}.")
        return np.float32(number)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes it with `jax.export` into a new or empty folder, from where it runs without rljax.

        The folder's agent.json describes the inputs and the outputs, and its agent_usage.py plays an episode.
        """
        from rljax.control import _exporting  # it imports Gymnasium, which is optional

        require("://" not in str(folder), f"An agent is exported to a local folder, not to {folder}.")
        path = pathlib.Path(folder).expanduser()
        is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
        require(is_free, f"{path} is not an empty folder. Name a new one.")
        _exporting.write(self._acting, path, self._origin | {"step": self.step, "seed": self.seed})


def _on_host(part: ActionPart, array: jax.Array) -> int | np.ndarray:
    copy = np.array(array)  # which an environment may change
    return int(copy) if part.is_discrete and copy.ndim == 0 else copy


def needs_environment(assets: pathlib.Path) -> bool:
    """Whether a run's environment must be made to load its agent, because its `assets` do not have the spaces."""
    return not _assets.has_spaces(assets)


def film(config: ConfigDict, saved: SavedRun, most_frames: int) -> Film:
    """Plays the first episode of an evaluation, with the first agent of a saved run."""
    restored = _restoring.restore(config, saved, seed=None)
    camera = Camera(restored.agent, config, restored.encoder.flattens)
    one = jax.device_put(jax.tree.map(lambda array: array[None], restored.arrays))
    keys = stream_keys(np.array([restored.seed]), EVALUATING, 0)
    return camera.film(one, keys, restored.env_steps, config.eval.max_steps, most_frames)
