"""Rows from JSON: one object after another, as in JSON Lines, or an array of them."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from rljax.chat.json_values import MOST_DEPTH, too_deep
from rljax.errors import UsageError, require

Row = dict[str, Any]

MOST_CHARACTERS = 1 << 22  # in a row
TOO_LONG = f"is longer than {MOST_CHARACTERS:,} characters, the limit for a row"
_TOO_DEEP = f"is nested more than {MOST_DEPTH} deep, the limit for a row"
# What may lie between two rows: white space, commas, comment lines, and Markdown's fences.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\r\n]*)*+")
# How a file of JSON begins.
START = re.compile(_GAP.pattern + r"""(\{\s*["'}]|\[\s*[{["\]])""")
_WRAPPER = re.compile(r'\ufeff?\s*\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*(?=\[\s*\{)')


def _with_shared_keys(pairs: list[tuple[str, Any]]) -> Row:
    """Makes a dict with interned keys. A copy of each key in each row would take a third of a large set's memory."""
    return {sys.intern(key): value for key, value in pairs}


_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None, object_pairs_hook=_with_shared_keys)


def rows(path: str, file: TextIO) -> Iterator[tuple[str, Row]]:
    """Yields each row with its place, such as "line 3"."""
    # The file is parsed through a window, which is moved on so that the longest allowed row always fits in it.
    window = file.read(2 * MOST_CHARACTERS)
    ahead = file.read(MOST_CHARACTERS)  # the text after the window; empty at the end of the file
    newline = "\n" if "\n" in window else "\r"
    position = _inside_wrapper(window)
    is_wrapped = position > 0
    in_array = False
    line = 1
    start = 0  # where in the window the latest row begins; `line` is the line there
    while True:
        if ahead and len(window) - position <= MOST_CHARACTERS:
            line += window.count(newline, start, position)
            window = window[position:] + ahead
            ahead = file.read(MOST_CHARACTERS)
            position = 0
            start = 0
        position = _GAP.match(window, position).end()  # type: ignore[union-attr]
        if ahead and len(window) - position <= MOST_CHARACTERS:
            continue
        if position == len(window) or (is_wrapped and not in_array and window[position:].strip() == "}"):
            break
        if window[position] == ("]" if in_array else "["):
            in_array = not in_array
            position += 1
            continue

        line += window.count(newline, start, position)
        start = position
        try:
            row, position = _DECODER.raw_decode(window, start)
        except RecursionError:
            raise UsageError(f"{path}, line {line} {_TOO_DEEP}.") from None
        except ValueError as error:
            stopped = getattr(error, "pos", start)
            if stopped - start > MOST_CHARACTERS or (ahead and "Unterminated" in str(error)):
                raise UsageError(f"{path}, line {line} {TOO_LONG}.") from None
            cause = getattr(error, "msg", str(error))
            error_line = line + window.count(newline, start, stopped)
            if error_line > line:
                cause += f", seen at line {error_line}"
            raise UsageError(f"{path}, line {line} is not valid JSON ({cause}).") from error

        if not isinstance(row, dict):
            raise UsageError(f"{path}, line {line} holds a JSON {type(row).__name__}, where a row must be an object.")
        if position - start > MOST_CHARACTERS:
            raise UsageError(f"{path}, line {line} {TOO_LONG}.")
        brackets = window.count("[", start, position) + window.count("{", start, position)
        if brackets > MOST_DEPTH and too_deep(row):  # counting is much quicker than walking the row
            raise UsageError(f"{path}, line {line} {_TOO_DEEP}.")
        if row:
            yield f"line {line}", row
    require(not in_array, f"{path} ends after line {line} without closing its array. It may have been cut short.")


def _inside_wrapper(text: str) -> int:
    """Returns the index at which the array begins if the whole file is like {"data": [...]}, and otherwise 0."""
    wrapper = _WRAPPER.match(text)
    if not wrapper:
        return 0
    try:
        _, end = _DECODER.raw_decode(text, wrapper.end())
    except (ValueError, RecursionError):  # too long to be a row's column; any other fault is met again in its row
        return wrapper.end()
    return wrapper.end() if text[end:].strip() == "}" else 0
