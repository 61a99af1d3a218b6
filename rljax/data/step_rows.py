"""From solutions that are written as steps to tokens, as a process reward model reads them."""

import dataclasses
import functools
import itertools
from typing import TYPE_CHECKING

import numpy as np

from rljax.chat import Template
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.data.tasks import Encode, encode_prompts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclasses.dataclass(frozen=True)
class StepWriter:
    """Tokenises solutions step by step, as TRL does, so that later steps never change an earlier one's tokens.

    Each step is followed by the separator.
    """

    tokenizer: "PreTrainedTokenizerBase"
    encode_prompts: Encode
    separator: str

    @classmethod
    def of(cls, template: Template, separator: str) -> "StepWriter":
        return cls(template.tokenizer, functools.partial(encode_prompts, template), separator)

    def __call__(self, row: Row) -> list[Example]:
        """Returns the example of a row that has a "prompt", and "responses" that are each a list of steps."""
        (prompt,) = self.encode_prompts([row])
        separator = _ids(self.tokenizer, self.separator)
        responses = []
        ends = []
        for response in row["responses"]:
            steps = [_ids(self.tokenizer, step) + separator for step in response]
            responses.append(np.array(list(itertools.chain(*steps)), np.int32))
            ends.append(np.cumsum([len(step) for step in steps]) - 1)
        masks = [np.ones(len(response), bool) for response in responses]
        return [Example(0, row, np.array(prompt, np.int32), responses, masks, ends)]


@functools.lru_cache(4096)  # a search meets its earlier steps again in every round
def _ids(tokenizer: "PreTrainedTokenizerBase", text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def as_solution(row: Row, separator: str) -> Row:
    """Converts a row of the kind "steps" into a group of one response, scored by its outcome.

    A solution that is one unlabelled text is cut into steps at the separator.
    """
    steps = row["completions"]
    labels = row["labels"]
    if labels == [None]:
        steps = [step for step in steps[0].split(separator) if step.strip()]
        labels = [None] * len(steps)
    outcome = row.get("final_answer_correct")
    if outcome is None:
        outcome = False not in labels
    return row | {"responses": [steps], "labels": [labels], "scores": [float(outcome)]}
