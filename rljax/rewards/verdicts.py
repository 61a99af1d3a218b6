"""The last line of a judge's reply, which holds its verdict: reading it as scores, and writing it for SFT.

Nothing before that line is read, so a verdict that the judge quotes from a response counts for nothing.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from rljax.errors import require
from rljax.rewards.quotes import locate

_MARKUP = " \t*_`#$."  # what chat models put around a line or a word
_BETWEEN = r"[\s,;*`]*"
_NUMBER = r"-?\d+(?:\.\d+)?"
_QUOTE = r'([+-])\s*("(?:[^"\\]|\\.)+")'


class Parser(Protocol):
    """The syntax of a verdict. `texts` are those that were judged, in the order in which the judge saw them."""

    @property
    def instruction(self) -> str:
        """Tells a judge what to write, as the end of the sentence "End with the line `Verdict:` followed by ..."."""

    def read(self, verdict: str, texts: Sequence[str]) -> Sequence[float]:
        """Returns the scores. Raises ValueError for anything but one whole verdict."""

    def write(self, scores: Sequence[float], texts: Sequence[str]) -> str:
        """Returns the verdict that comes nearest to these scores."""


def last_line(reply: str, label: str) -> str:
    """Returns what follows the `label` on a reply's last line. Raises ValueError if that line begins otherwise."""
    line = reply.strip().rpartition("\n")[2]
    if not label:
        return line.strip()
    name = re.escape(label.removesuffix(":"))
    colon = r"[\s*_`]*:" if label.endswith(":") else ""
    found = re.fullmatch(rf"[\s*_`#]*{name}{colon}(.*)", line, re.IGNORECASE)
    if not found:
        raise ValueError(f"its last line must begin with {label!r}, and is {line[-80:]!r}")
    return found[1].strip(_MARKUP)


def option_in(line: str, first: str, second: str) -> str | None:
    """Returns the option that stands alone on a line, or None.

    It may have markup around it, and a label before it, as in "**Answer:** Response A."
    """
    options = f"({re.escape(first)})|{re.escape(second)}"
    found = re.fullmatch(rf"\W*(?:\w[\w ]*+:\W*)?(?:response\s+)?(?:{options})\W*", line, re.IGNORECASE)
    if not found:
        return None
    return first if found[1] else second


def _bare(verdict: str) -> str:
    """Takes off the markup, and any box or brackets around the whole."""
    verdict = verdict.strip(_MARKUP)
    boxed = re.fullmatch(r"\\boxed\{(.*)\}", verdict)
    return (boxed[1] if boxed else verdict).strip("[]" + _MARKUP)


def _require_distinct(words: Sequence[str]) -> None:
    distinct = {word.lower() for word in words}
    require(all(words) and len(distinct) == len(words) > 1, f"A verdict needs different words, not {tuple(words)}.")


@dataclasses.dataclass(frozen=True)
class Grades:
    """A grade for each text, as in "7, 3". The worst grade is the score 0, and the best is 1.

    Attributes:
      low, high: the worst and the best number.
      words: grades in place of the numbers, from the worst to the best, such as ("wrong", "right").
      joiner: is written between two grades.
    """

    low: int = 1
    high: int = 10
    words: tuple[str, ...] = ()
    joiner: str = ", "

    def __post_init__(self) -> None:
        require(self.low < self.high, f"A judge's lowest grade must be below its highest, not {self.low}, {self.high}.")
        require(re.fullmatch(_BETWEEN, self.joiner), f"Grades are joined by commas or spaces, not {self.joiner!r}.")
        require(self.joiner or self.words, "Numbers need a joiner between them.")
        if self.words:
            _require_distinct(self.words)

    @property
    def instruction(self) -> str:
        if self.words:
            return " or ".join(reversed(self.words))
        return f"a number from {self.low} (worst) to {self.high} (best)"

    def read(self, verdict: str, texts: Sequence[str]) -> list[float]:
        grade = rf"({_NUMBER})(?:\s*/\s*{self.high}\b)?"
        if self.words:
            grade = f"({'|'.join(map(re.escape, sorted(self.words, key=len, reverse=True)))})"
        pieces = re.split(grade, _bare(verdict), flags=re.IGNORECASE)
        grades = pieces[1::2]
        between = pieces[::2]
        is_run_together = self.joiner and not all(between[1:-1])  # as in "7-8"
        if len(grades) != len(texts) or is_run_together or not re.fullmatch(_BETWEEN, "".join(between)):
            raise ValueError(f"its verdict must have {len(texts)} of: {self.instruction}. It is {verdict[:80]!r}")
        return list(map(self._score, grades))

    def _score(self, grade: str) -> float:
        if self.words:
            words = [word.lower() for word in self.words]
            if grade.lower() not in words:  # IGNORECASE also takes look-alikes, such as a dotless i
                raise ValueError(f"its grade {grade!r} is not {self.instruction}")
            return words.index(grade.lower()) / (len(words) - 1)
        if not self.low <= float(grade) <= self.high:
            raise ValueError(f"its grade {grade[:20]} is not from {self.low} to {self.high}")
        return (float(grade) - self.low) / (self.high - self.low)

    def write(self, scores: Sequence[float], texts: Sequence[str]) -> str:
        grades = self.words or tuple(map(str, range(self.low, self.high + 1)))
        return self.joiner.join(grades[round(score * (len(grades) - 1))] for score in scores)


