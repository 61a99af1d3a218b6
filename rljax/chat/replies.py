"""A model's reply, read into its reasoning, its content and its calls."""

import dataclasses
import re
from collections.abc import Sequence

from rljax.chat.calls import ARGUMENTS, BARE, NO_MATCH, TAGGED, Call, Syntax, Tool
from rljax.chat.messages import REASONING_FIELDS, Message, Prompt
from rljax.chat.reasoning import THINK, Marks


@dataclasses.dataclass(frozen=True)
class Reply:
    """A model's reply, parsed.

    In `text` and `answer`, every model's reasoning is in <think> tags and its calls are in <tool_call> tags, whatever
    marks it really wrote.

    Attributes:
      text: the whole reply, with any <think> that the chat template wrote for the model.
      answer: all but the reasoning. It is empty if the reasoning never ended.
      content: the answer without its calls.
      reasoning: the reasoning without its marks; None if there is none.
      calls: each tool call, or for a malformed one a text that says what is wrong.
      completion: what a reward function gets: `text`, less any reasoning that had other marks than <think> tags.
      tokens: the tokens as sampled, with any stop token.
      spelling: the text of those tokens, as a chat template would have to show it.
      follows: the last characters of the reply's context.
    """

    text: str
    answer: str
    content: str
    reasoning: str | None
    calls: tuple[Call | str, ...]
    completion: str
    tokens: list[int] = dataclasses.field(default_factory=list)
    spelling: str = ""
    follows: str = ""

    @property
    def valid_calls(self) -> list[Call]:
        """The calls if all are well formed, and otherwise none."""
        calls = [call for call in self.calls if isinstance(call, Call)]
        return calls if len(calls) == len(self.calls) else []

    @property
    def is_still_thinking(self) -> bool:
        """Whether the reply ended inside its reasoning."""
        return self.reasoning is not None and not self.answer and not self.completion.rstrip().endswith(THINK.closer)

    def message(self) -> Message:
        """Returns the reply as a message, with any `reasoning_content` and `tool_calls`.

        A malformed call stays in the content.
        """
        message: Message = {"role": "assistant", "content": self.content if self.valid_calls else self.answer}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.valid_calls:
            message["tool_calls"] = [call.entry() for call in self.valid_calls]
        return message

    def as_completion(self) -> "ReplyText":
        """Returns `completion`, as a string from which `read_text` gets this reply back."""
        return ReplyText.of(self.completion, self)

    def completion_message(self) -> Message:
        """As `message`, but the content keeps its tags, for reward functions that check them."""
        return self.message() | {"content": self.as_completion()}


class ReplyText(str):
    """A string that remembers the reply which it came from, since text alone may not say where the reasoning was."""

    reply: Reply | None = None

    @classmethod
    def of(cls, text: str, reply: Reply) -> "ReplyText":
        result = cls(text)
        result.reply = reply
        return result


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How one template's model writes a reply. The defaults are those of plain text.

    Attributes:
      marks: what it writes around its reasoning.
      syntax: how it writes tool calls.
      opening: what it writes before its answer.
      closing: what it writes between its answer and its stop token.
      hidden: a pattern of its special tokens, which are removed from the parsed texts.
      may_be_begun: whether a lone </think> ends reasoning. It does where the context is not known.
    """

    marks: Marks = THINK
    syntax: Syntax | None = None
    opening: str = ""
    closing: str = ""
    hidden: str = NO_MATCH
    may_be_begun: bool = False

    def read(self, sampled: str, tools: Sequence[Tool], begun: str = "", own_start: bool = False) -> Reply:
        """Parses the text of a reply.

        Args:
          sampled: the decoded tokens, without the stop token.
          tools: the schemas of the tools that were offered.
          begun: the reasoning marks at the end of the context, from `Marks.begun`.
          own_start: whether the user wrote those marks, and not the template. They are then no part of the reply.
        """
        text = sampled.removesuffix(self.closing)
        if begun and not self.marks.is_open(begun):  # the context has an empty, closed block
            begun = ""
            if not own_start:
                text = text.lstrip()

        native_reasoning = None  # reasoning between other marks than <think> tags
        if self.marks.are_tags:
            text = begun + text.removeprefix(self.opening)
        else:
            native_reasoning, text = self.marks.split(begun + text)
            text = text.removeprefix(self.opening if native_reasoning is None else self.opening.lstrip())

        reasoning, raw_answer = THINK.split(text, self.may_be_begun)
        calls, content, answer = self._parse_answer(raw_answer, tools)
        if text.endswith(raw_answer):
            text = self._visible(text.removesuffix(raw_answer)) + answer
        if own_start:
            text = text.removeprefix(begun)

        completion = text
        if native_reasoning is not None:
            native_reasoning = self._visible(native_reasoning)
            text = THINK.around(native_reasoning) + text
            reasoning = "\n\n".join(filter(None, [native_reasoning, reasoning]))
        return Reply(text, answer, content, reasoning, tuple(calls), completion, spelling=sampled)

    def _parse_answer(self, raw: str, tools: Sequence[Tool]) -> tuple[list[Call | str], str, str]:
        """Returns a reply's `calls`, `content` and `answer`, from the text that follows its reasoning."""
        if self.syntax and self.syntax not in (TAGGED, BARE):
            calls, rest = self.syntax(raw, tools)
            content = self._visible(rest).strip()
            if any(isinstance(call, str) for call in calls):  # a malformed call is shown as it was written
                return calls, content, self._visible(raw)
            if calls:
                return calls, content, content + _tagged(calls)
            raw = rest

        # Any model may write its calls in tags, or as bare JSON.
        calls, rest = TAGGED(raw, tools)
        if not calls and _may_be_bare_call(raw, tools):
            calls, rest = BARE(raw, tools)
            if self.syntax is BARE and calls and all(isinstance(call, Call) for call in calls):
                raw = _tagged(calls)
        answer = raw if calls else self._visible(raw)
        return calls, self._visible(rest), answer

    def _visible(self, text: str) -> str:
        return re.sub(self.hidden, "", text)


def _tagged(calls: Sequence[Call | str]) -> str:
    return "".join(call.tagged() for call in calls if isinstance(call, Call))


def _may_be_bare_call(text: str, tools: Sequence[Tool]) -> bool:
    """Whether JSON mentions a tool or has arguments. Other JSON with a "name" is just an answer."""
    signs = [*ARGUMENTS, *(tool["function"]["name"] for tool in tools)]
    return bool(tools) and any(f'"{sign}"' in text for sign in signs)


def read_text(text: str, tools: Sequence[Tool] = ()) -> Reply:
    """Parses a reply: a completion that a reward got, an action, or any text with <think> and <tool_call> tags."""
    if isinstance(text, ReplyText) and text.reply:
        return text.reply
    return Dialect(may_be_begun=True).read(text, tools)


def whole_text(text: str) -> str:
    """Returns a completion with all its reasoning, including any that a `ReplyText` has only in its `reply`."""
    return text.reply.text if isinstance(text, ReplyText) and text.reply else text


def without_reasoning(text: Prompt) -> Prompt:
    """Removes the reasoning from a completion, or from a chat's replies. Judges and reward models get this."""
    if isinstance(text, str):
        return read_text(text).answer
    result = []
    for message in text:
        if message["role"] == "assistant":
            message = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
            message["content"] = read_text(message.get("content") or "").answer
        result.append(message)
    return result
