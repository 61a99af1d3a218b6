"""Python functions as tools."""

import dataclasses
import inspect
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pydantic

from rljax.chat import Call, read_text
from rljax.envs.protocol import Step, called
from rljax.errors import UsageError, require
from rljax.rewards.failures import Failure

_MOST_CALLS = 16  # in one reply


@dataclasses.dataclass(kw_only=True)
class Tools:
    """Answers each reply's tool calls. A reply without one ends the episode, and is what reward functions grade.

    A call that is malformed, has the wrong arguments or raises ValueError gets the reason as its result. Any other
    exception is taken as the tool's own fault, and costs the episode.

    Attributes:
      functions: plain or `async`. Their signatures and docstrings describe them to the model.
      call_reward: for a turn whose calls all succeed.
      error_reward: for any other turn with calls.
      max_characters: of a result, beyond which it is cut.
    """

    functions: Sequence[Callable[..., Any]] = ()
    call_reward: float = 0.0
    error_reward: float = 0.0
    max_characters: int = 2000
    excused: ClassVar[type[Exception]] = ValueError

    def __post_init__(self) -> None:
        names = [getattr(fn, "__name__", "") for fn in self.functions]
        require(all(map(str.isidentifier, names)), f"Each tool must be a function with a name. These have: {names}.")
        require(len(set(names)) == len(names), f"Two tools have the same name: {names}.")
        self.workers = min((getattr(fn, "workers", math.inf) for fn in self.functions), default=math.inf)
        self.adapters = {}
        self.tools = []
        for name, fn in zip(names, self.functions, strict=True):
            try:
                self.adapters[name] = pydantic.TypeAdapter(fn)  # type: ignore[arg-type]
                parameters = self.adapters[name].json_schema()
            except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
                raise UsageError(f"The arguments of the tool {name} cannot be written as JSON: {error}") from error
            require(parameters["type"] == "object", f"The tool {name} must take all its arguments by name.")
            parameters.pop("additionalProperties", None)
            for described in parameters["properties"].values():
                described.pop("title", None)
            schema = {"name": name, "description": inspect.getdoc(fn) or "", "parameters": parameters}
            self.tools.append({"type": "function", "function": schema})

    def reset(self, task: dict[str, Any], seed: int) -> tuple[None, str]:
        return None, ""

    def step(self, state: None, action: str) -> Step:
        calls = read_text(action, self.tools).calls if self.tools else ()
        if not calls:
            return Step(state, "", done=True)
        if len(calls) > _MOST_CALLS:
            calls = (f"a reply may make at most {_MOST_CALLS} calls",)
        results, worked = zip(*map(self._answer, calls), strict=True)
        seen = [{"role": "tool", "content": self._cut(text)} for text in results]
        return Step(state, seen, self.call_reward if all(worked) else self.error_reward, legal=all(worked))

    def _answer(self, call: Call | str) -> tuple[str, bool]:
        if isinstance(call, str):
            return f"Error: {call}.", False
        if call.name not in self.adapters:
            return f"Error: there is no tool {call.name!r}. There are: {', '.join(self.adapters)}.", False
        try:
            result = called(self.adapters[call.name].validate_python, call.arguments)
        except pydantic.ValidationError as error:
            return "Error: " + "; ".join(f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors()), False
        except self.excused as error:
            if not Failure.of(error).of_reply:  # an outage, which is no answer to this call
                raise
            return f"Error: {error}", False
        return result if isinstance(result, str) else json.dumps(result, default=str, ensure_ascii=False), True

    def _cut(self, text: str) -> str:
        text = text if len(text) <= self.max_characters else f"{text[: self.max_characters]} [cut]"
        return text.encode(errors="replace").decode()
