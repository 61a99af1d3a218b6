"""ToolRL's score of a reply's tool calls."""

import collections
from collections.abc import Iterable, Sequence

from rljax.chat import Call


def call_match(expected: Sequence[Call], made: Sequence[Call | str]) -> float:
    """From -3 to 3: the overlap of names, of parameters' names, and of their values. 0 if no call is expected."""
    unused = [call for call in made if isinstance(call, Call)]
    if not expected or not made or len(unused) < len(made):
        return -3.0 * bool(expected)
    score = _overlap([call.name for call in expected], [call.name for call in unused])
    for name, wanted in expected:
        scores = {
            i: _overlap(wanted, call.arguments) + sum(call.arguments.get(key, ...) == x for key, x in wanted.items())
            for i, call in enumerate(unused)
            if call.name == name
        }
        if scores:
            score += max(scores.values())
            del unused[max(scores, key=scores.__getitem__)]
    return 6 * score / (1 + sum(1 + len(call.arguments) for call in expected)) - 3


def _overlap(first: Iterable[str], second: Iterable[str]) -> float:
    a = collections.Counter(list(first))
    b = collections.Counter(list(second))
    return (a & b).total() / (a | b).total() if a or b else 1.0
