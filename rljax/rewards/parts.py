"""What a reward function returns to score the parts of a reply: its spans, its steps, or an episode's turns."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence

from rljax.rewards import quotes

COLUMN = "scored_parts"  # of a transcript: for each reward that gave `Parts`, a list of each `Part`'s fields


@dataclasses.dataclass(frozen=True)
class Part:
    """A scored part of a reply.

    Its place is counted from the end, since a reply, its completion and its answer differ only in how they begin.
    """

    score: float
    text: str | None = None  # None for the whole reply, with its reasoning and its stop token
    followed_by: int = 0  # the number of characters after it
    turn: int = -1  # of an episode, from 0; or -1 for the last reply


@dataclasses.dataclass(frozen=True)
class Parts:
    """A reward with scores for parts of the response. A reward function may return one in place of a number.

    Most methods, and evaluation, read only the `total`. `recipes.with_part_scores` puts each part's score on its
    tokens. In the constructors below, `text` must be the completion or a suffix of it, such as its `answer_text`.
    """

    parts: tuple[Part, ...]
    total: float

    def __post_init__(self) -> None:
        for part in self.parts:
            if not math.isfinite(part.score):
                raise ValueError(f"The score of a part must be a finite number, not {part.score}.")

    def __float__(self) -> float:
        return float(self.total)

    @classmethod
    def of_spans(
        cls, text: str, spans: Iterable[tuple[int, int, float]], total: float | None = None, turn: int = -1
    ) -> "Parts":
        """Gives each `(start, end, score)` to `text[start:end]`. The total is by default the sum of the scores."""
        parts = []
        for start, end, score in spans:
            if not 0 <= start < end <= len(text):
                raise ValueError(f"The span from {start} to {end} is no part of a text of {len(text)} characters.")
            parts.append(Part(float(score), text[start:end], int(len(text) - end), int(turn)))
        return cls(tuple(parts), sum(part.score for part in parts) if total is None else total)

    @classmethod
    def of_quotes(
        cls, text: str, scored: Iterable[tuple[str, float]], total: float | None = None, turn: int = -1
    ) -> "Parts":
        """As `of_spans`, from `(quote, score)` pairs. A slightly misquoted part is still found, and others are skipped.

        If a quote occurs several times, a negative score goes to every occurrence, and any other score to the first.
        """
        spans, _ = quotes.locate(scored, text)
        return cls.of_spans(text, spans, total, turn)

    @classmethod
    def of_steps(
        cls, text: str, scores: Sequence[float | None], separator: str = "\n\n", total: float | None = None
    ) -> "Parts":
        """Takes a score, or None, for each step that `split_steps` finds. The total is by default the mean score."""
        steps = quotes.steps_of(text, separator)
        if len(steps) != len(scores):
            raise ValueError(f"There are {len(scores)} scores for {len(steps)} steps. Find those with split_steps.")
        spans = [(*step, score) for step, score in zip(steps, scores, strict=True) if score is not None]
        return cls.of_spans(text, spans, _mean(scores) if total is None else total)

    @classmethod
    def of_turns(cls, scores: Sequence[float | None], total: float | None = None) -> "Parts":
        """Takes a score, or None, for each turn of an episode. The total is by default the mean score."""
        parts = tuple(Part(float(score), turn=turn) for turn, score in enumerate(scores) if score is not None)
        return cls(parts, _mean(scores) if total is None else total)


def split_steps(text: str, separator: str = "\n\n") -> list[str]:
    """Returns the steps of a text that are not blank, without their separators and the white space around them.

    With the separator "sentences", a step ends with a line, or with the punctuation that ends a sentence.
    """
    steps = [text[start:end].strip() for start, end in quotes.steps_of(text, separator)]
    if separator == quotes.SENTENCES:
        return steps
    return [step.removesuffix(separator.strip()).strip() for step in steps]


def _mean(scores: Sequence[float | None]) -> float:
    given = [score for score in scores if score is not None]
    return statistics.fmean(given) if given else 0.0
