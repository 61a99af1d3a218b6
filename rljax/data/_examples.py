"""From rows with written responses to tokens: one copy of the prompt, and the responses that follow it."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rljax._errors import require
from rljax.data._fields import comparisons
from rljax.data._json import Row
from rljax.data._prompts import Encoder
from rljax.data._tokenized import Tokenized
from rljax.data._values import Text


@dataclasses.dataclass(frozen=True)
class Example:
    """A prompt with written responses."""

    id: int  # its place among the examples of its split
    row: Row  # "prompt", "responses", their "scores", and other columns
    tokens: np.ndarray  # of the prompt
    responses: list[np.ndarray]
    masks: list[np.ndarray]  # the tokens of each response that the assistant wrote
    ends: Sequence[np.ndarray] = ()  # where the responses are steps, the place of each one's last token

    @property
    def length(self) -> int:
        return len(self.tokens) + max(map(len, self.responses))


def as_group(row: Row) -> Row:
    """A row of any kind with responses, in the form of a ranking."""
    if "responses" in row:
        return row
    if "chosen" in row:
        scores = [row.get("score_chosen", 1.0), row.get("score_rejected", 0.0)]
        return row | {"responses": [row["chosen"], row["rejected"]], "scores": scores, "comparisons": [[0, 1]]}
    if "completion" in row:
        return row | {"responses": [row["completion"]], "scores": [float(row.get("label") is not False)]}
    whole = row["messages" if "messages" in row else "text"]
    return row | {"prompt": whole[:0], "responses": [whole], "scores": [1.0]}


@dataclasses.dataclass(frozen=True)
class Writer:
    """Encodes responses as a model would have sampled them; or for a `scorer`, as transformers encodes a whole text."""

    encoder: Encoder
    stop_ids: tuple[int, ...]
    scorer: bool = False

    def __call__(self, row: Row) -> list[Example]:
        """One example, or for a long chat whose template rewrites earlier turns, one for each context."""
        prompt, tools = row["prompt"], {"tools": row["tools"]} if row.get("tools") else {}
        if self.scorer:
            texts = [self.encoder.render(prompt + x, whole=True, **tools) for x in row["responses"]]
            rows = [self._ids(text, special=isinstance(prompt, str)) for text in texts]
            shared = max(min(len(os.path.commonprefix(rows)), min(map(len, rows)) - 1), 0)  # type: ignore[type-var]
            return [_example(row, shared, [(ids, [True] * len(ids)) for ids in rows])]
        each = [
            [self._plain(prompt, x)] if isinstance(x, str) else list(self._turns(prompt + x, len(prompt), tools))
            for x in row["responses"]
        ]
        if len(each) == 1:
            return [_example(row, mask.index(True), [(ids, mask)]) for ids, mask in each[0]]
        require(all(len(x) == 1 for x in each), "This chat template cannot show several turns as one response.")
        return [_example(row, min(mask.index(True) for ((_, mask),) in each), [x for (x,) in each])]

    def joined(self, before: str, text: str, special: bool = False) -> tuple[list[int], list[int]]:
        """The tokens of `before` as sampling has them, and then of all of `text`, even where the two would merge."""
        first, whole = self._ids(before, special), self._ids(before + text, special)
        return first, whole[len(first) :] if whole[: len(first)] == first else self._ids(text)

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return self.encoder.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _plain(self, prompt: str, text: str) -> tuple[list[int], list[bool]]:
        first, own = self.joined(prompt, text, special=True)
        end = self.encoder.ending(self.stop_ids)
        first, own = first or end, own + end  # a text without a prompt follows the end of another
        return first + own, [False] * len(first) + [True] * len(own)

    def _turns(self, chat: Text, start: int, tools: Any) -> Iterator[tuple[list[int], list[bool]]]:
        tokens: list[int] = []
        mask: list[bool] = []
        for i in range(max(start, 1), len(chat)):
            if chat[i]["role"] != "assistant" or chat[i].get("weight") == 0:
                continue
            before = self.encoder.render(chat[:i], whole=True, add_generation_prompt=True, **tools)
            after = self.encoder.render(chat[: i + 1], whole=True, **tools)
            first, own = self.joined(before, after[len(before) :] if after.startswith(before) else chat[i]["content"])
            stops = [place for place, token in enumerate(own) if token in self.stop_ids]
            own = own[: stops[-1] + 1] if stops else own + self.encoder.ending(self.stop_ids)
            if first[: len(tokens)] != tokens:  # the template now shows an earlier turn in another way
                yield tokens, mask
                tokens, mask = [], []
            tokens, mask = first + own, mask + [False] * (len(first) - len(tokens)) + [True] * len(own)
        if tokens:
            yield tokens, mask


def _example(row: Row, shared: int, rows: list[tuple[list[int], list[bool]]]) -> Example:
    responses, masks = (
        [np.array(ids[shared:], np.int32) for ids, _ in rows],
        [np.array(x[shared:], bool) for _, x in rows],
    )
    return Example(0, row, np.array(rows[0][0][:shared], np.int32), responses, masks)


def encode_examples(
    rows: Sequence[Row], writer: Callable[[Row], list[Example]], limit: int, split: str, compared: bool, lazy: bool
) -> Tokenized[Example]:
    """Those of at most `limit` tokens. If their responses are to be `compared`, those that have something to."""

    def encode(rows: Sequence[Row]) -> list[Example]:
        return [example for row in rows for example in writer(row)]

    def flaw(example: Example) -> str:
        if example.length > limit:
            return f"are longer than {limit} tokens (data.max_tokens, or the model's positions)"
        if not all(map(len, example.responses)):
            return "have a text with no character that the tokenizer knows"
        if compared and not _differ(example):
            return "prefer no response to a different one"
        return ""

    return Tokenized(rows, encode, flaw, f"{split} examples", lazy)


def _differ(example: Example) -> bool:
    return any(not np.array_equal(example.responses[i], example.responses[j]) for i, j in comparisons(example.row))
