"""Gymnasium environments that are already made of text."""

import dataclasses
from typing import TYPE_CHECKING

from rljax import env_modules
from rljax.data.json_rows import Row
from rljax.envs import _observations
from rljax.envs.protocol import Step
from rljax.errors import require
from rljax.extras import library, making

if TYPE_CHECKING:
    from gymnasium import Env


@dataclasses.dataclass(frozen=True)
class GymnasiumText:
    """A Gymnasium environment whose actions are text, and whose observations are text, an image or a tuple of those.

    Each episode has an instance of its own. `name` is as for `gymnasium.make`, where "module:Name-v0" imports the
    module that registers it, which may be in the current folder. If `info` has "is_success", that says whether the
    episode is solved.
    """

    name: str

    def __post_init__(self) -> None:
        require(self.name, "Set env.name to the id of a Gymnasium environment, such as my_module:Game-v0.")
        gymnasium = library("gymnasium")
        env_modules.find_in_current_folder(self.name)
        with making(self.name):
            env, observation = self.reset({}, 0)
        self.close(env)
        parts = observation if isinstance(observation, tuple) else [observation]
        require(
            all(isinstance(part, str) or _observations.is_image(part) for part in parts),
            f"{self.name} has observations in {env.observation_space}, which are not text or images.",
        )
        numeric = (gymnasium.spaces.Discrete, gymnasium.spaces.Box)
        require(not isinstance(env.action_space, numeric), f"{self.name} takes {env.action_space}, which is not text.")

    def reset(self, task: Row, seed: int) -> tuple["Env", str]:
        env = library("gymnasium").make(self.name, disable_env_checker=True)
        observation, _ = env.reset(seed=seed, options=task.get("options"))
        return env, observation

    def step(self, state: "Env", action: str) -> Step:
        observation, reward, terminated, truncated, info = state.step(action.strip())
        return Step(state, observation, float(reward), terminated, truncated, solved=info.get("is_success"))

    def close(self, state: "Env") -> None:
        state.close()
