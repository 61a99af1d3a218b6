"""From solutions that are written as steps to tokens, as a process reward model reads them."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from rljax.chat import Template
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.data.tasks import Encode, encode_prompts


@dataclasses.dataclass(frozen=True)
class StepWriter:
    """Each step is encoded by itself and followed by the separator, as in TRL, so later steps change no earlier one."""

    tokenizer: Any
    encode_prompts: Encode
    separator: str

    @classmethod
    def of(cls, template: Template, separator: str) -> "StepWriter":
        return cls(template.tokenizer, functools.partial(encode_prompts, template), separator)

    def __call__(self, row: Row) -> list[Example]:
        """`row` has a "prompt", "responses" that are each a list of steps, and perhaps as many lists of "labels"."""
        ids = functools.partial(_ids, self.tokenizer)
        (prompt,) = self.encode_prompts([row])
        steps = [[ids(step) + ids(self.separator) for step in response] for response in row["responses"]]
        responses = [np.array(list(itertools.chain(*response)), np.int32) for response in steps]
        ends = [np.cumsum(list(map(len, response))) - 1 for response in steps]
        return [Example(0, row, np.array(prompt, np.int32), responses, [x >= 0 for x in responses], ends)]


@functools.lru_cache(4096)  # a search meets its earlier steps again in every round
def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def as_solution(row: Row, separator: str) -> Row:
    """A row of the kind "steps" as a group of one, scored by its outcome. One unlabelled text is cut into steps."""
    steps = row["completions"]
    labels = row["labels"]
    if labels == [None]:
        steps = [step for step in steps[0].split(separator) if step.strip()]
        labels = [None] * len(steps)
    outcome = row.get("final_answer_correct")
    outcome = False not in labels if outcome is None else outcome
    return row | {"responses": [steps], "labels": [labels], "scores": [float(outcome)]}
