"""Tokenises rows with written responses into examples: one copy of the prompt, and the responses that follow it."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from rljax import images
from rljax.chat import Template
from rljax.chat.contexts import written_turns
from rljax.chat.replies import without_reasoning
from rljax.data.input_template import InputTemplate
from rljax.data.json_rows import Row
from rljax.data.rankings import comparisons
from rljax.data.tasks import naming
from rljax.data.tokenized import Tokenized
from rljax.errors import require

Masked = tuple[list[int], list[bool]]  # tokens, and which of them the assistant wrote


@dataclasses.dataclass(frozen=True)
class Example:
    """A prompt with written responses."""

    id: int  # its index among the examples of its split
    row: Row  # "prompt", "responses", their "scores", and other columns
    tokens: np.ndarray  # of the prompt
    responses: list[np.ndarray]
    masks: list[np.ndarray]  # for each response, true on the tokens that the assistant wrote
    ends: Sequence[np.ndarray] = ()  # for each response that is written as steps, the index of each step's last token

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the longest response."""
        return len(self.tokens) + max(map(len, self.responses))


def as_group(row: Row) -> Row:
    """Converts a pair, a completion, a chat or a text into a ranking: a `prompt`, `responses` and their `scores`."""
    if row.get("responses") is not None:
        return row
    if row.get("chosen") is not None:
        scores = [row.get("score_chosen", 1.0), row.get("score_rejected", 0.0)]
        return row | {"responses": [row["chosen"], row["rejected"]], "scores": scores, "comparisons": [[0, 1]]}
    if row.get("completion") is not None:
        return row | {"responses": [row["completion"]], "scores": [float(row.get("label") is not False)]}
    whole = row.get("messages") or row["text"]
    empty_prompt = whole[:0]  # "" before a text, [] before a chat
    return row | {"prompt": empty_prompt, "responses": [whole], "scores": [1.0]}


@dataclasses.dataclass(frozen=True)
class Writer:
    """Tokenises written responses as the model would have sampled them.

    Attributes:
      template: the model's chat template.
      scorer: whether the model is a reward model. That reads a response without its reasoning, and tokenised together
        with the prompt, as transformers would tokenise the whole text.
      input_template: a reward model's, which then makes the whole text, in place of the chat template.
    """

    template: Template
    scorer: bool = False
    input_template: InputTemplate | None = None

    def __call__(self, row: Row) -> list[Example]:
        """Returns a row's example. If the template rewrites a chat's earlier turns, there is one for each context."""
        prompt = row["prompt"]
        responses = row["responses"]
        is_plain = isinstance(prompt, str)
        with naming(row):
            if self.input_template:
                vocabulary = self.template.vocabulary
                texts = [self.input_template.fill(row, response, vocabulary.harmless) for response in responses]
                return of_whole_texts(row, [vocabulary.encode(text, special=True) for text in texts])
            template = self.template.for_row(row)
            if self.scorer:
                texts = [template.render(prompt + without_reasoning(response), whole=True) for response in responses]
                return of_whole_texts(row, [template.vocabulary.encode(text, special=is_plain) for text in texts])
            if is_plain:
                return of_contexts(row, [[_encode_plain(template, prompt, response)] for response in responses])
            turns = [written_turns(template, prompt + response, len(prompt)) for response in responses]
            return of_contexts(row, [list(in_contexts(response_turns)) for response_turns in turns])


def _encode_plain(template: Template, prompt: str, response: str) -> Masked:
    """Tokenises a plain-text prompt and its response, which ends with the stop token."""
    template.render(prompt + response)  # raises if the row has tools that the text does not show
    vocabulary = template.vocabulary
    prompt_ids = vocabulary.encode(prompt, special=True)
    whole_ids = vocabulary.encode(prompt + response, special=True)
    if whole_ids[: len(prompt_ids)] == prompt_ids:
        response_ids = whole_ids[len(prompt_ids) :]
    else:  # a token spans the boundary, but the prompt must keep the tokens that it has when sampling
        response_ids = vocabulary.encode(response)
    prompt_ids = prompt_ids or vocabulary.end_of_text  # a text without a prompt follows the end of another
    response_ids = response_ids + vocabulary.end_of_text
    return prompt_ids + response_ids, [False] * len(prompt_ids) + [True] * len(response_ids)


def in_contexts(turns: Iterable[tuple[list[int], list[int]]]) -> Iterator[Masked]:
    """Merges turns, each the tokens of a context and of a reply, into as few masked sequences as possible.

    A turn joins the sequence before it if its context begins with that sequence.
    """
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
    """Builds examples from each response's masked sequences. The prompt ends where the assistant first writes.

    A lone response gives an example for each of its sequences. Responses that are compared must have one each.
    """
    for ids, mask in itertools.chain.from_iterable(responses):
        has_written_image = min(itertools.compress(ids, mask), default=0) < 0
        require(not has_written_image, "A text that is to be learnt has an image, and a model writes only text.")
    if len(responses) == 1:
        return [_example(row, mask.index(True), [(ids, mask)]) for ids, mask in responses[0]]
    require(
        all(len(contexts) == 1 for contexts in responses),
        "This chat template cannot show several turns as one response.",
    )
    sequences = [contexts[0] for contexts in responses]
    prompt_length = min(mask.index(True) for _, mask in sequences)
    return [_example(row, prompt_length, sequences)]


def of_whole_texts(row: Row, texts: list[list[int]]) -> list[Example]:
    """Builds an example whose prompt is the texts' common prefix. Each response keeps at least its last token."""
    common = len(os.path.commonprefix(texts))  # type: ignore[type-var]
    shortest = min(map(len, texts))
    prompt_length = len(images.cut_before_image(texts[0], max(min(common, shortest - 1), 0)))
    return [_example(row, prompt_length, [(ids, [True] * len(ids)) for ids in texts])]


def _example(row: Row, prompt_length: int, sequences: list[Masked]) -> Example:
    first_ids, _ = sequences[0]
    prompt = np.array(first_ids[:prompt_length], np.int32)
    responses = [np.array(ids[prompt_length:], np.int32) for ids, _ in sequences]
    masks = [np.array(mask[prompt_length:], bool) for _, mask in sequences]
    return Example(0, row, prompt, responses, masks)


def encode_examples(
    rows: Sequence[Row], writer: Callable[[Row], list[Example]], limit: int, split: str, compared: bool, lazy: bool
) -> Tokenized[Example]:
    """Tokenises a split's rows, leaving out examples of more than `limit` tokens.

    If the responses are to be `compared`, an example must also prefer one response to a different one.
    """

    def encode(rows: Sequence[Row]) -> list[Example]:
        return [example for row in rows for example in writer(row)]

    def flaw(example: Example) -> str:
        if example.length > limit:
            return f"are longer than {limit} tokens (data.max_tokens, or the model's positions)"
        if not all(map(len, example.responses)):
            return "have a text with no character that the tokenizer knows"
        if compared and not _has_preference(example):
            return "prefer no response to a different one"
        return ""

    return Tokenized(rows, encode, flaw, f"{split} examples", lazy)


def _has_preference(example: Example) -> bool:
    return any(not np.array_equal(example.responses[i], example.responses[j]) for i, j in comparisons(example.row))
