"""Tells when a reply gives the right number in another unit than the gold answer's: 18 cents for $18."""

import re

_SPELLINGS = (
    r"dollars?|usd", r"cents?", r"euros?|€",
    r"millimet(?:er|re)s?|mm", r"centimet(?:er|re)s?|cm", r"met(?:er|re)s?|m", r"kilomet(?:er|re)s?|km|kph",
    r"inch(?:es)?", r"f(?:oo|ee)t|ft", r"yards?|yd", r"miles?|mi|mph",
    r"milligrams?|mg", r"grams?|g", r"kilograms?|kg", r"ounces?|oz", r"pounds?|lbs?|£",
    r"millilit(?:er|re)s?|ml", r"lit(?:er|re)s?", r"gallons?",
    r"seconds|secs?", r"minutes?|mins?", r"hours?|hrs?", r"days?", r"weeks?", r"months?", r"years?",
)  # fmt: skip
_UNITS = [re.compile(rf"(?<![a-z\\])(?:{spellings})(?![a-z])") for spellings in _SPELLINGS]
_NEXT_WORD = re.compile(r"(?:[ }$*~]|\\[), ]|\\text\{){0,8}([a-zA-Z]*)")


def differ(gold: str, answer: str, reply: str) -> bool:
    """Whether both name units, and share none. `answer` is the part of `reply` that states the number."""
    expected = _named(gold)
    if not expected:
        return False
    next_word = _NEXT_WORD.match(reply.rpartition(answer)[2])
    assert next_word
    given = _named(f"{answer} {next_word[1]}")
    return bool(given) and given.isdisjoint(expected)


def _named(text: str) -> set[int]:
    # A dollar sign that has a partner opens LaTeX, and is no currency.
    if "\\$" in text or re.fullmatch(r"\$\d[^$]*", text):
        text += " dollars"
    text = text.lower()
    return {index for index, unit in enumerate(_UNITS) if unit.search(text)}
