"""Environment classes written for TRL's `environment_factory`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rljax.chat import read_text
from rljax.chat.contexts import Request
from rljax.data.json_rows import Row
from rljax.data.values import as_chat
from rljax.envs._tools import Tools
from rljax.envs.protocol import Step, called
from rljax.errors import require


class _Methods(Tools):
    excused = Exception


@dataclasses.dataclass
class _Played:
    instance: Any
    methods: Tools
    task: Row
    prompt: list[dict[str, Any]]
    completion: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def request(self) -> Request:
        turns = iter(range(len(self.completion)))
        rest = [{"turn": next(turns)} if x["role"] == "assistant" else x for x in self.completion]
        return Request(messages=self.prompt + rest, tools=self.methods.tools)


@dataclasses.dataclass(frozen=True)
class TRL:
    """As in TRL's GRPOTrainer: an instance's public methods are tools, and the text that `reset(**row)` returns is
    added to the prompt's last message. The reward is the sum of its `get_reward()` and of `reward_funcs`.

    Unlike there, each episode has a new instance, on which `close()` is called afterwards if it needs no arguments.

    Attributes:
      factory: makes an instance; or is a dict of such, among which a row's "environment" chooses.
      reward_funcs: as TRL's, with `environments`, `prompts`, `completions` and the columns, for one episode at a time.
    """

    factory: Callable[[], Any] | Mapping[str, Callable[[], Any]]
    reward_funcs: Sequence[Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        for make in self.factory.values() if isinstance(self.factory, Mapping) else [self.factory]:
            instance = make()
            try:
                _methods(instance)
                name = type(instance).__name__
                require(hasattr(instance, "reset"), f"{name} needs a method reset.")
                require(
                    self.reward_funcs or hasattr(instance, "get_reward"), f"{name} needs get_reward, or reward_funcs."
                )
            finally:
                _close(instance)

    def reset(self, task: Row, seed: int) -> Step:
        row = dict(task)
        make = self.factory
        if isinstance(make, Mapping):
            name = row.pop("environment", None)
            require(name in make, f"A row's environment is {name!r}, which is none of {', '.join(make)}.")
            make = make[name]
        instance = make()
        try:
            seen = called(functools.partial(instance.reset, **row)) or ""
            *earlier, last = as_chat(task["prompt"], "user")
            played = _Played(instance, _methods(instance), task, [*earlier, last | {"content": last["content"] + seen}])
        except BaseException:
            _close(instance)
            raise
        return Step(played, seen, request=played.request())

    def step(self, played: _Played, action: str) -> Step:
        step = played.methods.step(None, action)
        reply = read_text(action, played.methods.tools)
        results = [] if isinstance(step.observation, str) else step.observation
        if len(results) == len(reply.valid_calls):
            results = [result | {"name": call.name} for result, call in zip(results, reply.valid_calls, strict=True)]
        played.completion += [reply.completion_message(), *results]
        reward = self.last_reward(played) if step.done else 0.0
        return step._replace(state=played, reward=reward, request=played.request())

    def last_reward(self, played: _Played) -> float:
        one = {name: x for name, x in played.task.items() if name != "prompt"}
        one |= dict(environments=played.instance, prompts=played.prompt, completions=played.completion)
        rewards = [called(functools.partial(fn, **{k: [x] for k, x in one.items()}))[0] for fn in self.reward_funcs]
        rewards += [called(played.instance.get_reward)] if hasattr(played.instance, "get_reward") else []
        require(any(x is not None for x in rewards), "No reward function gave this episode a reward.")
        return sum(x for x in rewards if x is not None)

    def close(self, played: _Played) -> None:
        _close(played.instance)


def _methods(instance: Any) -> Tools:
    # Of the class, since asking the instance would evaluate its properties.
    names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction)]
    public = [name for name in names if name[0] != "_" and name not in ("reset", "get_reward")]
    return _Methods(functions=[getattr(instance, name) for name in public], max_characters=1 << 30)


def _close(instance: Any) -> None:
    if callable(close := getattr(instance, "close", None)):
        parameters = inspect.signature(close).parameters.values()
        if all(x.default is not x.empty or x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters):
            called(close)
