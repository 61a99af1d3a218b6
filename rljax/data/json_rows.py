"""Rows from JSON: one object after another, as in JSON Lines, or an array of them."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from rljax.errors import UsageError, require

Row = dict[str, Any]

MOST_CHARACTERS = 1 << 22  # in a row
MOST_DEPTH = 32
TOO_LONG = f"is longer than {MOST_CHARACTERS:,} characters, the limit for a row"
_TOO_DEEP = f"is nested more than {MOST_DEPTH} deep, the limit for a row"
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\r\n]*)*+")  # with comment lines, and Markdown's fences
START = re.compile(_GAP.pattern + r"""(\{\s*["'}]|\[\s*[{["\]])""")
_WRAPPER = re.compile(r'\ufeff?\s*\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*(?=\[\s*\{)')


def _with_shared_keys(pairs: list[tuple[str, Any]]) -> Row:
    """A copy of each key in each row would take a third of a large set's memory."""
    return {sys.intern(key): value for key, value in pairs}


_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None, object_pairs_hook=_with_shared_keys)


def rows(path: str, file: TextIO) -> Iterator[tuple[str, Row]]:
    """Each row with its line. `text` is a window on the file, which always has room for the longest row."""
    text = file.read(2 * MOST_CHARACTERS)
    more = file.read(MOST_CHARACTERS)
    newline = "\n" if "\n" in text else "\r"
    at = _inside_wrapper(text)
    closing = "}" if at else ""
    line = 1
    counted = 0  # the place up to which lines have been counted
    in_array = False
    while True:
        if more and len(text) - at <= MOST_CHARACTERS:
            line += text.count(newline, counted, at)
            text = text[at:] + more
            more = file.read(MOST_CHARACTERS)
            at = counted = 0
        at = _GAP.match(text, at).end()  # type: ignore[union-attr]
        if more and len(text) - at <= MOST_CHARACTERS:
            continue
        if at == len(text) or (not in_array and closing and text[at:].strip() == closing):
            break
        if text[at] == ("]" if in_array else "["):
            in_array = not in_array
            at += 1
            continue
        line += text.count(newline, counted, at)
        counted = at
        try:
            row, at = _DECODER.raw_decode(text, at)
        except RecursionError:
            raise UsageError(f"{path}, line {line} {_TOO_DEEP}.") from None
        except ValueError as error:
            stopped = getattr(error, "pos", counted)
            if stopped - counted > MOST_CHARACTERS or (more and "Unterminated" in str(error)):
                raise UsageError(f"{path}, line {line} {TOO_LONG}.") from None
            later = text.count(newline, counted, stopped)
            cause = f"{getattr(error, 'msg', error)}{f', seen at line {line + later}' if later else ''}"
            raise UsageError(f"{path}, line {line} is not valid JSON ({cause}).") from error
        if not isinstance(row, dict):
            raise UsageError(f"{path}, line {line} holds a JSON {type(row).__name__}, where a row must be an object.")
        if at - counted > MOST_CHARACTERS:
            raise UsageError(f"{path}, line {line} {TOO_LONG}.")
        if text.count("[", counted, at) + text.count("{", counted, at) > MOST_DEPTH and _too_deep(row):
            raise UsageError(f"{path}, line {line} {_TOO_DEEP}.")
        if row:
            yield f"line {line}", row
    require(not in_array, f"{path} ends after line {line} without closing its array. It may have been cut short.")


def _inside_wrapper(text: str) -> int:
    """Where the array begins, if the whole file is like {"data": [...]}; otherwise 0."""
    wrapper = _WRAPPER.match(text)
    if not wrapper:
        return 0
    try:
        _, end = _DECODER.raw_decode(text, wrapper.end())
    except (ValueError, RecursionError):  # too long to be a row's column; any other fault is met again in its row
        return wrapper.end()
    return wrapper.end() if text[end:].strip() == "}" else 0


def _too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(MOST_DEPTH):
        level = [y for x in level for y in (x.values() if isinstance(x, dict) else x) if isinstance(y, dict | list)]
    return bool(level)
