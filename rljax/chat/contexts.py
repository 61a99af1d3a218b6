"""What the model is shown before each reply of a conversation, whether that is played or written."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from rljax.chat import _writing
from rljax.chat._fitting import joined
from rljax.chat.messages import Message, Prompt
from rljax.chat.replies import Reply
from rljax.chat.template import FOLLOWS, Template
from rljax.errors import UsageError, require

Observation = str | list[Message]
_HEADER = 16  # characters before a reply, by which it is told from the same words in another's message


class Request(TypedDict):
    """A whole chat. A message with the key "turn" stands for the reply of that turn, and keeps its tokens."""

    messages: list[Message]
    tools: list[Any]
    max_tokens: NotRequired[int | None]  # of the reply
    stop: NotRequired[list[str]]  # the reply ends with the first of these
    chat_template_kwargs: NotRequired[dict[str, Any]]
    parallel_tool_calls: NotRequired[bool]  # if false, the agent gets only a reply's first call


class Context(NamedTuple):
    text: str  # of a plain prompt's episode, only what follows its last reply
    tokens: list[int]
    template: Template
    plain: bool = False

    @property
    def end(self) -> tuple[Any, ...]:
        """It is equal for two contexts after which the same reply is written and read alike."""
        return self.text[-FOLLOWS:], self.template, self.plain

    def read(self, tokens: Sequence[int]) -> Reply:
        return self.template.read(tokens, self.text, self.text if self.plain else None)

    @property
    def before_answer(self) -> str:
        """What the model writes here if it answers at once."""
        return "" if self.plain else _writing.before_answer(self.template.forms, self.text, skips_thinking=True)

    def spell(self, text: str, stop: Sequence[str] = ()) -> Reply:
        """As `Template.spell`."""
        if not self.plain:
            return self.template.spell(text, self.text, stop)
        vocabulary = self.template.vocabulary
        return self.read(vocabulary.ids(text) + ([] if text.endswith(tuple(stop)) else vocabulary.end_of_text))


def context_of(template: Template, chat: Sequence[Message], replies: Mapping[int, Reply]) -> Context:
    """The context after a chat. `replies` are those of its messages, by place, whose tokens are known.

    It is always the template's own text, except that a reply which is shown whole keeps its tokens.
    """
    text = template.before_reply(chat)
    ids = template.vocabulary.ids
    tokens: list[int] = []
    done = 0  # characters that have their tokens
    seen = 0  # characters that are known to belong to earlier messages
    for i, message in enumerate(template.standard(chat) if replies else ()):
        if i in replies:
            found = _place(template, message, replies[i], text, max(done, seen))
            if found and found[0] >= done:
                tokens += ids(text[done : found[0]]) + template.vocabulary.without_stop(replies[i].tokens)
                seen = done = found[1]
        elif message["role"] != "tool" and (start := text.find(message["content"].strip(), seen)) >= 0:
            seen = start + len(message["content"].strip())
    return Context(text, tokens + ids(text[done:]), template)


def _place(template: Template, message: Message, reply: Reply, text: str, start: int) -> tuple[int, int] | None:
    """Where a reply is in `text`: as it was sampled, or as the template writes the same message."""
    header = reply.follows[-_HEADER:]
    start = max(start - len(header), 0)
    places = {text.find(header + reply.spelling, start): reply.spelling}
    if text.find(header, start) not in places:
        with contextlib.suppress(UsageError):  # the model may write what the template never would
            own, _ = _writing.written(template.fitter, message, reply.follows)
            places.setdefault(text.find(header + own, start), own)
    places.pop(-1, None)
    if not places:
        return None
    first = min(places)
    return first + len(header), first + len(header) + len(places[first])


def written_turns(template: Template, chat: Sequence[Message], start: int) -> Iterator[tuple[list[int], list[int]]]:
    """For each reply from `start` on that is to be learnt, the tokens of its context and its own."""
    messages = template.standard(chat)
    replies: dict[int, Reply] = {}
    for i in range(max(start, 1), len(chat)):
        if chat[i]["role"] == "assistant" and chat[i].get("weight") != 0:
            context = context_of(template, chat[:i], replies)
            replies[i] = template.write(messages[i], context.text, last=i == len(chat) - 1)
            yield context.tokens, replies[i].tokens


@dataclasses.dataclass(frozen=True)
class ContextRenderer:
    """Turns a task, an episode's observations and its replies into a context.

    Attributes:
      template: the policy's, with the environment's tools.
      history: how many earlier turns are shown; -1 for all.
    """

    template: Template
    history: int = -1

    def template_for(self, row: Mapping[str, Any]) -> Template:
        try:
            return self.template.for_row(row)
        except UsageError:  # an environment may keep something of its own under "tools"
            return self.template.for_row({**row, "tools": None})

    def context(
        self, row: Mapping[str, Any], observations: Sequence[Observation] = ("",), replies: Sequence[Reply] = ()
    ) -> Context:
        """There is an observation before each reply, and one more. The first may be empty."""
        first = 0 if self.history < 0 else max(len(replies) - self.history, 0)
        observations = observations[first:]
        replies = replies[first:]
        prompt: Prompt = row["prompt"]
        if isinstance(prompt, str):
            return self._plain(self.template, prompt, observations, replies)
        require(prompt[-1]["role"] != "assistant", "The prompt of an episode may not end on the assistant's words.")
        items: list[Message | Reply] = []
        for i, seen in enumerate(observations):
            if not isinstance(seen, str):
                items += seen
            elif seen or i:
                items.append({"role": "user", "content": seen})
            items += replies[i : i + 1]
        return self._chat(self.template_for(row), prompt, items)

    def requested(self, row: Mapping[str, Any], request: Request, replies: Sequence[Reply]) -> Context:
        """The context of a request that comes after `replies`."""
        of_row = self.template.for_row({"chat_template_kwargs": row.get("chat_template_kwargs")})
        template = of_row.with_settings(request.get("chat_template_kwargs"), request["tools"])
        return self._chat(template, [], [replies[x["turn"]] if "turn" in x else x for x in request["messages"]])

    def _chat(self, template: Template, prompt: Sequence[Message], items: Sequence[Message | Reply]) -> Context:
        harmless = template.vocabulary.harmless
        chat = list(prompt)
        replies = {}
        for item in items:
            if isinstance(item, Reply):
                replies[len(chat)] = item
            message = item.message() if isinstance(item, Reply) else dict(item)
            for key in {"content", "reasoning_content"}.intersection(message):
                message[key] = harmless(message[key])
            if chat and message["role"] == chat[-1]["role"] == "user":
                message["content"] = joined(chat.pop()["content"], message["content"])
            chat.append(message)
        return context_of(template, chat, replies)

    def _plain(
        self, template: Template, prompt: str, observations: Sequence[Observation], replies: Sequence[Reply]
    ) -> Context:
        tokens = list(template.vocabulary.ids(template.render(prompt), True))
        text = ""
        for i, seen in enumerate(observations):
            text = seen if isinstance(seen, str) else "".join(message["content"] for message in seen)
            tokens += template.vocabulary.ids(template.vocabulary.harmless(text))
            if i < len(replies):
                tokens += replies[i].tokens
        return Context(text if replies else prompt + text, tokens, template, plain=True)
