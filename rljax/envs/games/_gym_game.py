"""A Gymnasium environment with a few actions, put into words for a language model."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rljax.envs.protocol import Step
from rljax.errors import require
from rljax.extras import library, making

_STANDS = ("red", "green", "yellow", "blue", "the taxi")


class _Game(NamedTuple):
    goal: str
    actions: tuple[str, ...]
    describe: Callable[[Any, Any], str]  # of an observation and the unwrapped environment


class _State(NamedTuple):
    """It keeps the words for an observation, since the game may write another into the same array."""

    env: Any
    text: str
    choices: tuple[str, ...]


def _cell(row: int, column: int) -> str:
    return f"Row {row}, column {column}.\n"


def _hand(seen: Any, _: Any) -> str:
    return f"You have {seen[0]}. {'An ace counts 11. ' * seen[2]}The dealer shows {seen[1]}.\n"


def _ride(seen: int, env: Any) -> str:
    row, column, passenger, goal = env.decode(seen)
    return f"Passenger: {_STANDS[passenger]}. Going to {_STANDS[goal]}. {_cell(row, column)}"


_LAKE = _Game(
    "Cross the ice to G, and avoid the holes, H.\n",
    ("left", "down", "right", "up"),
    lambda seen, env: _cell(*divmod(seen, env.ncol)),
)
_GAMES = {
    "FrozenLake": _LAKE,
    "FrozenLake8x8": _LAKE,
    "Blackjack": _Game("Get nearer to 21 than the dealer, but not above it.\n", ("stick", "hit"), _hand),
    "Taxi": _Game(
        "Drive the passenger to the stand with that initial.\n",
        ("down", "up", "right", "left", "pickup", "dropoff"),
        _ride,
    ),
}


class GymGame:
    """FrozenLake, Blackjack and Taxi have words of their own. Any other game shows its observations as they print.

    A reply that names no action leaves the game as it is, and earns `illegal`.

    Args:
      name: as for `gymnasium.make`, which also gets `args`.
      legal: holds sampling to the actions that `info["action_mask"]` allows, or else to all actions.
      illegal: see above.
      actions: a word for each.
      describe: gives text for an observation and the unwrapped environment.
    """

    # Phrases that are worth a token each, in a vocabulary made from scratch.
    words = (
        *dict.fromkeys(f"{action}\n" for game in _GAMES.values() for action in game.actions),
        *(_cell(row, column) for row in range(8) for column in range(8)),
        *(f"You have {total}. " for total in range(4, 32)),
        *(f"The dealer shows {card}.\n" for card in range(1, 11)),
        *(f"{lead} {stand}. " for lead in ("Passenger:", "Going to") for stand in _STANDS),
        "An ace counts 11. ",
    )

    def __init__(
        self,
        name: str,
        *,
        legal: bool = False,
        illegal: float = -1.0,
        actions: Sequence[str] = (),
        describe: Callable[[Any, Any], str] | None = None,
        args: Mapping[str, Any] | None = None,
    ):
        self.name = name
        self.legal = legal
        self.illegal = illegal
        self.args = dict(args or {})
        with making(name):
            env = library("gymnasium").make(name, **self.args)
        space = env.action_space
        self._idle = collections.deque([env])  # making Taxi takes longer than playing it
        require(type(space).__name__ == "Discrete", f"{name} takes {space}. A language model needs Discrete actions.")
        game = _GAMES.get(env.spec.name, _Game("", tuple(map(str, range(space.n))), lambda seen, _: f"{seen}\n"))
        self.actions = [x.lower() for x in actions or game.actions]
        self.describe = describe or game.describe
        require(len({*self.actions}) == len(self.actions) == space.n, f"{name} needs {space.n} different action names.")
        rows = [b"".join(row).decode() for row in getattr(env.unwrapped, "desc", ())]
        self.args |= {"desc": rows} if game is _LAKE else {}  # a random map is drawn once
        self._ends_in_a_prize = env.spec.name in _GAMES
        chart = "".join(f"{row}\n" for row in rows)
        self.prompt = f"{game.goal}{chart}Reply with one of: {', '.join(self.actions)}.\n"

    def reset(self, task: dict[str, Any], seed: int) -> Step:
        try:
            env = self._idle.pop()
        except IndexError:
            env = library("gymnasium").make(self.name, disable_env_checker=True, **self.args)
        return self._shown(env, *env.reset(seed=seed))

    def step(self, state: _State, action: str) -> Step:
        env = state.env
        word = action.strip().rstrip(".").lower()
        if word not in self.actions:
            return Step(state, state.text, self.illegal, legal=False, solved=False, choices=state.choices)
        seen, reward, done, cut, info = env.step(env.action_space.start + self.actions.index(word))
        solved = done and reward > 0 if self._ends_in_a_prize else None
        return self._shown(env, seen, info)._replace(reward=reward, done=done, truncated=cut, solved=solved)

    def close(self, state: _State) -> None:
        self._idle.append(state.env)

    def _shown(self, env: Any, seen: Any, info: Mapping[str, Any]) -> Step:
        allowed = zip(self.actions, info.get("action_mask", [True] * len(self.actions)), strict=True)
        choices = tuple(f"{action}\n" for action, possible in allowed if possible and self.legal)
        text = self.describe(seen, env.unwrapped)
        return Step(_State(env, text, choices), text, choices=choices)
