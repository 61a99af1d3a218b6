"""A model's chat template, with the tools and the arguments of one conversation."""

import copy
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rljax.chat import _writing, messages
from rljax.chat._fitting import Fitter
from rljax.chat._forms import Forms
from rljax.chat._vocabulary import VISIBLE, Vocabulary
from rljax.chat.calls import TAGS
from rljax.chat.jinja import Jinja
from rljax.chat.messages import Message, Prompt
from rljax.chat.reasoning import THINK
from rljax.chat.replies import Dialect, Reply, read_text, whole_text
from rljax.chat.tools import are_listed, read_template_args, read_tools
from rljax.errors import UsageError, require

FOLLOWS = 64  # characters at the end of a context, which are all that reading and writing a reply depend on


class Template:
    """Turns messages into tokens, and a reply's tokens into its parts.

    Args:
      tokenizer: a Hugging Face one. It needs a chat template only for chats.
      args: for the template, such as `enable_thinking`.
      stop_ids: the tokens that end a reply; by default the tokenizer's own, and the template's end of a turn.
      tools: their JSON schemas.
    """

    def __init__(
        self,
        tokenizer: Any,
        args: Mapping[str, Any] | None = None,
        stop_ids: Sequence[int] | None = None,
        tools: Any = (),
    ):
        args = dict(args or {})
        self.tokenizer = tokenizer
        self.tools = read_tools(tools or args.get("tools"))
        self.forms = Forms(Jinja(tokenizer, {key: x for key, x in args.items() if key != "tools"}))
        self.fitter = Fitter(self.forms, self.tools)
        if stop_ids is None:
            stop_ids = self.with_ends_of_turn([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])
        self.vocabulary = Vocabulary(tokenizer, stop_ids)
        self._variant = functools.lru_cache(1024)(self._new_variant)
        self._forms = functools.lru_cache(64)(self._new_forms)

    @classmethod
    def of_model(cls, tokenizer: Any, args: Mapping[str, Any], stop_ids: Sequence[int]) -> "Template":
        """It stops on a checkpoint's own stop tokens, and on the template's end of a turn."""
        return cls(tokenizer, args, cls(tokenizer, args, stop_ids).with_ends_of_turn(stop_ids))

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.vocabulary.stop_ids

    def with_ends_of_turn(self, stop_ids: Sequence[int]) -> tuple[int, ...]:
        """A checkpoint's stop tokens, and the template's own if it has others."""
        own = Vocabulary(self.tokenizer, stop_ids).ends_of_turn(self.forms) if self.tokenizer.chat_template else []
        return tuple(sorted({*stop_ids, *own}))

    def for_row(self, row: Mapping[str, Any]) -> "Template":
        """With a row's `chat_template_kwargs`, and its `tools` unless there already are some."""
        tools = row.get("tools")
        args = row.get("chat_template_kwargs")
        if tools is None and args is None:
            return self
        result = self.with_settings(args, self.tools or tools)
        if not self.tools and are_listed(row.get("prompt") or row.get("messages"), result.tools):
            return self.with_settings(args, None)
        return result

    def with_settings(self, args: Any, tools: Any) -> "Template":
        """With further arguments, and with these tools in place of its own."""
        try:
            args = {**self.forms.jinja.args, **read_template_args(args)}
            tools = read_tools(tools) or read_tools(args.get("tools"))
        except ValueError as error:
            raise UsageError(f"{error}.") from error
        args.pop("tools", None)
        return self._variant(json.dumps(args, default=str), json.dumps(tools, default=str))

    def _new_variant(self, args: str, tools: str) -> "Template":
        result = copy.copy(self)  # it shares the vocabulary and the caches
        vars(result).pop("dialect", None)
        result.forms = self._forms(args)
        result.tools = json.loads(tools)
        result.fitter = Fitter(result.forms, result.tools)
        return result

    def _new_forms(self, args: str) -> Forms:
        return Forms(Jinja(self.tokenizer, json.loads(args)))

    # Messages to tokens

    def render(self, prompt: Prompt, whole: bool = False) -> str:
        """The text that a reply follows; or if the chat is `whole`, just its own text.

        A chat that ends on the assistant's words is to be continued. Raises UsageError where the template would leave
        something out.
        """
        if isinstance(prompt, str):
            require(
                all(tool["function"]["name"] in prompt for tool in self.tools),
                "Tools need prompts that are chats. Set data.chat.",
            )
            return prompt
        if whole:
            return self.fitter.render(self.standard(prompt))
        if prompt[-1]["role"] == "assistant":
            return self.fitter.render(self.standard(prompt), continue_final_message=True)
        return self.before_reply(prompt)

    def before_reply(self, chat: Sequence[Message]) -> str:
        """The text of a chat, and the start of a new message of the assistant."""
        return self.fitter.render(self.standard(chat), add_generation_prompt=True)

    def standard(self, chat: Sequence[Message]) -> list[Message]:
        try:
            chat = messages.standard(list(map(self._with_calls_read, chat)))
        except ValueError as error:
            raise UsageError(f"In a chat, {error}.") from error
        harmless = self.vocabulary.harmless
        return [x | {"content": harmless(x["content"])} if x["role"] == "tool" else x for x in chat]

    def _with_calls_read(self, message: Message) -> Message:
        """Calls that are only text are written in the form that the template tells the model to use."""
        if not self.tools or message["role"] != "assistant" or message.get("tool_calls"):
            return message
        parts = read_text(message["content"]) if TAGS[0] in (message.get("content") or "") else None
        return message | parts.message() if parts and parts.valid_calls else message

    def encode(self, prompt: Prompt) -> list[int]:
        """Plain text gets the tokenizer's own special tokens; a chat gets only those that its template writes."""
        return self.vocabulary.encode(self.render(prompt), isinstance(prompt, str))

    def write(self, message: Message, context: str, last: bool = True) -> Reply:
        """A message as the model would have had to sample it after the text `context`, with its stop token.

        Some templates end the `last` reply of a chat on another token than the earlier ones.
        """
        if not all("id" in call for call in message.get("tool_calls") or [{}]):
            (message,) = self.standard([message])
        text, call_ending = _writing.written(self.fitter, message, context)
        return self._as_sampled(text, context, self.vocabulary.up_to_stop(call_ending) or self._ending(last))

    def spell(self, text: str, context: str, stop: Sequence[str] = ()) -> Reply:
        """A recorded reply or a forced choice, with as little changed as this template allows.

        It gets no stop token if it ends with one of the strings `stop`.
        """
        text = whole_text(text)
        parts = read_text(text, self.tools)
        (message,) = self.standard([parts.message()])
        has_own_marks = parts.reasoning is not None and not self.forms.marks.are_tags
        begun = self.forms.marks.begun(context) if self.forms.thinks else ""
        _writing.check_thinking(self.forms, parts.reasoning, begun)
        if has_own_marks or (parts.valid_calls and self.fitter.writes_calls(message)):
            reply = self.write(message, context, last=False)
            if not text.endswith(tuple(stop)):
                return reply
            spelt = self.vocabulary.decode(reply.tokens[:-1]).rstrip() + text[len(text.rstrip()) :]
        elif parts.reasoning is None:
            spelt = _writing.before_answer(self.forms, context) + text
        elif THINK.is_open(begun):
            spelt = _writing.after_opener(self.forms, text, begun)
        else:
            spelt = self.forms.answer_opening + text
        return self._as_sampled(spelt, context, [] if text.endswith(tuple(stop)) else self._ending(last=False))

    def before_answer(self, prompt: Prompt) -> str:
        """The text after which the model gives its answer at once. A thinking model has an empty thought in it."""
        context = self.render(prompt)
        if isinstance(prompt, str) or prompt[-1]["role"] == "assistant":
            return context
        return context + _writing.before_answer(self.forms, context, skips_thinking=True)

    def _ending(self, last: bool) -> list[int]:
        own = self.vocabulary.up_to_stop(self.forms.last_ending)
        middle = self.vocabulary.up_to_stop(self.forms.middle_ending)
        return (own if last else middle) or own or middle or self.vocabulary.end_of_text

    def _as_sampled(self, text: str, context: str, ending: list[int]) -> Reply:
        vocabulary = self.vocabulary
        tokens = vocabulary.after(context, text)
        if ending and tokens and tokens[-1] in vocabulary.special and tokens[-1] in self.stop_ids:
            tokens = tokens[:-1]  # files often end their replies with it
        reply = self.read(vocabulary.spelt_out(tokens) + ending, context)
        return dataclasses.replace(reply, spelling=text + vocabulary.decode(ending[:-1]))

    # Tokens to a reply

    @functools.cached_property
    def dialect(self) -> Dialect:
        forms = self.forms
        closing = self.vocabulary.decode(self._ending(last=True)[:-1])
        return Dialect(
            forms.marks, forms.syntax, forms.answer_opening, closing, self.vocabulary.kept_by(forms.markup)[1]
        )

    def read(self, tokens: Sequence[int], context: str, prompt: Prompt | None = None) -> Reply:
        """A sampled reply, read together with what the end of its `context` had begun.

        `prompt` is needed only where that is plain text, or a chat whose last message is continued.
        """
        vocabulary = self.vocabulary
        plain = isinstance(prompt, str)
        dialect = Dialect(may_be_begun=THINK.is_open(prompt)) if isinstance(prompt, str) else self.dialect
        unused, _ = vocabulary.kept_by("".join(VISIBLE) if plain else self.forms.markup)
        sampled = vocabulary.decode([token for token in vocabulary.without_stop(tokens) if token not in unused])
        begun = dialect.marks.begun(context)
        last = prompt[-1] if prompt and isinstance(prompt, list) else {}
        continued = last.get("role") == "assistant"
        if continued and dialect.marks.is_open(last["content"]):
            begun = dialect.marks.opening
        if dialect.may_be_begun and str(prompt).rpartition(THINK.opener)[2].startswith("\n"):
            begun = THINK.opening  # without the newline, a prompt may only be speaking of the tag
        reply = dialect.read(sampled, self.tools, begun, own_start=plain or continued)
        return dataclasses.replace(reply, tokens=list(tokens), follows=context[-FOLLOWS:])

    def read_after(self, tokens: Sequence[int], context: Sequence[int], prompt: Prompt | None = None) -> Reply:
        """As `read`, from the tokens of the context."""
        return self.read(tokens, self.vocabulary.decode(context[-FOLLOWS:]), prompt)
