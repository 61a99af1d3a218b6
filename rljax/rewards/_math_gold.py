"""Reads the gold answers that a cell of a data set holds."""

import re
from collections.abc import Mapping, Set

import numpy as np

from rljax.rewards import math_extract

_MISSING = ("none", "null", "nan", "not a number", "n/a", "na", "<na>")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# As Python, JSON or NumPy writes a list of texts. Only the quotes tell it from an interval.
_LIST_AS_TEXT = re.compile(rf"\[\s*+(?:(?:{_QUOTED})[\s,]*+)*+\]", re.DOTALL)
# Any other backslash is LaTeX's own, left single by whoever typed the list: "\neq" holds no line break.
_ESCAPE = re.compile(r"""\\(u[0-9a-fA-F]{4}|[\\'"/]|[nrt](?![a-z]))""")


def answers(cell: object) -> list[str]:
    """Returns the different answers in a cell: one, unless the cell is a list. An unreadable one is ""."""
    if isinstance(cell, np.ndarray):
        return answers(cell.tolist())
    if isinstance(cell, str) and _LIST_AS_TEXT.fullmatch(cell.strip()):
        cell = [_ESCAPE.sub(_unescaped, quoted[1:-1]) for quoted in re.findall(_QUOTED, cell, re.DOTALL)]
    if isinstance(cell, list | tuple):
        return list(dict.fromkeys(answer for item in cell for answer in answers(item)))
    return [_answer(cell)]


def is_list(cell: object) -> bool:
    """Whether a cell is a list of answers, or such a list written as text."""
    if isinstance(cell, str):
        return bool(_LIST_AS_TEXT.fullmatch(cell.strip()))
    return isinstance(cell, list | tuple | np.ndarray)


def _answer(value: object) -> str:
    if isinstance(value, bool | bytes | Mapping | Set):
        return ""
    if isinstance(value, int) and abs(value) >= 10**math_extract.MAX_LENGTH:
        return ""
    text = str(value).strip()
    return "" if text.lower() in _MISSING else math_extract.gold_answer(text)


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1]
    if code.startswith("u"):
        return chr(int(code[1:], 16))
    return {"n": "\n", "r": "\r", "t": "\t"}.get(code, code)
