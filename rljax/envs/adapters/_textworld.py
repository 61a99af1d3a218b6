"""TextWorld's games."""

import dataclasses
import glob
import os
import threading
from typing import TYPE_CHECKING, NamedTuple

from rljax.data.json_rows import Row
from rljax.envs.adapters._held_out import every_tenth_held_out
from rljax.envs.protocol import Step
from rljax.errors import require
from rljax.extras import library

if TYPE_CHECKING:
    from textworld import Environment, GameState

_LOCK = threading.Lock()  # TextWorld's parsers are shared between games, and not made for threads


class _State(NamedTuple):
    env: "Environment"
    game: "GameState"


@dataclasses.dataclass(frozen=True)
class TextWorld:
    """TextWorld's games, in the files that the glob `name` matches. A tenth are held out, unless there is only one.

    The reward is the gain in score, and each observation ends with the commands that can be given.
    """

    name: str

    prompt = [{"role": "system", "content": "Play this text game. Reply with one command and nothing else."}]  # noqa: RUF012

    def __post_init__(self) -> None:
        library("textworld")
        require(self.tasks("train"), f"env.name must match TextWorld games, such as games/*.z8, not {self.name!r}.")

    def tasks(self, split: str) -> list[Row]:
        paths = sorted(glob.glob(os.path.expanduser(self.name)))
        return every_tenth_held_out([{"game": path} for path in paths], split)

    def reset(self, task: Row, seed: int) -> tuple[_State, str]:
        textworld = library("textworld")
        with _LOCK:
            env = textworld.start(task["game"], textworld.EnvInfos(admissible_commands=True, won=True, score=True))
            env.seed(seed + 1)  # 0 would ask for the clock
            game = env.reset()
        return _State(env, game), _observation(game)

    def step(self, state: _State, action: str) -> Step:
        command = action.strip()
        # Any other text stays out of the interpreter, where "save" would write a file.
        if command not in state.game["admissible_commands"]:
            return Step(state, "You cannot do that.\n" + _commands(state.game), legal=False, solved=False)
        with _LOCK:
            game, score, done = state.env.step(command)
        reward = score - (state.game["score"] or 0)
        return Step(_State(state.env, game), _observation(game), reward, done, solved=game["won"])

    def close(self, state: _State) -> None:
        state.env.close()


def _observation(game: "GameState") -> str:
    """The game's text, without its title in ASCII art, its rules of dashes and its command prompt."""
    lines = []
    for raw_line in game.feedback.splitlines():
        line = " ".join(raw_line.split())
        if any(map(str.isalpha, line)) and "$$" not in line and not line.startswith(">"):
            lines.append(line)
    return "\n".join(lines) + "\n" + _commands(game)


def _commands(game: "GameState") -> str:
    return f"Commands: {', '.join(game['admissible_commands'])}"
