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
_HEADER = 16  # characters before a reply that are searched for with it, to tell it from the same words elsewhere


class Request(TypedDict):
    """A whole chat, as an agent sends it.

    A message with the key "turn" stands for the episode's reply of that turn, which keeps the tokens that were sampled.
    """

    messages: list[Message]
    tools: list[Any]
    max_tokens: NotRequired[int | None]  # of the reply
    stop: NotRequired[list[str]]  # the reply ends with the first of these
    chat_template_kwargs: NotRequired[dict[str, Any]]
    parallel_tool_calls: NotRequired[bool]  # if false, the agent gets only a reply's first call


class Context(NamedTuple):
    """What the model is shown before one reply.

    Attributes:
      text: the context's text. If it is `plain` and has replies, only what follows the last of them.
      tokens: the tokens of the whole context.
      template: the chat template, with this conversation's tools and arguments.
      plain: whether the prompt is plain text, to which no template is applied.
    """

    text: str
    tokens: list[int]
    template: Template
    plain: bool = False

    @property
    def end(self) -> tuple[str, Template, bool]:
        """A cache key: it is equal for two contexts after which a reply is written and read alike."""
        return self.text[-FOLLOWS:], self.template, self.plain

    def read(self, tokens: Sequence[int]) -> Reply:
        """Parses the tokens that were sampled after this context."""
        return self.template.read(tokens, self.text, self.text if self.plain else None)

    @property
    def before_answer(self) -> str:
        """What the model writes here if it answers at once."""
        return "" if self.plain else _writing.before_answer(self.template.forms, self.text, skips_thinking=True)

    def spell(self, text: str, stop: Sequence[str] = ()) -> Reply:
        """Returns `text` as a reply that was sampled after this context. See `Template.spell`."""
        if not self.plain:
            return self.template.spell(text, self.text, stop)
        vocabulary = self.template.vocabulary
        ending = [] if text.endswith(tuple(stop)) else vocabulary.end_of_text
        return self.read(vocabulary.ids(text) + ending)


def context_of(template: Template, chat: Sequence[Message], replies: Mapping[int, Reply]) -> Context:
    """Returns the context for the reply that follows a chat.

    Its text is always the template's own. `replies` maps indices of the chat to the replies that were sampled there.
    Wherever the template shows one of those whole, the context has the sampled tokens, and not a new tokenisation.
    """
    text = template.before_reply(chat)
    vocabulary = template.vocabulary
    tokens: list[int] = []
    tokenised = 0  # characters of the text that `tokens` covers
    passed = 0  # characters that are known to belong to earlier messages
    for i, message in enumerate(template.standard(chat) if replies else ()):
        if i in replies:
            span = _find_reply(template, message, replies[i], text, max(tokenised, passed))
            if span and span[0] >= tokenised:
                start, end = span
                tokens += vocabulary.ids(text[tokenised:start]) + vocabulary.without_stop(replies[i].tokens)
                tokenised = end
                passed = end
        elif message["role"] != "tool":
            content = message["content"].strip()
            start = text.find(content, passed)
            if start >= 0:
                passed = start + len(content)
    return Context(text, tokens + vocabulary.ids(text[tokenised:]), template)


def _find_reply(template: Template, message: Message, reply: Reply, text: str, start: int) -> tuple[int, int] | None:
    """Returns the first span of `text`, from `start` on, that shows a reply; None if there is none.

    The reply may be there as it was sampled, or as the template writes the same `message`.
    """
    header = reply.follows[-_HEADER:]
    start = max(start - len(header), 0)
    spellings = {text.find(header + reply.spelling, start): reply.spelling}  # by where each is found
    if text.find(header, start) not in spellings:  # the template's spelling could come earlier
        with contextlib.suppress(UsageError):  # the model may write what the template never would
            rewritten, _ = _writing.written(template.fitter, message, reply.follows)
            spellings.setdefault(text.find(header + rewritten, start), rewritten)
    spellings.pop(-1, None)
    if not spellings:
        return None
    first = min(spellings)
    return first + len(header), first + len(header) + len(spellings[first])


def written_turns(template: Template, chat: Sequence[Message], start: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the tokens of the context and of the reply, for each reply from index `start` on.

    A reply whose `weight` is 0 is not to be learnt, and is skipped.
    """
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
        """Returns the template with a task's tools and arguments."""
        try:
            return self.template.for_row(row)
        except UsageError:  # an environment may keep something of its own under "tools"
            return self.template.for_row({**row, "tools": None})

    def context(
        self, row: Mapping[str, Any], observations: Sequence[Observation] = ("",), replies: Sequence[Reply] = ()
    ) -> Context:
        """Returns the context for an episode's next reply.

        There is an observation before each of the `replies`, and one after the last. The first may be empty.
        """
        first = 0 if self.history < 0 else max(len(replies) - self.history, 0)
        observations = observations[first:]
        replies = replies[first:]
        prompt: Prompt = row["prompt"]
        if isinstance(prompt, str):
            return self._plain(self.template, prompt, observations, replies)
        require(prompt[-1]["role"] != "assistant", "The prompt of an episode may not end on the assistant's words.")
        items: list[Message | Reply] = []
        for i, observation in enumerate(observations):
            if not isinstance(observation, str):
                items += observation
            elif observation or i > 0:
                items.append({"role": "user", "content": observation})
            if i < len(replies):
                items.append(replies[i])
        return self._chat(self.template_for(row), prompt, items)

    def requested(self, row: Mapping[str, Any], request: Request, replies: Sequence[Reply]) -> Context:
        """Returns the context for an agent's request. `replies` are the episode's so far, which it may refer to."""
        template = self.template.for_row({"chat_template_kwargs": row.get("chat_template_kwargs")})
        template = template.with_settings(request.get("chat_template_kwargs"), request["tools"])
        items = [replies[message["turn"]] if "turn" in message else message for message in request["messages"]]
        return self._chat(template, [], items)

    def _chat(self, template: Template, prompt: Sequence[Message], items: Sequence[Message | Reply]) -> Context:
        harmless = template.vocabulary.harmless
        chat = list(prompt)
        replies = {}
        for item in items:
            if isinstance(item, Reply):
                replies[len(chat)] = item
                message = item.message()
            else:
                message = dict(item)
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
        for i, observation in enumerate(observations):
            text = (
                observation if isinstance(observation, str) else "".join(message["content"] for message in observation)
            )
            tokens += template.vocabulary.ids(template.vocabulary.harmless(text))
            if i < len(replies):
                tokens += replies[i].tokens
        return Context(text if replies else prompt + text, tokens, template, plain=True)
