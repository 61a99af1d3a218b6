"""Fitting a conversation to a template: in its own forms where it has them, and otherwise in the fallback's."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from rljax.chat import messages
from rljax.chat._forms import Forms, stand_in
from rljax.chat.calls import RESULT_TAGS, Call, Tool
from rljax.chat.messages import Message
from rljax.chat.reasoning import THINK
from rljax.chat.tools import completed, described
from rljax.errors import UsageError, require

_Shape = tuple[tuple[str, bool, int], ...]  # of each message: its role, whether it has content, and how many calls


def split_reasoning(message: Message, thinks: bool) -> Message:
    """Moves a <think> block from the start of the content to `reasoning_content`.

    For a model that `thinks`, the block may lack its first tag, since many templates write that themselves.
    """
    thought, closed, answer = message["content"].partition(THINK.closer)
    opened = thought.lstrip().startswith(THINK.opener)
    unopened = (
        thinks and "reasoning_content" not in message and THINK.split(message["content"]).reasoning == thought.strip()
    )
    if not closed or not (opened or unopened):
        return message
    reasoning = thought.lstrip().removeprefix(THINK.opener).strip()
    rest = {key: x for key, x in message.items() if key != "reasoning_content"} | {"content": answer.lstrip()}
    return rest | {"reasoning_content": reasoning} if reasoning else rest


class Fitter:
    """For one template, with one set of tools. It takes messages as `messages.standard` gives them."""

    def __init__(self, forms: Forms, tools: Sequence[Tool]):
        self.forms = forms
        self.tools = list(tools)
        self._writes_calls = functools.lru_cache(1024)(self._reads_back)
        self._check_shape = functools.lru_cache(1024)(self._check)

    @functools.cached_property
    def _own_tools(self) -> list[Tool] | None:
        """The tools as the template takes them; None if the system message has to describe them."""
        if not self.forms.has_tools:
            return None
        if not self.tools:
            return []
        return next(filter(self.forms.lists, (self.tools, completed(self.tools))), None)

    @property
    def settings(self) -> dict[str, Any]:
        return {"tools": self._own_tools if self.tools else None}

    def render(self, chat: Sequence[Message], **ending: bool) -> str:
        """Raises UsageError if the template would leave a part of the chat out."""
        fitted = self._fitted(chat)
        text = self.forms.render(fitted, **self.settings, **ending)
        shape = tuple((x["role"], bool(x["content"].strip()), len(x.get("tool_calls", ()))) for x in fitted)
        self._check_shape(shape, "add_generation_prompt" in ending)
        return text

    def _fitted(self, chat: Sequence[Message]) -> list[Message]:
        result: list[Message] = []
        after_calls = False  # in the template's own form
        made_user = False  # the last message was another role's
        for message in self._with_one_start(chat):
            role = message["role"]
            if role == "assistant":
                message = self.reply(message)
                after_calls = "tool_calls" in message
            elif role == "tool" and not after_calls and (self._own_tools is None or not self.forms.has_lone_results):
                message = {"role": "user", "content": message["content"].join(RESULT_TAGS)}
            elif role == "system" and not self._has_system_after(result):
                message = {"role": "user", "content": message["content"]}
            if not message["content"] and "tool_calls" not in message and not self.forms.has_empty_messages:
                message = message | {"content": " "}
            repeats = bool(result) and message["role"] == result[-1]["role"] == "user"
            if repeats and (made_user or role != "user" or not self.forms.has_repeated_user):
                message = message | {"content": joined(result.pop()["content"], message["content"])}
            made_user = role != message["role"]
            result.append(message)
        return result

    def _has_system_after(self, earlier: Sequence[Message]) -> bool:
        if all(message["role"] == "system" for message in earlier):
            return self.forms.has_system
        return self.forms.has_later_system

    def _with_one_start(self, chat: Sequence[Message]) -> list[Message]:
        """The system messages at the start as one if need be, with the description of any tools."""
        count = next((i for i, message in enumerate(chat) if message["role"] != "system"), len(chat))
        texts = [message["content"] for message in chat[:count]]
        if self.tools and self._own_tools is None:
            texts.append(described(self.tools))
        elif count < 2 or self.forms.has_several_systems:
            return list(chat)
        return [{"role": "system", "content": joined(*texts)}, *chat[count:]]

    def reply(self, message: Message) -> Message:
        """An assistant's message as the template takes it."""
        forms = self.forms
        if len(message) == 2 and THINK.closer not in message["content"]:
            return message
        if forms.reasoning_field or not forms.marks.are_tags:
            message = split_reasoning(message, thinks=True)
        elif message["content"].lstrip().startswith(THINK.opener):
            message = {key: x for key, x in message.items() if key != "reasoning_content"}
        message = dict(message)
        if reasoning := message.pop("reasoning_content", ""):
            if forms.reasoning_field:
                message[forms.reasoning_field] = reasoning
            else:
                message["content"] = forms.marks.around(reasoning.strip()) + message["content"]
        if "tool_calls" in message and not self.writes_calls(message):
            message["content"] = messages.with_tagged_calls(message)
            del message["tool_calls"]
        return message

    def writes_calls(self, message: Message) -> bool:
        """Whether the template's own form holds all of it. Some have room for one call, or for no text beside it."""
        if self._own_tools is None or not self.forms.syntax:
            return False
        return self._writes_calls(json.dumps(message, default=str))

    def _reads_back(self, encoded: str) -> bool:
        forms = self.forms
        assert forms.syntax
        message = json.loads(encoded)
        written = forms.reply(message, **self.settings).removesuffix(forms.last_ending).removesuffix(forms.call_ending)
        calls, rest = forms.syntax(forms.marks.split(written).answer, self.tools)
        wanted = messages.calls_of(message)
        same = len(calls) == len(wanted) and all(map(_same_call, calls, wanted))
        reasoning, content = forms.marks.split(message["content"])
        # A thinking model's template may drop reasoning, which is then written before what it keeps.
        return same and content.strip() in rest and (forms.thinks or (reasoning or "") in written)

    def _check(self, shape: _Shape, for_reply: bool) -> None:
        """With a stand-in for each text, since a real one could be there by chance, or be trimmed."""
        chat: list[Message] = []
        wanted = {}
        for i, (role, has_content, calls) in enumerate(shape):
            chat.append({"role": role, "content": stand_in(i) if has_content else " " * (not calls)})
            if has_content:
                wanted[stand_in(i)] = f"message {i + 1}, which has the role {role!r}"
            for _ in range(calls):
                name = f"tool{stand_in(len(shape) + len(wanted))}"
                chat[-1].setdefault("tool_calls", []).append(Call(name, {}).entry())
                wanted[name] = f"a tool call of message {i + 1}"
        try:
            text = self.forms.render(messages.standard(chat), add_generation_prompt=for_reply, **self.settings)
        except UsageError:  # it looks at the texts themselves, and took the real ones
            return
        for mark, what in wanted.items():
            require(mark in text, f"The chat template leaves out {what}.")


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _same_call(found: Call | str, wanted: Call) -> bool:
    """Forms without quotes cannot tell "7" from 7 by themselves."""

    def as_text(arguments: dict[str, Any]) -> dict[str, str]:
        return {key: x if isinstance(x, str) else json.dumps(x, sort_keys=True) for key, x in arguments.items()}

    if isinstance(found, str) or found.name != wanted.name:
        return False
    return found.arguments == wanted.arguments or as_text(found.arguments) == as_text(wanted.arguments)
