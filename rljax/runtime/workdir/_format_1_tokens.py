"""How format 1 turned chats into tokens. Its fingerprints are of those, and its runs keep their prompts."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rljax.chat.jinja import Jinja
from rljax.chat.messages import Message, Prompt
from rljax.data.examples import Example, Masked, in_contexts, of_contexts, of_whole_texts
from rljax.data.json_rows import Row
from rljax.errors import UsageError
from rljax.learners.encoder import Encoder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TOOLS = 'To use a tool, reply <tool_call>{"name": ..., "arguments": {...}}</tool_call>. Tools:\n'


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Encodes prompts and examples as format 1 did, for one run."""

    tokenizer: "PreTrainedTokenizerBase"
    jinja: Jinja
    stop_ids: tuple[int, ...]
    tools: list[dict[str, Any]]  # the environment's
    scorer: bool  # whether the run trains a reward model, which reads whole texts

    @classmethod
    def of(cls, encoder: Encoder) -> "Tokens":
        config = encoder.config
        tokenizer = encoder.policy.tokenizer
        stop_ids = encoder.described.stated_stop_ids if config.rollout.stop_ids is None else encoder.template.stop_ids
        jinja = Jinja(tokenizer, config.model.template_args.to_dict())
        tools = list(getattr(encoder.env.env, "tools", ())) if encoder.env else []
        return cls(tokenizer, jinja, stop_ids, tools, config.recipe.scorer)

    def prompts(self, rows: Sequence[Row]) -> list[list[int]]:
        return [self._ids(self._prompt(row["prompt"]), special=isinstance(row["prompt"], str)) for row in rows]

    def examples(self, row: Row) -> list[Example]:
        prompt = row["prompt"]
        tools = {"tools": row["tools"]} if row.get("tools") else {}
        responses = row["responses"]
        is_plain = isinstance(prompt, str)
        if self.scorer:
            texts = [prompt + reply if is_plain else self.jinja(prompt + reply, **tools) for reply in responses]
            return of_whole_texts(row, [self._ids(text, special=is_plain) for text in texts])
        if is_plain:
            return of_contexts(row, [[self._plain(prompt, reply)] for reply in responses])
        return of_contexts(row, [list(in_contexts(self._turns(prompt, reply, tools))) for reply in responses])

    def _prompt(self, prompt: Prompt) -> str:
        """Renders a prompt. If the chat template does not show tools, they are listed in the system message."""
        if isinstance(prompt, str):
            return prompt
        if prompt[-1]["role"] == "assistant":
            return self.jinja(prompt, continue_final_message=True)
        if not self.tools:
            return self.jinja(prompt, add_generation_prompt=True)
        if self._shows_tools():
            return self.jinja(prompt, add_generation_prompt=True, tools=self.tools)
        chat = list(prompt)
        system = chat.pop(0)["content"] + "\n\n" if chat[0]["role"] == "system" else ""
        system += _TOOLS + "\n".join(json.dumps(tool["function"]) for tool in self.tools)
        return self.jinja([{"role": "system", "content": system}, *chat], add_generation_prompt=True, tools=None)

    def _shows_tools(self) -> bool:
        chat = [{"role": "user", "content": "a"}]
        try:
            shown = self.jinja(chat, tools=self.tools)
            return shown != self.jinja(chat) and "<|tool>" not in shown
        except UsageError:
            return False

    def _plain(self, prompt: str, text: str) -> Masked:
        """Encodes a plain prompt and its completion, with a mask that is true on the completion."""
        context, reply = self._split(prompt, text, special=True)
        context = context or self._stop_token()
        reply = reply + self._stop_token()
        return context + reply, [False] * len(context) + [True] * len(reply)

    def _turns(
        self, prompt: list[Message], response: list[Message], tools: dict[str, Any]
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the tokens of the context and of the reply, for each message of `response` that is trained on."""
        chat = prompt + response
        for i in range(max(len(prompt), 1), len(chat)):
            if chat[i]["role"] != "assistant" or chat[i].get("weight") == 0:
                continue
            before = self.jinja(chat[:i], add_generation_prompt=True, **tools)
            after = self.jinja(chat[: i + 1], **tools)
            text = after[len(before) :] if after.startswith(before) else chat[i]["content"]
            context, reply = self._split(before, text)
            stops = [place for place, token in enumerate(reply) if token in self.stop_ids]
            if stops:
                yield context, reply[: stops[-1] + 1]
            else:
                yield context, reply + self._stop_token()

    def _stop_token(self) -> list[int]:
        """Returns the token that ends a reply, as a list, which is empty if the model has none."""
        eos = self.tokenizer.eos_token_id
        return [eos] if eos in self.stop_ids else list(self.stop_ids[:1])

    def _split(self, before: str, text: str, special: bool = False) -> tuple[list[int], list[int]]:
        """Returns the tokens of `before` and of `text`. They are encoded together, unless a token would span both."""
        context = self._ids(before, special)
        whole = self._ids(before + text, special)
        if whole[: len(context)] == context:
            return context, whole[len(context) :]
        return context, self._ids(text)

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
