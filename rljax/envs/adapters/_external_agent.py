"""An agent that calls an OpenAI-compatible endpoint, as an environment.

The roles are reversed: the agent's requests are the observations, and the policy's replies answer them.
"""

import asyncio
import dataclasses
import functools
import inspect
import json
import numbers
from collections.abc import Awaitable, Callable

from rljax.chat.messages import Message
from rljax.data.json_rows import Row
from rljax.data.values import brief
from rljax.envs._calling import start_in_thread
from rljax.envs.adapters import _chat_endpoint
from rljax.envs.adapters._chat_endpoint import Answer, Inbox, PendingRequest
from rljax.envs.protocol import Action, Step
from rljax.errors import UsageError, require
from rljax.rewards.failures import CutOff, Failure


@dataclasses.dataclass
class _Run:
    """The state of an episode: one call of the agent."""

    inbox: Inbox
    agent: asyncio.Task[float]
    pending: PendingRequest | None = None  # what the next reply answers
    turns: int = 0
    chat: list[str] = dataclasses.field(default_factory=list)  # the keys of the last request's messages, and its answer
    # The turn that wrote a message, by its key. Two turns can write the same, so its place in the chat is tried first.
    turn_by_key: dict[str, int] = dataclasses.field(default_factory=dict)
    turn_by_place: dict[tuple[int, str], int] = dataclasses.field(default_factory=dict)

    def turn_that_wrote(self, place: int, key: str) -> int | None:
        return self.turn_by_place.get((place, key), self.turn_by_key.get(key))


@dataclasses.dataclass
class ExternalAgent:
    """An episode is a call of `agent(task, base_url, api_key)`, which returns its reward. Each request is a turn.

    It may be `async`, or else gets a thread. Beyond `env.max_turns` or `env.max_tokens`, its requests fail with
    "context_length_exceeded". If it then returns a reward, that counts; if it raises, it gets the lowest score.
    """

    agent: Callable[[Row, str, str], float | Awaitable[float]]

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.agent).bind({}, "", "")
        except TypeError as error:
            raise UsageError(f"An agent is a function of (task, base_url, api_key): {error}.") from error

    async def reset(self, task: Row, seed: int) -> Step:
        inbox = Inbox(_chat_endpoint.endpoint())
        run = _Run(inbox, asyncio.create_task(self._run(task, inbox)))
        try:
            step = await _next_step(run)
            require(not step.done, "The agent returned without a request to the endpoint that it was given.")
        except BaseException:
            await self.close(run)
            raise
        return step

    async def step(self, run: _Run, action: Action) -> Step:
        assert run.pending
        message, is_whole = _chat_endpoint.as_message(action, run.pending.request, run.turns)
        key = _key(_chat_endpoint.canonical(message))
        if is_whole:  # only then may the sampled tokens stand for it in a later request
            run.turn_by_key[key] = run.turns
            run.turn_by_place[len(run.chat), key] = run.turns
        run.chat.append(key)
        run.turns += 1
        run.pending.answer.set_result(Answer(message, action))
        return await _next_step(run)

    async def last_reward(self, run: _Run) -> float:
        """Refuses the agent's further requests, and waits for the reward that it then returns."""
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
            result = await asyncio.wrap_future(start_in_thread(call))
            reward: object = await result if inspect.isawaitable(result) else result
        except SystemExit as error:  # only its episode ends
            raise RuntimeError(f"the agent exited with {error.code}") from error
        finally:
            inbox.put_nowait(None)  # no more requests will come
        if not isinstance(reward, numbers.Real):
            raise TypeError(f"an agent must return its reward, not {brief(reward)}")
        return float(reward)


async def _next_step(run: _Run) -> Step:
    """Waits for the agent's next request, or its end. The observation is what is new in the request."""
    run.pending = await run.inbox.get()
    if run.pending is None:
        return Step(run, "", await run.agent, done=True)
    chat = run.pending.request["messages"]
    keys = list(map(_key, chat))
    extends_last_chat = keys[: len(run.chat)] == run.chat
    new_messages = chat[len(run.chat) :] if extends_last_chat else chat
    run.chat = keys

    # An earlier reply is named by its turn, so that the model sees the very tokens that were sampled.
    marked = list(chat)
    for place, key in enumerate(keys[:-1]):
        turn = run.turn_that_wrote(place, key)
        if turn is not None:
            marked[place] = {"turn": turn}
    return Step(run, new_messages or "", request=run.pending.request | {"messages": marked})


def _key(message: Message) -> str:
    """A string that is equal for a message and for the copy of it that an agent sends back."""
    return json.dumps([message["role"], message["content"].strip(), message.get("tool_calls")], sort_keys=True)
