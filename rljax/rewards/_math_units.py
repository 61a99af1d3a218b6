"""Tells when a reply gives the right number in another unit than the gold answer's: 18 cents for $18."""

import re

# One pattern for each unit.
_SPELLINGS = (
    r"dollars?|usd", r"cents?", r"euros?|€",
    r"millimet(?:er|re)s?|mm", r"centimet(?:er|re)s?|cm", r"met(?:er|re)s?|m", r"kilomet(?:er|re)s?|km|kph",
    r"inch(?:es)?", r"f(?:oo|ee)t|ft", r"yards?|yd", r"miles?|mi|mph",
    r"milligrams?|mg", r"grams?|g", r"kilograms?|kg", r"ounces?|oz", r"pounds?|lbs?|£",
    r"millilit(?:er|re)s?|ml", r"lit(?:er|re)s?", r"gallons?",
    r"seconds|secs?", r"minutes?|mins?", r"hours?|hrs?", r"days?", r"weeks?", r"months?", r"years?",
)  # fmt: skip
_UNITS = [re.compile(rf"(?<![a-z\\])(?:{spellings})(?![a-z])") for spellings in _SPELLINGS]
# The word after a number, beyond any closing braces, Markdown and LaTeX spacing.
_NEXT_WORD = re.compile(r"(?:[ }$*~]|\\[), ]|\\text\{){0,8}([a-zA-Z]*)")


def differ(gold: str, answer: str, reply: str) -> bool:
    """Whether the gold answer and the reply both name units, and share none. `answer` is the reply's final answer."""
    expected = _units_in(gold)
    if not expected:
        return False
    next_word = _NEXT_WORD.match(reply.rpartition(answer)[2])
    assert next_word
    given = _units_in(f"{answer} {next_word[1]}")
    return bool(given) and given.isdisjoint(expected)


def _units_in(text: str) -> set[int]:
    """Returns the units that a text names, as indices into `_UNITS`."""
    # A dollar sign that has a partner opens LaTeX, and is no currency.
    if "\\$" in text or re.fullmatch(r"\$\d[^$]*", text):
        text += " dollars"
    text = text.lower()
    return {index for index, unit in enumerate(_UNITS) if unit.search(text)}
