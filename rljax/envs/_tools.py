"""An environment in which the model calls Python functions as tools."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import pydantic

from rljax import images
from rljax.chat import Call, read_text
from rljax.data.json_rows import Row
from rljax.envs import _observations
from rljax.envs._calling import call_blocking
from rljax.envs.protocol import Step
from rljax.errors import UsageError, require
from rljax.rewards.failures import Failure

_MOST_CALLS = 16  # in one reply


class _Answer(NamedTuple):
    text: str
    succeeded: bool


@dataclasses.dataclass(kw_only=True)
class Tools:
    """An environment that runs the tool calls in each reply, and shows the model their results.

    A reply without a tool call ends the episode, and is the answer that reward functions grade. If a call is malformed,
    has the wrong arguments or raises ValueError, the model is shown the reason as the call's result. Any other
    exception counts as a fault in the tool, and the episode fails.

    Attributes:
      functions: the tools, as plain or `async` functions. Their signatures and docstrings describe them to the model.
      call_reward: the reward for a turn whose calls all succeed.
      error_reward: the reward for any other turn with calls.
      max_characters: a result's text is truncated to this length. All its images are kept.
    """

    functions: Sequence[Callable[..., object]] = ()
    call_reward: float = 0.0
    error_reward: float = 0.0
    max_characters: int = 2000
    reported_errors: ClassVar[type[Exception]] = ValueError  # the exceptions that the model is shown

    def __post_init__(self) -> None:
        names = [getattr(fn, "__name__", "") for fn in self.functions]
        require(
            all(map(str.isidentifier, names)),
            f"Each tool must be a function with a name, so not a lambda. The tools' names are: {names}.",
        )
        require(len(set(names)) == len(names), f"Two tools have the same name: {names}.")
        self.workers = min((getattr(fn, "workers", math.inf) for fn in self.functions), default=math.inf)
        self.adapters = {}  # each checks a call's arguments, and then makes the call
        self.tools = []  # in OpenAI's format
        for name, fn in zip(names, self.functions, strict=True):
            try:
                self.adapters[name] = pydantic.TypeAdapter(fn)  # type: ignore[arg-type]
                parameters = self.adapters[name].json_schema()
            except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
                raise UsageError(f"The arguments of the tool {name} cannot be written as JSON: {error}") from error
            require(parameters["type"] == "object", f"The tool {name} must take all its arguments by name.")
            _drop_boilerplate(parameters)
            schema = {"name": name, "description": inspect.getdoc(fn) or "", "parameters": parameters}
            self.tools.append({"type": "function", "function": schema})

    def reset(self, task: Row, seed: int) -> tuple[None, str]:
        return None, ""

    def fork(self, state: None) -> None:
        """There is no state to copy, so no call is made again. Whatever the tools change, all episodes share."""
        require(state is None, f"{type(self).__name__} keeps a state, so it needs a fork(state) of its own")

    def step(self, state: None, action: str) -> Step:
        calls = read_text(action, self.tools).calls if self.tools else ()
        if not calls:
            return Step(state, "", done=True)
        if len(calls) > _MOST_CALLS:
            answers = [_error(f"a reply may make at most {_MOST_CALLS} calls.")]
        else:
            answers = [self._answer(call) for call in calls]
        observation = [{"role": "tool", "content": self._cut(answer.text)} for answer in answers]
        succeeded = all(answer.succeeded for answer in answers)
        return Step(state, observation, self.call_reward if succeeded else self.error_reward, legal=succeeded)

    def _answer(self, call: Call | str) -> _Answer:
        """Makes one call. In place of a malformed call, there is a string that says what is wrong with it."""
        if isinstance(call, str):
            return _error(f"{call}.")
        if call.name not in self.adapters:
            return _error(f"there is no tool {call.name!r}. There are: {', '.join(self.adapters)}.")
        try:
            result = call_blocking(self.adapters[call.name].validate_python, call.arguments)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()]
            return _error("; ".join(problems))
        except self.reported_errors as error:
            if not Failure.of(error).of_reply:  # an outage, which is no answer to this call
                raise
            return _error(str(error))
        return _Answer(_observations.of_tool(result), succeeded=True)

    def _cut(self, text: str) -> str:
        kept = []
        room = self.max_characters
        for piece in images.split(text):
            if not isinstance(piece, str):
                kept.append(images.as_text(piece, lasting=False))
                continue
            if room >= 0:
                kept.append(piece if len(piece) <= room else f"{piece[:room]} [cut]")
            room -= len(piece)
        return "".join(kept).encode(errors="replace").decode()  # no tokenizer takes a lone surrogate


def _error(reason: str) -> _Answer:
    return _Answer(f"Error: {reason}", succeeded=False)


def _drop_boilerplate(parameters: dict[str, Any]) -> None:
    """Removes from pydantic's schema the keys that would only lengthen the prompt."""
    parameters.pop("additionalProperties", None)
    for described in parameters["properties"].values():
        described.pop("title", None)
