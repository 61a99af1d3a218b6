"""What an environment returns, and calling one."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from rljax.chat import Reply
from rljax.chat.contexts import Request
from rljax.chat.replies import ReplyText
from rljax.data.values import Text, brief, messages
from rljax.rewards.scorer import event_loop

# What the present thread has started on the event loop, so that another can cancel it.
AWAITED = contextvars.ContextVar[list[concurrent.futures.Future[Any]]]("awaited")


class Step(NamedTuple):
    """The result of `step(state, action)`. A plain tuple of the first four will do."""

    state: Any
    observation: Text  # text, or a list of messages
    reward: float = 0.0
    done: bool = False  # the episode has come to its true end
    truncated: bool = False  # a limit of the environment's own has cut it off
    legal: bool = True  # the action could be carried out
    solved: bool | None = None  # by default, `correct.at` decides
    anchor: str | None = None  # equal for states that are the same; by default, the observation
    choices: tuple[str, ...] = ()  # if any, the next reply is sampled from among these
    request: Request | None = None  # if any, the model is shown this whole chat, in place of the episode so far


class Action(ReplyText):
    """What `step` is given: a reply's answer, without its reasoning. `reply` has all its parts."""

    thinks: bool = False  # the model's chat template has a place for reasoning
    finished: bool = True  # it did not run into a limit on tokens
    tokens: tuple[int, int] = (0, 0)  # read and written

    @classmethod
    def of_reply(cls, reply: Reply) -> "Action":
        action = cls(reply.answer)
        action.reply = reply
        return action


def called(fn: Callable[..., Any], /, *arguments: Any) -> Any:
    """Calls a function that may be `async`."""
    result = fn(*arguments)
    if not inspect.iscoroutine(result):
        return result
    future = asyncio.run_coroutine_threadsafe(result, event_loop())
    AWAITED.get([]).append(future)
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt


def in_a_thread(call: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """Not in a pool: a call that hangs would keep its worker, and then keep the program from ending."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True, name="rljax-env").start()
    return future


def reset(env: Any, task: dict[str, Any], seed: int) -> Step:
    result = called(env.reset, dict(task), seed)
    try:
        return _checked(result, 2, "reset must return (state, observation)")
    except (TypeError, ValueError):
        if isinstance(result, tuple | list) and result:
            close(env, result[0])
        raise


def step(env: Any, state: Any, action: str) -> Step:
    return _checked(called(env.step, state, action), 4, "step must return (state, observation, reward, done)")


def last_reward(env: Any, state: Any) -> float | None:
    reward = called(env.last_reward, state)
    return None if reward is None else _checked(Step(state, "", reward), 0, "").reward


def close(env: Any, state: Any) -> None:
    if hasattr(env, "close"):
        called(env.close, state)


def _checked(result: Any, least: int, form: str) -> Step:
    if not isinstance(result, Step) and not (isinstance(result, tuple | list) and len(result) == least):
        raise TypeError(f"{form} or a Step, not {brief(result)}")
    state, seen, reward, done, truncated, legal, solved, anchor, choices, request = Step(*result)
    if not isinstance(seen, str | list):
        raise TypeError(f"an observation must be text or messages, not {brief(seen)}")
    if not math.isfinite(reward):
        raise ValueError(f"a reward must be a finite number, not {reward}")
    if isinstance(choices, str) or not all(isinstance(x, str) and x for x in choices):
        raise TypeError(f"choices must be a list of texts, none of them empty, not {brief(choices)}")
    seen = seen.encode(errors="replace").decode() if isinstance(seen, str) else messages(seen, "observation")
    solved = None if solved is None else bool(solved)
    anchor = str(seen if anchor is None else anchor)
    flags = bool(done), bool(truncated), bool(legal)
    return Step(state, seen, float(reward), *flags, solved, anchor, tuple(choices), request)


def normalised(mean_return: float, least: float, average: float, most: float) -> float:
    """LMRL Gym's score (Abdulhai et al. 2023, arXiv:2311.18232): 0, 50 and 100 at these three returns, not clipped."""
    return 50 + 50 * (mean_return - average) / (average - least if mean_return < average else most - average)
