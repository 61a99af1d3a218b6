"""Strategies that change realistic inputs a little, so that most of them get past a parser's first check."""

import copy
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hypothesis import strategies as st

MAX_CHARACTERS = 100_000  # about the length of a response of 32,000 tokens

_TOKEN = re.compile(r"</?\|?\w+\|?>|\[/?[A-Z_]+\]|\\?[A-Za-z_]+|\d+|.", re.DOTALL)
_ODD_TEXTS = (
    *" \n\t\r\0\"'\\/,.:;=-+*_#$%&|<>()[]{}`019aAe",
    *("\r\n", "\n\n", "```", "\ufeff", "\u2028", "\xa0", "\x85", "\\ud800", "\\u0000", "NaN", "null", "1e999"),
    # Characters that `isdigit`, `\d`, `lower` or IGNORECASE treat in a way of their own.
    *"\u00b2\u0663\uff17\u0130\u0131\u017f\u212a\u00df\u96e8\U0001f600",
)
_BRACKETS = (("[", "]"), ("(", ")"), ("{", "}"), ('{"a":', "}"), ("-", ""), ("\\frac{1}{", "}"), ("\\text{", "}"))
_ODD_VALUES: tuple[object, ...] = (
    *(None, True, False, 0, 1, -1, 2, 0.5, 2**63, 10**400, 1e308, float("inf"), float("nan")),
    *("", " ", "0", "a", "nan", "[]", "{}", "null", "\0", "\ud800", [], {}, [[]], [None], [{}], ["a"], [1], {"a": 1}),
)
_DEEP = re.compile(r'"<deep ([0-9]{1,4})>"')  # stands for nested lists, which `json.dumps` could not write

_LOOP_ODDS = 16  # one text in so many gets the greatest length
_EDITS = st.sampled_from([0, 1, 1, 1, 2, 2, 3, 6])
_COUNTS = st.sampled_from([2] * 10 + [3, 3, 3, 10, 10, 10, 40, 40, 150, 400, 900, 5000, MAX_CHARACTERS])
_TEXT_EDITS = st.sampled_from(["insert", "insert", "replace", "delete", "splice", "repeat", "repeat", "nest", "cut"])
_VALUE_EDITS = st.sampled_from(
    ["odd"] * 3 + ["text"] * 3 + ["delete", "borrow", "wrap", "as_json", "key", "repeat"] * 2
)
_INDEX = st.integers(0, 2**24 - 1)


def pick(draw: st.DrawFn, options: Sequence[Any]) -> Any:
    """Draws one of the options. This is much faster than making a new `sampled_from` each time."""
    return options[draw(_INDEX) % len(options)]


def text(draw: st.DrawFn, seed: str, others: Sequence[str] = (), edits: int | None = None) -> str:
    """Draws `seed` after a few `edits`, which may bring in pieces of the `others`. With 0 edits, it is unchanged."""
    result = seed
    for _ in range(draw(_EDITS) if edits is None else edits):
        result = _edit_text(draw, result, pick(draw, [seed, *others]))[:MAX_CHARACTERS]
    if edits != 0 and not pick(draw, range(_LOOP_ODDS)):
        result = _with_loop(draw, result)
    return result


def _with_loop(draw: st.DrawFn, whole: str) -> str:
    """Fills a text up with copies of one piece, as a model does that is caught in a loop. This finds slow patterns."""
    before, piece, after = _cut(draw, whole)
    piece = pick(draw, [piece, piece, piece, pick(draw, _ODD_TEXTS)]) or " "
    return before + piece * ((MAX_CHARACTERS - len(whole)) // len(piece)) + pick(draw, [after, after, ""])


def _cut(draw: st.DrawFn, whole: str) -> tuple[str, str, str]:
    """Cuts a few tokens out of a text. Returns what comes before them, the tokens, and what follows."""
    tokens = _TOKEN.findall(whole)
    start = pick(draw, range(len(tokens) + 1))
    end = start + pick(draw, [1, 1, 1, 2, 3, 5, 12, 40])
    return "".join(tokens[:start]), "".join(tokens[start:end]), "".join(tokens[end:])


def _edit_text(draw: st.DrawFn, whole: str, other: str) -> str:
    before, piece, after = _cut(draw, whole)
    edit = draw(_TEXT_EDITS)
    if edit == "insert":
        return before + pick(draw, _ODD_TEXTS) * pick(draw, [1, 1, 1, draw(_COUNTS)]) + piece + after
    if edit == "replace":
        return before + pick(draw, _ODD_TEXTS) + after
    if edit == "delete":
        return before + after
    if edit == "splice":
        return before + _cut(draw, other)[1] + piece + after
    if edit == "cut":
        return before
    room = max(MAX_CHARACTERS - len(whole), 0)
    if edit == "repeat":
        return before + piece * min(draw(_COUNTS), 1 + room // max(len(piece), 1)) + after
    opening, closing = pick(draw, _BRACKETS)
    depth = min(draw(_COUNTS), room // len(opening + closing))
    return before + opening * depth + piece + closing * depth + after


def value(draw: st.DrawFn, seed: object, others: Sequence[object] = (), edits: int | None = None) -> Any:
    """Draws a JSON value after a few edits, which may bring in keys and parts of the `others`. See `as_json`."""
    root = [copy.deepcopy(seed)]
    for _ in range(draw(_EDITS) if edits is None else edits):
        parent, key = pick(draw, list(places(root)))
        lender, lent = pick(draw, list(places([pick(draw, [seed, *others])])))
        edit = draw(_VALUE_EDITS)
        old = parent[key]
        if edit == "text" and isinstance(old, str):
            parent[key] = text(draw, old, edits=1)
        elif edit == "delete" and parent is not root:
            del parent[key]
        elif edit == "borrow":
            parent[key] = copy.deepcopy(lender[lent])
        elif edit == "wrap":
            parent[key] = pick(draw, [[old], {str(lent): old}, f"<deep {min(draw(_COUNTS), 5000)}>"])
        elif edit == "as_json":
            parent[key] = pick(draw, [as_json, repr])(old)
        elif edit == "key" and isinstance(parent, dict):
            parent[str(lent)] = pick(draw, [copy.deepcopy(old), copy.deepcopy(lender[lent])])
        elif edit == "repeat" and isinstance(old, list):
            copies = min(draw(_COUNTS), 1 + MAX_CHARACTERS // len(json.dumps(old)), 1000)
            parent[key] = json.loads(json.dumps(old * copies))
        else:
            parent[key] = copy.deepcopy(pick(draw, _ODD_VALUES))
    return root[0]


def places(container: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the container and the key of every value inside a list or a dict."""
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], list | dict):
            yield from places(container[key])


def as_json(mutated: object, indent: int | None = None) -> str:
    """Writes a value from `value`, with any deeply nested lists that were drawn for it."""
    return _DEEP.sub(lambda deep: "[" * int(deep[1]) + "]" * int(deep[1]), json.dumps(mutated, indent=indent))
