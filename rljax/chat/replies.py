"""A model's reply, read into its reasoning, its content and its calls."""

import dataclasses
import re
from collections.abc import Sequence

from rljax.chat.calls import ARGUMENTS, BARE, TAGGED, Call, Syntax, Tool
from rljax.chat.messages import REASONING_FIELDS, Message, Prompt
from rljax.chat.reasoning import THINK, Marks


@dataclasses.dataclass(frozen=True)
class Reply:
    """In `text` and `answer`, every model's reasoning is in <think> tags and its calls in <tool_call> tags.

    Attributes:
      text: all of it, with any <think> that the chat template wrote for it.
      answer: all but the reasoning. It is empty if the reasoning never ended.
      content: the answer without its calls.
      reasoning: None if it has none.
      calls: each call, or what is wrong with it.
      completion: what a reward function gets: `text`, less any reasoning that had other marks than those tags.
      tokens: as sampled, with any stop token.
      spelling: the text of those, as a chat template would have to show it.
      follows: the last characters of its context.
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
        """None of them, if one is malformed."""
        calls = [call for call in self.calls if isinstance(call, Call)]
        return calls if len(calls) == len(self.calls) else []

    @property
    def is_still_thinking(self) -> bool:
        return self.reasoning is not None and not self.answer and not self.completion.rstrip().endswith(THINK.closer)

    def message(self) -> Message:
        """With `reasoning_content` and `tool_calls` if it has any. A malformed call stays in the content."""
        message: Message = {"role": "assistant", "content": self.content if self.valid_calls else self.answer}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.valid_calls:
            message["tool_calls"] = [call.entry() for call in self.valid_calls]
        return message

    def as_completion(self) -> "ReplyText":
        return ReplyText.of(self.completion, self)

    def completion_message(self) -> Message:
        """As `message`, but the content keeps its tags, for reward functions that check them."""
        return self.message() | {"content": self.as_completion()}


class ReplyText(str):
    """Text that knows the reply which it came from, since the text alone may not say where the reasoning was."""

    reply: Reply | None = None

    @classmethod
    def of(cls, text: str, reply: Reply) -> "ReplyText":
        result = cls(text)
        result.reply = reply
        return result


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How one template's model writes a reply. The default is that of plain text.

    Attributes:
      marks: around its reasoning.
      syntax: of its calls.
      opening: before its answer.
      closing: between its answer and its stop token.
      hidden: matches its special tokens, which are no part of any text.
      may_be_begun: whether a lone </think> ends reasoning. It does where the context is not known.
    """

    marks: Marks = THINK
    syntax: Syntax | None = None
    opening: str = ""
    closing: str = ""
    hidden: str = "(?!)"
    may_be_begun: bool = False

    def read(self, sampled: str, tools: Sequence[Tool], begun: str = "", own_start: bool = False) -> Reply:
        """`begun` is as `Marks.begun` gives it. With `own_start`, the user wrote that, and not the template."""
        text = sampled.removesuffix(self.closing)
        if begun and not self.marks.is_open(begun):
            text = text if own_start else text.lstrip()
            begun = ""
        thought = None
        if self.marks.are_tags:
            text = begun + text.removeprefix(self.opening)
        else:
            thought, text = self.marks.split(begun + text)
            text = text.removeprefix(self.opening if thought is None else self.opening.lstrip())
        reasoning, written = THINK.split(text, self.may_be_begun)
        calls, content, answer = self._answer(written, tools)
        if text.endswith(written):
            text = self._visible(text.removesuffix(written)) + answer
        if own_start:
            text = text.removeprefix(begun)
        completion = text
        if thought is not None:
            thought = self._visible(thought)
            text = THINK.around(thought) + text
            reasoning = "\n\n".join(filter(None, [thought, reasoning]))
        return Reply(text, answer, content, reasoning, tuple(calls), completion, spelling=sampled)

    def _answer(self, written: str, tools: Sequence[Tool]) -> tuple[list[Call | str], str, str]:
        """Its calls, its content, and the two together as users see them."""
        if self.syntax and self.syntax not in (TAGGED, BARE):
            calls, rest = self.syntax(written, tools)
            content = self._visible(rest).strip()
            if any(isinstance(call, str) for call in calls):
                return calls, content, self._visible(written)
            if calls:
                return calls, content, content + "".join(call.tagged() for call in calls if isinstance(call, Call))
            written = rest
        calls, rest = TAGGED(written, tools)
        if not calls and _may_be_bare_call(written, tools):
            calls, rest = BARE(written, tools)
            if self.syntax is BARE and calls and all(isinstance(call, Call) for call in calls):
                written = "".join(call.tagged() for call in calls if isinstance(call, Call))
        return calls, self._visible(rest), written if calls else self._visible(written)

    def _visible(self, text: str) -> str:
        return re.sub(self.hidden, "", text)


def _may_be_bare_call(text: str, tools: Sequence[Tool]) -> bool:
    """Other JSON with a "name" is just an answer."""
    signs = [*ARGUMENTS, *(tool["function"]["name"] for tool in tools)]
    return bool(tools) and any(f'"{sign}"' in text for sign in signs)


def read_text(text: str, tools: Sequence[Tool] = ()) -> Reply:
    """The parts of a reply: a completion's or an action's, or any text with <think> and <tool_call> tags."""
    if isinstance(text, ReplyText) and text.reply:
        return text.reply
    return Dialect(may_be_begun=True).read(text, tools)


def whole_text(text: str) -> str:
    """With any reasoning that a `ReplyText` only knows of."""
    return text.reply.text if isinstance(text, ReplyText) and text.reply else text


def without_reasoning(text: Prompt) -> Prompt:
    """A completion, or the assistant's messages of a chat, as judges and reward models see them."""
    if isinstance(text, str):
        return read_text(text).answer
    result = []
    for message in text:
        if message["role"] == "assistant":
            message = {key: x for key, x in message.items() if key not in REASONING_FIELDS}
            message["content"] = read_text(message.get("content") or "").answer
        result.append(message)
    return result
