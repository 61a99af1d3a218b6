"""An agent that talks to an OpenAI-compatible endpoint, turned inside out to be an environment."""

import asyncio
import dataclasses
import functools
import inspect
import json
import numbers
from collections.abc import Callable
from typing import Any

from rljax.data.json_rows import Row
from rljax.data.values import brief
from rljax.envs.adapters import _chat_endpoint
from rljax.envs.adapters._chat_endpoint import Asked, Inbox
from rljax.envs.protocol import Action, Step, in_a_thread
from rljax.errors import require
from rljax.rewards.failures import CutOff, Failure


@dataclasses.dataclass
class _Run:
    inbox: Inbox
    agent: asyncio.Task[Any]
    asked: Asked | None = None  # what the next reply answers
    turns: int = 0
    # The turn that wrote a message, by its text; and by its place too, since two turns can write the same.
    said: dict[Any, int] = dataclasses.field(default_factory=dict)
    chat: list[str] = dataclasses.field(default_factory=list)  # the last request and its answer


@dataclasses.dataclass
class ExternalAgent:
    """An episode is a call of `agent(task, base_url, api_key)`, which returns its reward. Each request is a turn.

    It may be `async`, or else gets a thread. Beyond `env.max_turns` or `env.max_tokens`, its requests fail with
    "context_length_exceeded". If it then returns a reward, that counts; if it raises, it gets the lowest score.
    """

    agent: Callable[..., Any]

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.agent).bind({}, "", "")
        except TypeError as error:
            require(False, f"An agent is a function of (task, base_url, api_key): {error}.")

    async def reset(self, task: Row, seed: int) -> Step:
        inbox = Inbox(_chat_endpoint.endpoint())
        run = _Run(inbox, asyncio.create_task(self._run(task, inbox)))
        try:
            step = await _next(run)
            require(not step.done, "The agent returned without a request to the endpoint that it was given.")
        except BaseException:
            await self.close(run)
            raise
        return step

    async def step(self, run: _Run, action: Action) -> Step:
        assert run.asked
        message, is_whole = _chat_endpoint.as_message(action, run.asked.request, run.turns)
        run.chat.append(_key(_chat_endpoint.plain(message)))
        if is_whole:
            run.said[run.chat[-1]] = run.said[len(run.chat) - 1, run.chat[-1]] = run.turns
        run.turns += 1
        run.asked.answer.set_result((message, action))
        return await _next(run)

    async def last_reward(self, run: _Run) -> float:
        run.inbox.refuse()
        await asyncio.wait([run.agent])
        error = run.agent.exception()
        if error and Failure.of(error).of_reply:
            raise CutOff(f"the agent met env.max_turns or env.max_tokens, and then raised {type(error).__name__}")
        return run.agent.result()

    async def close(self, run: _Run) -> None:
        run.agent.cancel()
        run.inbox.close()
        await asyncio.gather(run.agent, return_exceptions=True)

    async def _run(self, task: Row, inbox: Inbox) -> float:
        call = functools.partial(self.agent, task, inbox.endpoint.url, inbox.key)
        try:
            reward = await asyncio.wrap_future(in_a_thread(call))
            reward = await reward if inspect.isawaitable(reward) else reward
        except SystemExit as error:  # only its episode ends
            raise RuntimeError(f"the agent exited with {error.code}") from error
        finally:
            inbox.put_nowait(None)
        if not isinstance(reward, numbers.Real):
            raise TypeError(f"an agent must return its reward, not {brief(reward)}")
        return float(reward)


async def _next(run: _Run) -> Step:
    """Waits for the agent's next request, or its end. The observation is what is new in the request."""
    run.asked = await run.inbox.get()
    if run.asked is None:
        return Step(run, "", await run.agent, done=True)
    chat = run.asked.request["messages"]
    keys = list(map(_key, chat))
    new = chat[len(run.chat) :] if keys[: len(run.chat)] == run.chat else chat
    run.chat = keys
    turns = [run.said.get((i, key), run.said.get(key)) for i, key in enumerate(keys[:-1])] + [None]
    marked = [x if turn is None else {"turn": turn} for x, turn in zip(chat, turns, strict=True)]
    return Step(run, new or "", request=run.asked.request | {"messages": marked})


def _key(message: dict[str, Any]) -> str:
    return json.dumps([message["role"], message["content"].strip(), message.get("tool_calls")], sort_keys=True)
