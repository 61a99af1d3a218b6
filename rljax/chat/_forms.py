"""What a chat template has a form for. It is found by rendering small chats, so it needs no list of models."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from rljax.chat import calls, messages
from rljax.chat.calls import Call, Syntax
from rljax.chat.jinja import Jinja
from rljax.chat.messages import Message
from rljax.chat.reasoning import KNOWN_MARKS, THINK, Marks
from rljax.errors import UsageError


def stand_in(number: int) -> str:
    """A text that no template has, and that none alters."""
    return f"7301{number:05d}9137"


_QUESTION, _ANSWER, _THOUGHT, _RESULT, _FIRST, _SECOND = map(stand_in, range(6))
_ASKED = {"role": "user", "content": _QUESTION}
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_CALL = Call("probe_tool", {"text": "word"})
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL.entry()]}
_RETURNED = {"role": "tool", "content": _RESULT}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "A"}}, "required": ["text"]}
_TOOLS = [{"type": "function", "function": {"name": _CALL.name, "description": "A", "parameters": _PARAMETERS}}]
_THINKING_ON = {"enable_thinking": True, "thinking": True}


@dataclasses.dataclass(frozen=True)
class Forms:
    """Each is worked out when it is first asked for."""

    jinja: Jinja

    def render(self, chat: Sequence[Message], **settings: Any) -> str:
        if self.needs_parts:
            chat = list(map(_in_parts, chat))
        return self.jinja(chat, **settings)

    def attempt(self, *chat: Message, **settings: Any) -> str:
        """Nothing, if the template raises."""
        try:
            return self.render(messages.standard(chat) if _RETURNED in chat or _CALLED in chat else chat, **settings)
        except UsageError:
            return ""

    def _shows(self, *chat: Message, **settings: Any) -> bool:
        """Whether all the contents are in the prompt, in their order."""
        text = self.attempt(*chat, add_generation_prompt=True, **settings)
        places = [text.find(message["content"]) for message in chat if message["content"]]
        return min(places) >= 0 and places == sorted(places)

    # Roles

    @functools.cached_property
    def needs_parts(self) -> bool:
        """Templates of models that see often take content only as a list."""
        for chat in ([_ASKED], [_in_parts(_ASKED)]):
            try:
                if _QUESTION in self.jinja(chat):
                    return chat != [_ASKED]
            except UsageError:
                continue
        return False

    @functools.cached_property
    def has_system(self) -> bool:
        return self._shows(_system(_FIRST), _ASKED)

    @functools.cached_property
    def has_several_systems(self) -> bool:
        return self._shows(_system(_FIRST), _system(_SECOND), _ASKED)

    @functools.cached_property
    def has_later_system(self) -> bool:
        return self._shows(_ASKED, _ANSWERED, _system(_FIRST), _user(_SECOND))

    @functools.cached_property
    def has_repeated_user(self) -> bool:
        return self._shows(_ASKED, _user(_FIRST))

    @functools.cached_property
    def has_empty_messages(self) -> bool:
        return self._shows(_ASKED, {"role": "assistant", "content": ""}, _user(""))

    # A reply

    def reply(self, message: Message, **settings: Any) -> str:
        """A last message from where the model's own part may begin, to the end. Nothing, if the template raises."""
        header = self.attempt(_ASKED, add_generation_prompt=True, **settings)
        header = header.removesuffix(self._known_marks.begun(header) if self._known_marks else "")
        whole = self.attempt(_ASKED, message, **settings)
        header = header.partition(_QUESTION)[2]
        whole = whole.partition(_QUESTION)[2]
        return whole[len(os.path.commonprefix([header, whole])) :]

    @functools.cached_property
    def _plain_reply(self) -> str:
        return self.reply(_ANSWERED)

    @property
    def has_replies(self) -> bool:
        return _ANSWER in self._plain_reply

    @functools.cached_property
    def answer_opening(self) -> str:
        """What the model writes before an answer, apart from any empty reasoning."""
        before = self._plain_reply.partition(_ANSWER)[0] if self.has_replies else ""
        return self._known_marks.split(before).answer if self._known_marks else before

    @functools.cached_property
    def last_ending(self) -> str:
        """What follows an answer that ends the chat."""
        return self._plain_reply.partition(_ANSWER)[2]

    @functools.cached_property
    def middle_ending(self) -> str:
        """What lies between an answer and the user's next words."""
        return self.attempt(_ASKED, _ANSWERED, _user(_FIRST)).partition(_ANSWER)[2].partition(_FIRST)[0]

    # Reasoning

    @functools.cached_property
    def _known_marks(self) -> Marks | None:
        named = (x for x in KNOWN_MARKS if x.closer in self.jinja.source or x.opener in self.jinja.source)
        return next(named, None)

    @functools.cached_property
    def reasoning_field(self) -> str:
        """The key of a message from which it takes reasoning, if any. Some show that only beside a call."""
        for field in messages.REASONING_FIELDS:
            if field in self.jinja.source:
                replies = (_ANSWERED, *messages.standard([_CALLED]))
                if any(_THOUGHT in self.attempt(_ASKED, x | {field: _THOUGHT}, **_THINKING_ON) for x in replies):
                    return field
        return ""

    @property
    def thinks(self) -> bool:
        return bool(self._known_marks or self.reasoning_field)

    @functools.cached_property
    def marks(self) -> Marks:
        usual = self._known_marks or THINK
        if not self.reasoning_field:
            return usual
        written = self.reply(_ANSWERED | {self.reasoning_field: _THOUGHT}, **_THINKING_ON)
        opening, _, rest = written.partition(_THOUGHT)
        closing, answer, _ = rest.partition(_ANSWER)
        own = Marks(opening, closing.removesuffix(self.answer_opening))
        return own if answer and own.opener and own.closer else usual

    # Tools

    @functools.cached_property
    def _call_reply(self) -> str:
        """How it writes a call, without the end of the turn; or nothing."""
        written = self.reply(messages.standard([_CALLED])[0], tools=_TOOLS)
        if _CALL.name not in written:
            return ""
        return self.marks.split(written.removesuffix(self.last_ending).removesuffix(self.call_ending)).answer

    @functools.cached_property
    def call_ending(self) -> str:
        return next((end for end in calls.CALL_ENDS if end in self.jinja.source), "")

    @functools.cached_property
    def syntax(self) -> Syntax | None:
        """That of its calls, if it has a whole form for tools: schemas, calls that can be read back, and results."""
        if not self._call_reply or not self._lists_tools or not self._shows(_ASKED, _CALLED, _RETURNED, tools=_TOOLS):
            return None
        candidates = (*calls.SYNTAXES, calls.learnt_syntax(self._call_reply, _CALL))
        return next((x for x in candidates if x and x(self._call_reply, _TOOLS)[0] == [_CALL]), None)

    @functools.cached_property
    def _lists_tools(self) -> bool:
        return _CALL.name in self.attempt(_ASKED, add_generation_prompt=True, tools=_TOOLS)

    @property
    def has_tools(self) -> bool:
        """Not if it would teach the model a form of calls that no environment can read."""
        return self._lists_tools and bool(self.syntax or not self._call_reply)

    def lists(self, tools: Sequence[calls.Tool]) -> bool:
        text = self.attempt(_ASKED, add_generation_prompt=True, tools=list(tools))
        return all(tool["function"]["name"] in text for tool in tools)

    @functools.cached_property
    def has_lone_results(self) -> bool:
        """Whether it shows a result after a reply whose calls are only text."""
        return self._shows(_ASKED, _ANSWERED, _RETURNED, tools=_TOOLS)

    @functools.cached_property
    def markup(self) -> str:
        """A text with every token that gives a reply its structure."""
        own = [self.marks.around(""), self.answer_opening, THINK.around(""), *calls.TAGS]
        return "".join([*own, self._call_reply if self.syntax else ""])


def _system(text: str) -> Message:
    return {"role": "system", "content": text}


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
