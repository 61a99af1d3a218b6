"""The wrappers that go around each copy of a Gymnasium environment, inside its vector environment."""

import copy
from typing import Any

import gymnasium
import numpy as np


class Copying(gymnasium.Wrapper):
    """Copies each observation, since an environment may write its next one into the same array.

    A vector environment keeps an episode's last observation while it resets, and does not copy it.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return _copied(obs), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return _copied(obs), reward, terminated, truncated, info


def _copied(obs: Any) -> Any:
    return obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)  # the first is much faster
