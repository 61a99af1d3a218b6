"""How format 1 turned chats into tokens. Its fingerprints are of those, and its runs keep their prompts."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from rljax.chat.jinja import Jinja
from rljax.chat.messages import Message, Prompt
from rljax.data.examples import Example, Masked, in_contexts, of_contexts, of_whole_texts
from rljax.data.json_rows import Row
from rljax.errors import UsageError
from rljax.learners.encoder import Encoder

_TOOLS = 'To use a tool, reply <tool_call>{"name": ..., "arguments": {...}}</tool_call>. Tools:\n'


@dataclasses.dataclass(frozen=True)
class Tokens:
    """Encodes prompts and examples as format 1 did, for one run."""

    tokenizer: Any
    jinja: Jinja
    stop_ids: tuple[int, ...]
    tools: list[Any]  # the environment's
    scorer: bool

    @classmethod
    def of(cls, encoder: Encoder) -> "Tokens":
        config = encoder.config
        tokenizer = encoder.policy.tokenizer
        stop_ids = encoder.described.stated_stop_ids if config.rollout.stop_ids is None else encoder.template.stop_ids
        jinja = Jinja(tokenizer, config.model.template_args.to_dict())
        tools = list(getattr(encoder.env.env, "tools", ())) if encoder.env else []
        return cls(tokenizer, jinja, stop_ids, tools, config.recipe.scorer)

    def prompts(self, rows: Sequence[Row]) -> list[list[int]]:
        return [self._ids(self._prompt(row["prompt"]), isinstance(row["prompt"], str)) for row in rows]

    def examples(self, row: Row) -> list[Example]:
        prompt = row["prompt"]
        tools = {"tools": row["tools"]} if row.get("tools") else {}
        if self.scorer:
            texts = [prompt + x if isinstance(x, str) else self.jinja(prompt + x, **tools) for x in row["responses"]]
            return of_whole_texts(row, [self._ids(text, isinstance(prompt, str)) for text in texts])
        if isinstance(prompt, str):
            return of_contexts(row, [[self._plain(prompt, x)] for x in row["responses"]])
        return of_contexts(row, [list(self._turns(prompt + x, len(prompt), tools)) for x in row["responses"]])

    def _prompt(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        if prompt[-1]["role"] == "assistant":
            return self.jinja(prompt, continue_final_message=True)
        if not self.tools:
            return self.jinja(prompt, add_generation_prompt=True)
        if self._shows_tools():
            return self.jinja(prompt, add_generation_prompt=True, tools=self.tools)
        chat = list(prompt)
        own = chat.pop(0)["content"] + "\n\n" if chat[0]["role"] == "system" else ""
        listed = _TOOLS + "\n".join(json.dumps(tool["function"]) for tool in self.tools)
        return self.jinja([{"role": "system", "content": own + listed}, *chat], add_generation_prompt=True, tools=None)

    def _shows_tools(self) -> bool:
        chat = [{"role": "user", "content": "a"}]
        try:
            shown = self.jinja(chat, tools=self.tools)
            return shown != self.jinja(chat) and "<|tool>" not in shown
        except UsageError:
            return False

    def _plain(self, prompt: str, text: str) -> Masked:
        first, own = self._joined(prompt, text, special=True)
        first = first or self._ending()
        own = own + self._ending()
        return first + own, [False] * len(first) + [True] * len(own)

    def _turns(self, chat: list[Message], start: int, tools: dict[str, Any]) -> Iterator[Masked]:
        def turns() -> Iterator[tuple[list[int], list[int]]]:
            for i in range(max(start, 1), len(chat)):
                if chat[i]["role"] != "assistant" or chat[i].get("weight") == 0:
                    continue
                before = self.jinja(chat[:i], add_generation_prompt=True, **tools)
                after = self.jinja(chat[: i + 1], **tools)
                text = after[len(before) :] if after.startswith(before) else chat[i]["content"]
                first, own = self._joined(before, text)
                stops = [place for place, token in enumerate(own) if token in self.stop_ids]
                yield first, own[: stops[-1] + 1] if stops else own + self._ending()

        return in_contexts(turns())

    def _ending(self) -> list[int]:
        own = self.tokenizer.eos_token_id
        return [own] if own in self.stop_ids else list(self.stop_ids[:1])

    def _joined(self, before: str, text: str, special: bool = False) -> tuple[list[int], list[int]]:
        first = self._ids(before, special)
        whole = self._ids(before + text, special)
        return first, whole[len(first) :] if whole[: len(first)] == first else self._ids(text)

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
