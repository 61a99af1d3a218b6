"""A Gymnasium environment with a few actions, put into words for a language model."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rljax import env_modules
from rljax.data.json_rows import Row
from rljax.envs.protocol import Step
from rljax.errors import require
from rljax.extras import library, making

if TYPE_CHECKING:
    import gymnasium

# Puts an observation into words, given also the unwrapped environment. Both types differ from game to game.
Describe = Callable[..., str]

_STANDS = ("red", "green", "yellow", "blue", "the taxi")  # where Taxi's passenger can be


class _Wording(NamedTuple):
    """How a game is put to the model."""

    goal: str
    actions: tuple[str, ...]
    describe: Describe


class _State(NamedTuple):
    env: "gymnasium.Env"
    text: str  # the last observation in words, since the game may overwrite the array that it came in
    choices: tuple[str, ...]


def _cell(row: int, column: int) -> str:
    return f"Row {row}, column {column}.\n"


def _describe_lake(observation: int, env: Any) -> str:
    return _cell(*divmod(observation, env.ncol))


def _describe_blackjack(observation: tuple[int, int, int], env: Any) -> str:
    total, dealers_card, has_usable_ace = observation
    ace = "An ace counts 11. " if has_usable_ace else ""
    return f"You have {total}. {ace}The dealer shows {dealers_card}.\n"


def _describe_taxi(observation: int, env: Any) -> str:
    row, column, passenger, goal = env.decode(observation)
    return f"Passenger: {_STANDS[passenger]}. Going to {_STANDS[goal]}. {_cell(row, column)}"


def _describe_any(observation: object, env: object) -> str:
    return f"{observation}\n"


_LAKE = _Wording(
    "Cross the ice to G, and avoid the holes, H.\n",
    ("left", "down", "right", "up"),
    _describe_lake,
)
_GAMES = {
    "FrozenLake": _LAKE,
    "FrozenLake8x8": _LAKE,
    "Blackjack": _Wording(
        "Get nearer to 21 than the dealer, but not above it.\n", ("stick", "hit"), _describe_blackjack
    ),
    "Taxi": _Wording(
        "Drive the passenger to the stand with that initial.\n",
        ("down", "up", "right", "left", "pickup", "dropoff"),
        _describe_taxi,
    ),
}


class GymGame:
    """A Gymnasium environment with `Discrete` actions, played in words.

    FrozenLake, Blackjack and Taxi come with their wording. Any other game shows its observations as they print.

    Args:
      name: as for `gymnasium.make`, which also gets `args`.
      legal: holds sampling to the actions that `info["action_mask"]` allows, or else to all actions.
      illegal: the reward for a reply that names no action. Such a reply leaves the game as it is.
      actions: a word for each action.
      describe: `describe(observation, unwrapped environment)` gives the text that the model sees.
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
        describe: Describe | None = None,
        args: Mapping[str, object] | None = None,
    ):
        self.name = name
        self.legal = legal
        self.illegal = illegal
        self.args = dict(args or {})
        env_modules.find_in_current_folder(name)
        with making(name):
            env = library("gymnasium").make(name, **self.args)
        self._idle = collections.deque([env])  # instances are reused, since making Taxi takes longer than playing it
        space = env.action_space
        require(type(space).__name__ == "Discrete", f"{name} takes {space}. A language model needs Discrete actions.")
        self._first_action = space.start

        self._is_known = env.spec.name in _GAMES
        if self._is_known:
            wording = _GAMES[env.spec.name]
        else:
            wording = _Wording("", tuple(map(str, range(space.n))), _describe_any)
        self.actions = [action.lower() for action in actions or wording.actions]
        self.describe = describe or wording.describe
        distinct = len(set(self.actions))
        require(distinct == len(self.actions) == space.n, f"{name} needs {space.n} different action names.")

        map_rows = [b"".join(row).decode() for row in getattr(env.unwrapped, "desc", ())]
        if wording is _LAKE:  # a random map is drawn once, and all instances get that one
            self.args["desc"] = map_rows
        game_map = "".join(f"{row}\n" for row in map_rows)
        self.prompt = f"{wording.goal}{game_map}Reply with one of: {', '.join(self.actions)}.\n"

    def reset(self, task: Row, seed: int) -> Step:
        try:
            env = self._idle.pop()
        except IndexError:
            env = library("gymnasium").make(self.name, disable_env_checker=True, **self.args)
        observation, info = env.reset(seed=seed)
        return self._in_words(env, observation, info)

    def step(self, state: _State, action: str) -> Step:
        word = action.strip().rstrip(".").lower()
        if word not in self.actions:
            return Step(state, state.text, self.illegal, legal=False, solved=False, choices=state.choices)
        observation, reward, done, truncated, info = state.env.step(self._first_action + self.actions.index(word))
        step = self._in_words(state.env, observation, info)
        # Each of the known games is won if it ends on a positive reward.
        solved = (done and float(reward) > 0) if self._is_known else None
        return step._replace(reward=float(reward), done=done, truncated=truncated, solved=solved)

    def close(self, state: _State) -> None:
        self._idle.append(state.env)

    def _in_words(self, env: "gymnasium.Env", observation: object, info: Mapping[str, Any]) -> Step:
        choices: tuple[str, ...] = ()
        if self.legal:
            mask = info.get("action_mask", [True] * len(self.actions))
            choices = tuple(f"{action}\n" for action, allowed in zip(self.actions, mask, strict=True) if allowed)
        text = self.describe(observation, env.unwrapped)
        return Step(_State(env, text, choices), text, choices=choices)
