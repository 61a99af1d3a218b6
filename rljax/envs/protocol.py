"""The interface of a text environment, and functions that call one and check what it returns."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from rljax.chat import Reply
from rljax.chat.contexts import Request
from rljax.chat.replies import ReplyText
from rljax.data.json_rows import Row
from rljax.data.values import Text, brief
from rljax.envs import _observations, _sharing
from rljax.envs._calling import call_blocking


class Environment(Protocol):
    """A text environment. One object serves many episodes at once, so what belongs to an episode is in its state.

    Both methods may be `async`. docs/environments.md lists the optional ones, such as `close(state)`.
    """

    @property
    def reset(self) -> Callable[..., object]:
        """`reset(task, seed)` starts an episode, and returns `(state, observation)` or a `Step`."""

    @property
    def step(self) -> Callable[..., object]:
        """`step(state, action)` returns `(state, observation, reward, done)` or a `Step`."""


class Step(NamedTuple):
    """The result of an environment's `step(state, action)`. A plain tuple of the first four fields also works."""

    state: object  # the environment's own; it is handed back at the next turn
    observation: Text  # text or messages. An environment may also give an image, or a list of texts and images.
    reward: float = 0.0
    done: bool = False  # the episode has terminated
    truncated: bool = False  # a limit of the environment's own has cut it off
    legal: bool = True  # the action could be carried out
    solved: bool | None = None  # by default, `correct.at` decides
    anchor: str | None = None  # equal for states that are the same; by default, the observation
    choices: tuple[str, ...] = ()  # if any, the next reply is sampled from among these
    request: Request | None = None  # if any, the model is shown this whole chat, in place of the episode so far
    role: str = ""  # in a game of several roles: whose turn it is, and so who sees the observation
    rewards: Mapping[str, float] | None = None  # in such a game: what this turn gives to each role, by name


class Action(ReplyText):
    """What `step` is given: a string with a reply's answer, without its reasoning. `reply` has all of its parts."""

    thinks: bool = False  # the model's chat template has a place for reasoning
    finished: bool = True  # the reply did not run into a limit on tokens
    tokens: tuple[int, int] = (0, 0)  # the lengths of its context and of the reply

    @classmethod
    def of_reply(cls, reply: Reply) -> "Action":
        action = cls(reply.answer)
        action.reply = reply
        return action


def reset(env: Environment, task: Row, seed: int) -> Step:
    """Starts an episode. If the environment's result is malformed, the episode is closed and this raises."""
    result = call_blocking(env.reset, dict(task), seed)
    try:
        return _as_step(result, 2, "reset must return (state, observation)")
    except (TypeError, ValueError):
        if isinstance(result, tuple | list) and result:
            close(env, result[0])
        raise


def step(env: Environment, state: object, action: str) -> Step:
    """Plays one turn."""
    result = call_blocking(env.step, state, action)
    return _as_step(result, 4, "step must return (state, observation, reward, done)")


def last_reward(env: Environment, state: object) -> float | None:
    """Asks for the final reward of an episode that a limit has cut off. It is None if the environment gives none."""
    reward = call_blocking(env.last_reward, state) if hasattr(env, "last_reward") else None
    if reward is None:
        return None
    _check_reward(reward)
    return float(reward)


def fork(env: Environment, state: object) -> object:
    """Asks for a state that can go on apart from this one. Raises ValueError if the two share something mutable."""
    copy = call_blocking(env.fork, state)  # type: ignore[attr-defined]
    if copy is None and state is not None:
        raise ValueError("it must return the new state, not None")
    shared = _sharing.shared_part(state, copy)
    if shared:
        raise ValueError(
            f"the new state shares {shared}, with the old one. Copy that too, as copy.deepcopy does; or if it never "
            "changes, keep it in a tuple or on the environment"
        )
    return copy


def close(env: Environment, state: object) -> None:
    """Releases what an episode holds."""
    if hasattr(env, "close"):
        call_blocking(env.close, state)


def _as_step(result: object, tuple_length: int, expected: str) -> Step:
    """Checks an environment's result, and converts its fields to plain Python types that JSON can carry."""
    if not isinstance(result, tuple | list) or not (isinstance(result, Step) or len(result) == tuple_length):
        raise TypeError(f"{expected} or a Step, not {brief(result)}")
    given = Step(*result)
    observation = _observations.read(given.observation)
    for reward in (given.reward, *(given.rewards or {}).values()):
        _check_reward(reward)
    if isinstance(given.choices, str) or not all(isinstance(choice, str) and choice for choice in given.choices):
        raise TypeError(f"choices must be a list of texts, none of them empty, not {brief(given.choices)}")

    return given._replace(
        observation=observation,
        reward=float(given.reward),
        done=bool(given.done),
        truncated=bool(given.truncated),
        legal=bool(given.legal),
        solved=None if given.solved is None else bool(given.solved),
        anchor=str(observation) if given.anchor is None else _observations.as_anchor(given.anchor),
        choices=tuple(given.choices),
        role=str(given.role),
        rewards={str(role): float(reward) for role, reward in given.rewards.items()} if given.rewards else None,
    )


def _check_reward(reward: float) -> None:
    if not math.isfinite(reward):
        raise ValueError(f"a reward must be a finite number, not {reward}")
