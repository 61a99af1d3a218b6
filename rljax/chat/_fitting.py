"""Rewrites a conversation so that a chat template can show all of it.

A template may lack a system role, tools, tool results or a field for reasoning. Whatever it has is used, and the rest
falls back to plain text in user and assistant messages.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from rljax.chat import messages
from rljax.chat._forms import Forms, stand_in
from rljax.chat.calls import RESULT_TAGS, Call, Tool
from rljax.chat.messages import Message
from rljax.chat.reasoning import THINK
from rljax.chat.tools import completed, described
from rljax.errors import UsageError, require


class _MessageShape(NamedTuple):
    """A message without its texts. Whether a template shows a message is taken to depend only on these."""

    role: str
    has_content: bool
    call_count: int


def split_reasoning(message: Message, thinks: bool) -> Message:
    """Moves a <think> block from the start of a message's content to its `reasoning_content`.

    For a model that `thinks`, the block may lack its opening tag, since many templates write that themselves.
    """
    thought, closer, answer = message["content"].partition(THINK.closer)
    if not closer:
        return message
    has_opener = thought.lstrip().startswith(THINK.opener)
    opener_is_implied = (
        thinks and "reasoning_content" not in message and THINK.split(message["content"]).reasoning == thought.strip()
    )
    if not has_opener and not opener_is_implied:
        return message
    result = without_reasoning_field(message) | {"content": answer.lstrip()}
    reasoning = thought.lstrip().removeprefix(THINK.opener).strip()
    if reasoning:
        result["reasoning_content"] = reasoning
    return result


def without_reasoning_field(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "reasoning_content"}


class Fitter:
    """Renders chats under one template, with one set of tools. The messages must be from `messages.standard`."""

    def __init__(self, forms: Forms, tools: Sequence[Tool]):
        self.forms = forms
        self.tools = list(tools)
        self._writes_calls = functools.lru_cache(1024)(self._reads_back)
        self._check_shape = functools.lru_cache(1024)(self._require_all_shown)

    @functools.cached_property
    def _native_tools(self) -> list[Tool] | None:
        """The tools as the template takes them; None if the system message has to describe them."""
        if not self.forms.has_tools:
            return None
        if not self.tools:
            return []
        for tools in (self.tools, completed(self.tools)):
            if self.forms.lists_tools(tools):
                return tools
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments that give the template its tools."""
        return {"tools": self._native_tools if self.tools else None}

    def render(self, chat: Sequence[Message], **ending: bool) -> str:
        """Returns the chat's text. Raises UsageError if the template would leave a part of the chat out.

        `ending` is `add_generation_prompt` or `continue_final_message`, as in transformers.
        """
        fitted = self._fit_chat(chat)
        text = self.forms.render(fitted, **self.settings, **ending)
        shape = tuple(
            _MessageShape(message["role"], bool(message["content"].strip()), len(message.get("tool_calls", ())))
            for message in fitted
        )
        self._check_shape(shape, "add_generation_prompt" in ending)
        return text

    def _fit_chat(self, chat: Sequence[Message]) -> list[Message]:
        """Returns the chat with only the roles, and the order of roles, that the template accepts."""
        forms = self.forms
        result: list[Message] = []
        after_native_calls = False  # the last reply has calls in the template's own form
        previous_was_recast = False  # the last message had another role, and was made the user's
        for message in self._with_merged_system(chat):
            role = message["role"]
            if role == "assistant":
                message = self.fit_reply(message)
                after_native_calls = "tool_calls" in message
            elif (
                role == "tool" and not after_native_calls and (self._native_tools is None or not forms.has_lone_results)
            ):
                message = {"role": "user", "content": message["content"].join(RESULT_TAGS)}
            elif role == "system" and not self._allows_system_after(result):
                message = {"role": "user", "content": message["content"]}
            is_recast = message["role"] != role

            if not message["content"] and "tool_calls" not in message and not forms.has_empty_messages:
                message = message | {"content": " "}
            user_repeats = bool(result) and message["role"] == result[-1]["role"] == "user"
            if user_repeats and (previous_was_recast or is_recast or not forms.has_repeated_user):
                message = message | {"content": joined(result.pop()["content"], message["content"])}
            result.append(message)
            previous_was_recast = is_recast
        return result

    def _allows_system_after(self, earlier: Sequence[Message]) -> bool:
        if all(message["role"] == "system" for message in earlier):
            return self.forms.has_system
        return self.forms.has_later_system

    def _with_merged_system(self, chat: Sequence[Message]) -> list[Message]:
        """Merges the leading system messages if the template needs that, and adds tools that it cannot list."""
        count = next((i for i, message in enumerate(chat) if message["role"] != "system"), len(chat))
        texts = [message["content"] for message in chat[:count]]
        if self.tools and self._native_tools is None:
            texts.append(described(self.tools))
        elif count < 2 or self.forms.has_several_systems:
            return list(chat)
        return [{"role": "system", "content": joined(*texts)}, *chat[count:]]

    def fit_reply(self, message: Message) -> Message:
        """Returns an assistant's message with its reasoning and its calls where the template will show them."""
        forms = self.forms
        if len(message) == 2 and THINK.closer not in message["content"]:  # just a role and an answer
            return message
        if forms.reasoning_field or not forms.marks.are_tags:
            message = split_reasoning(message, thinks=True)
        elif message["content"].lstrip().startswith(THINK.opener):
            message = without_reasoning_field(message)  # the content has it already
        message = dict(message)
        reasoning = message.pop("reasoning_content", "")
        if reasoning and forms.reasoning_field:
            message[forms.reasoning_field] = reasoning
        elif reasoning:
            message["content"] = forms.marks.around(reasoning.strip()) + message["content"]
        if "tool_calls" in message and not self.writes_calls(message):
            message["content"] = messages.with_tagged_calls(message)
            del message["tool_calls"]
        return message

    def writes_calls(self, message: Message) -> bool:
        """Whether the template's own form for calls holds the whole message.

        Some have room for only one call, or for no text beside it.
        """
        if self._native_tools is None or not self.forms.syntax:
            return False
        return self._writes_calls(json.dumps(message, default=str))

    def _reads_back(self, message_json: str) -> bool:
        """Whether the message survives being written by the template and parsed again. It is JSON, to be cached."""
        forms = self.forms
        assert forms.syntax
        message = json.loads(message_json)
        written = forms.reply(message, **self.settings).removesuffix(forms.last_ending).removesuffix(forms.call_ending)
        calls, rest = forms.syntax(forms.marks.split(written).answer, self.tools)
        wanted = messages.calls_of(message)
        keeps_calls = len(calls) == len(wanted) and all(map(_same_call, calls, wanted))
        reasoning, content = forms.marks.split(message["content"])
        # A thinking model's template may drop the reasoning: `_writing` then puts it before what the template keeps.
        return keeps_calls and content.strip() in rest and (forms.thinks or (reasoning or "") in written)

    def _require_all_shown(self, shape: tuple[_MessageShape, ...], add_generation_prompt: bool) -> None:
        """Raises UsageError if the template drops a message or a call from a chat of this shape.

        Each text is replaced with a stand-in, since a real one could be in the result by chance, or be trimmed.
        """
        chat: list[Message] = []
        wanted = {}  # each stand-in, and what the error calls it
        for i, (role, has_content, call_count) in enumerate(shape):
            message: Message = {"role": role, "content": "" if call_count else " "}
            if has_content:
                message["content"] = stand_in(i)
                wanted[stand_in(i)] = f"message {i + 1}, which has the role {role!r}"
            for _ in range(call_count):
                name = f"tool{stand_in(len(shape) + len(wanted))}"
                message.setdefault("tool_calls", []).append(Call(name, {}).entry())
                wanted[name] = f"a tool call of message {i + 1}"
            chat.append(message)
        try:
            text = self.forms.render(
                messages.standard(chat), add_generation_prompt=add_generation_prompt, **self.settings
            )
        except UsageError:  # the template inspects the texts themselves, and it accepted the real ones
            return
        for mark, what in wanted.items():
            require(mark in text, f"The chat template leaves out {what}.")


def joined(*texts: str) -> str:
    """Joins the texts that are not empty as paragraphs."""
    return "\n\n".join(filter(None, texts))


def _same_call(found: Call | str, wanted: Call) -> bool:
    """Compares calls, also by the text of their arguments: a syntax without quotes cannot tell "7" from 7."""

    def as_text(arguments: dict[str, Any]) -> dict[str, str]:
        return {
            key: value if isinstance(value, str) else json.dumps(value, sort_keys=True)
            for key, value in arguments.items()
        }

    if isinstance(found, str) or found.name != wanted.name:
        return False
    return found.arguments == wanted.arguments or as_text(found.arguments) == as_text(wanted.arguments)
