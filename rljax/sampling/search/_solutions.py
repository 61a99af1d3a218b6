"""Solutions that are made of steps, and finding where steps end among sampled tokens."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rljax.errors import require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclasses.dataclass(frozen=True)
class Solution:
    """A response to a task, or the first steps of one. `Solution(task)` has none yet."""

    task: int
    tokens: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()  # the number of tokens up to the end of each step
    done: bool = False  # nothing can follow
    finished: bool = False  # it stopped by itself, and not at the limit on length
    # For each token: its log-probability as sampled and before filters, and the entropy before filters.
    measures: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 3)), compare=False, repr=False)

    def first(self, steps: int) -> "Solution":
        """The solution as it was after its first `steps` steps."""
        if steps >= len(self.ends):
            return self
        length = (0, *self.ends)[steps]
        return Solution(self.task, self.tokens[:length], self.ends[:steps], measures=self.measures[:length])


@dataclasses.dataclass(frozen=True)
class Boundaries:
    """Where a step ends. The first of `length`, `unlikely` and `separator` that is set decides.

    Attributes:
      separator: a step that has some text ends with the token that completes this.
      length: a step has so many tokens.
      unlikely: a step ends with the last of so many tokens whose probability was less than `below`.
    """

    separator: str = "\n\n"
    length: int = 0
    unlikely: int = 0
    below: float = 0.9

    def __post_init__(self) -> None:
        require(min(self.length, self.unlikely) >= 0, "boundaries.length and boundaries.unlikely must be 0 or more.")
        require(0 < self.below <= 1, f"boundaries.below must be above 0 and at most 1, not {self.below}.")
        require(self.separator, "boundaries.separator must not be empty.")

    @property
    def by_separator(self) -> bool:
        """Whether `separator` decides where steps end."""
        return not (self.length or self.unlikely)

    def __call__(self, tokenizer: "PreTrainedTokenizerFast", tokens: Sequence[int], logprobs: np.ndarray) -> list[int]:
        """The number of tokens up to the end of each step that has ended. `tokens` must begin where a step does."""
        if self.length:
            return list(range(self.length, len(tokens) + 1, self.length))
        if self.unlikely:
            unlikely_places = np.flatnonzero(logprobs < np.log(self.below))
            return (unlikely_places[self.unlikely - 1 :: self.unlikely] + 1).tolist()
        ends = []
        step = ""
        for count, piece in enumerate(pieces(tokenizer, tokens), 1):
            step = (step + piece).lstrip()
            if self.separator in step:
                ends.append(count)
                step = ""
        return ends

    def texts(self, tokenizer: "PreTrainedTokenizerFast", solution: Solution, stop_ids: Sequence[int]) -> list[str]:
        """Each step's text, without its separator, special tokens or a stop token."""
        tokens = solution.tokens
        if tokens and tokens[-1] in stop_ids:
            tokens = tokens[:-1]
        parts = pieces(tokenizer, tokens)
        steps = ["".join(parts[start:end]) for start, end in itertools.pairwise((0, *solution.ends))]
        return [self._without_separator(step) for step in steps] if self.by_separator else steps

    def _without_separator(self, step: str) -> str:
        body, separator, after = step.rpartition(self.separator)
        return body if separator and not after.strip() else step


def pieces(tokenizer: "PreTrainedTokenizerFast", tokens: Sequence[int]) -> list[str]:
    """The text that each token adds. A character that takes several tokens comes with the last."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=True)
    backend = tokenizer.backend_tokenizer
    return [stream.step(backend, token) or "" for token in tokens]
