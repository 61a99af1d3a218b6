"""From rows with written responses to tokens: one copy of the prompt, and the responses that follow it."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from rljax.chat import Template
from rljax.chat.contexts import written_turns
from rljax.chat.replies import without_reasoning
from rljax.data.fields import comparisons
from rljax.data.json_rows import Row
from rljax.data.tasks import naming
from rljax.data.tokenized import Tokenized
from rljax.errors import require

Masked = tuple[list[int], list[bool]]  # tokens, and which of them the assistant wrote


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
    """Encodes responses as a model would have sampled them.

    For a `scorer`, it encodes them without their reasoning, as transformers encodes a whole text.
    """

    template: Template
    scorer: bool = False

    def __call__(self, row: Row) -> list[Example]:
        """One example, or for a long chat whose template rewrites earlier turns, one for each context."""
        prompt = row["prompt"]
        with naming(row):
            template = self.template.for_row(row)
            if self.scorer:
                texts = [template.render(prompt + without_reasoning(x), whole=True) for x in row["responses"]]
                return of_whole_texts(row, [template.vocabulary.encode(x, isinstance(prompt, str)) for x in texts])
            if isinstance(prompt, str):
                return of_contexts(row, [[_plain(template, prompt, x)] for x in row["responses"]])
            turns = [written_turns(template, prompt + x, len(prompt)) for x in row["responses"]]
            return of_contexts(row, [list(in_contexts(own)) for own in turns])


def _plain(template: Template, prompt: str, text: str) -> Masked:
    template.render(prompt + text)  # it refuses tools that are not shown
    vocabulary = template.vocabulary
    first = vocabulary.encode(prompt, special=True)
    whole = vocabulary.encode(prompt + text, special=True)
    # The prompt keeps the tokens that sampling has, even where the two texts would merge.
    own = whole[len(first) :] if whole[: len(first)] == first else vocabulary.encode(text)
    first = first or vocabulary.end_of_text  # a text without a prompt follows the end of another
    own = own + vocabulary.end_of_text
    return first + own, [False] * len(first) + [True] * len(own)


def in_contexts(turns: Iterable[tuple[list[int], list[int]]]) -> Iterator[Masked]:
    """Joins each turn, a context and a reply, to the last one for as long as it goes on from that."""
    tokens: list[int] = []
    mask: list[bool] = []
    for context, reply in turns:
        if context[: len(tokens)] != tokens:  # the template now shows an earlier turn in another way
            yield tokens, mask
            tokens = []
            mask = []
        mask = mask + [False] * (len(context) - len(tokens)) + [True] * len(reply)
        tokens = context + reply
    if tokens:
        yield tokens, mask


def of_contexts(row: Row, responses: list[list[Masked]]) -> list[Example]:
    """From the contexts of each response."""
    if len(responses) == 1:
        return [_example(row, mask.index(True), [(ids, mask)]) for ids, mask in responses[0]]
    require(all(len(x) == 1 for x in responses), "This chat template cannot show several turns as one response.")
    return [_example(row, min(mask.index(True) for ((_, mask),) in responses), [x for (x,) in responses])]


def of_whole_texts(row: Row, texts: list[list[int]]) -> list[Example]:
    shared = max(min(len(os.path.commonprefix(texts)), min(map(len, texts)) - 1), 0)  # type: ignore[type-var]
    return [_example(row, shared, [(ids, [True] * len(ids)) for ids in texts])]


def _example(row: Row, shared: int, rows: list[Masked]) -> Example:
    responses = [np.array(ids[shared:], np.int32) for ids, _ in rows]
    masks = [np.array(x[shared:], bool) for _, x in rows]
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