@dataclasses.dataclass(frozen=True)
class Winner:
    """The name of the better of two texts, which scores 1 and the other 0. With a word for a `tie`, both get a half."""

    names: tuple[str, ...] = ("A", "B")
    tie: str = ""

    def __post_init__(self) -> None:
        require(len(self.names) == 2, f"A pair has two names, not {self.names}.")
        _require_distinct([*self.names, self.tie] if self.tie else self.names)

    @property
    def instruction(self) -> str:
        return " or ".join(filter(None, [*self.names, self.tie]))

    def read(self, verdict: str, texts: Sequence[str]) -> list[float]:
        word = _bare(verdict).lower().removeprefix("response ")
        if self.tie and word == self.tie.lower():
            return [0.5, 0.5]
        scores = [float(word == name.lower()) for name in self.names]
        if not any(scores):
            raise ValueError(f"its verdict must be {self.instruction}, and is {verdict[:80]!r}")
        return scores

    def write(self, scores: Sequence[float], texts: Sequence[str]) -> str:
        if scores[0] == scores[1]:
            require(self.tie, "These two responses tie, and the form has no word for a tie.")
            return self.tie
        return self.names[int(scores[1] > scores[0])]


@dataclasses.dataclass(frozen=True)
class Quotes:
    """Spans of one text, as in `+"a good part", -"a poor part"`, or `none`. Each is a JSON string.

    There is a score for each *character*: 1 in a good span, -1 in a poor one, and otherwise 0. `quotes.locate` finds
    the spans. A quotation that it cannot find is passed over; but if it finds none, or the parser is `strict`, the
    verdict is unreadable.
    """

    strict: bool = False
    instruction = 'exact quotations of its good and poor parts, as in +"a good part", -"a poor part"; or by none'

    def read(self, verdict: str, texts: Sequence[str]) -> list[float]:
        (text,) = texts
        if _bare(verdict).lower() == "none":
            return [0.0] * len(text)
        found = re.findall(_QUOTE, verdict)
        if not found or not re.fullmatch(_BETWEEN, re.sub(_QUOTE, "", verdict)):
            raise ValueError(f'its verdict must be like +"good", -"poor", or be none. It is {verdict[:80]!r}')
        try:
            quotes = [(json.loads(written, strict=False), float(f"{sign}1")) for sign, written in found]
        except json.JSONDecodeError as error:
            raise ValueError(f"it has a quotation that is no JSON string ({error.msg}): {verdict[:80]!r}") from error
        scores, missed = by_character(quotes, text)
        if missed and (self.strict or not any(scores)):
            raise ValueError(f"it quotes what is not in the response: {verdict[:80]!r}")
        return scores

    def write(self, scores: Sequence[float], texts: Sequence[str]) -> str:
        (text,) = texts
        quotes = []
        for sign, run in itertools.groupby(zip(np.sign(scores), text, strict=True), lambda marked: marked[0]):
            span = "".join(character for _, character in run)
            if sign:
                quotes.append(("+" if sign > 0 else "-") + json.dumps(span, ensure_ascii=False))
        return ", ".join(quotes) or "none"


def by_character(quotes: Sequence[tuple[str, float]], text: str) -> tuple[list[float], bool]:
    """Returns each character's score, the lower where quotations overlap; and whether any is not in the text."""
    spans, missed = locate(quotes, text)
    scores = np.zeros(len(text))
    for span in sorted(spans, key=lambda span: -span.score):
        scores[span.start : span.end] = span.score
    return scores.tolist(), bool(missed)
