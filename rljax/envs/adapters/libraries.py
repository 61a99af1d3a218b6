"""Other libraries' environments. Each episode has an instance of its own."""

import dataclasses
import glob
import os
import threading
from typing import Any

from rljax.envs.protocol import Step
from rljax.errors import require
from rljax.extras import library, making


@dataclasses.dataclass(frozen=True)
class GymnasiumText:
    """A Gymnasium environment whose observations and actions are text.

    `name` is as for `gymnasium.make`, where "module:Name-v0" imports the module that registers it. `info` may have
    "is_success".
    """

    name: str

    def __post_init__(self) -> None:
        require(self.name, "Set env.name to the id of a Gymnasium environment, such as my_module:Game-v0.")
        gymnasium = library("gymnasium")
        with making(self.name):
            env, seen = self.reset({}, 0)
        self.close(env)
        require(isinstance(seen, str), f"{self.name} has observations in {env.observation_space}, which are not text.")
        numbers = (gymnasium.spaces.Discrete, gymnasium.spaces.Box)
        require(not isinstance(env.action_space, numbers), f"{self.name} takes {env.action_space}, which is not text.")

    def reset(self, task: dict[str, Any], seed: int) -> tuple[Any, str]:
        env = library("gymnasium").make(self.name, disable_env_checker=True)
        return env, env.reset(seed=seed, options=task.get("options"))[0]

    def step(self, state: Any, action: str) -> Step:
        seen, reward, terminated, truncated, info = state.step(action.strip())
        return Step(state, seen, reward, terminated, truncated, solved=info.get("is_success"))

    def close(self, state: Any) -> None:
        state.close()


@dataclasses.dataclass(frozen=True)
class TextWorld:
    """The games that the glob `name` matches. A tenth are held out, unless there is only one.

    The reward is the gain in score, and each observation ends on the commands that can be given.
    """

    name: str

    prompt = [{"role": "system", "content": "Play this text game. Reply with one command and nothing else."}]  # noqa: RUF012
    _starting = threading.Lock()  # its parsers are shared, and not made for threads

    def __post_init__(self) -> None:
        library("textworld")
        require(self.tasks("train"), f"env.name must match TextWorld games, such as games/*.z8, not {self.name!r}.")

    def tasks(self, split: str) -> list[dict[str, Any]]:
        games = [{"game": path} for path in sorted(glob.glob(os.path.expanduser(self.name)))]
        return [game for i, game in enumerate(games) if (i % 10 == 0) == (split == "test")] or games

    def reset(self, task: dict[str, Any], seed: int) -> tuple[tuple[Any, Any], str]:
        textworld = library("textworld")
        with self._starting:
            env = textworld.start(task["game"], textworld.EnvInfos(admissible_commands=True, won=True, score=True))
            env.seed(seed + 1)  # 0 would ask for the clock
            game = env.reset()
        return (env, game), _seen(game)

    def step(self, state: tuple[Any, Any], action: str) -> Step:
        env, before = state
        # Any other text stays out of the interpreter, where "save" would write a file.
        if action.strip() not in before["admissible_commands"]:
            return Step(state, "You cannot do that.\n" + _commands(before), legal=False, solved=False)
        with self._starting:
            game, score, done = env.step(action.strip())
        return Step((env, game), _seen(game), score - (before["score"] or 0), done, solved=game["won"])

    def close(self, state: tuple[Any, Any]) -> None:
        state[0].close()


def _seen(game: Any) -> str:
    lines = (" ".join(line.split()) for line in game.feedback.splitlines() if "$$" not in line)  # the title's letters
    return "\n".join(line for line in lines if any(map(str.isalpha, line)) and line[0] != ">") + "\n" + _commands(game)


def _commands(game: Any) -> str:
    return f"Commands: {', '.join(game['admissible_commands'])}"
