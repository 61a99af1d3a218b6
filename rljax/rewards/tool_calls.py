"""ToolRL's score of a reply's tool calls."""

import collections
from collections.abc import Iterable, Sequence

from rljax.chat import Call


def call_match(expected: Sequence[Call], made: Sequence[Call | str]) -> float:
    """Scores from -3 to 3 how well a reply's calls match in their names, parameters' names, and values.

    A string in `made` stands for a malformed call. That, or making no call, earns -3. If none is expected, it is 0.
    """
    if not expected:
        return 0.0
    unmatched = [call for call in made if isinstance(call, Call)]
    if not made or len(unmatched) < len(made):
        return -3.0
    score = _jaccard([call.name for call in expected], [call.name for call in unmatched])
    for wanted in expected:  # each takes the best of the calls with its name that are left
        candidates = {i: _argument_score(wanted, call) for i, call in enumerate(unmatched) if call.name == wanted.name}
        if candidates:
            best = max(candidates, key=candidates.__getitem__)
            score += candidates[best]
            del unmatched[best]
    highest_possible = 1 + sum(1 + len(call.arguments) for call in expected)
    return 6 * score / highest_possible - 3


def _argument_score(wanted: Call, made: Call) -> float:
    """The overlap of the parameters' names, plus 1 for each value that is right."""
    shared = wanted.arguments.keys() & made.arguments.keys()
    right_values = sum(made.arguments[name] == wanted.arguments[name] for name in shared)
    return _jaccard(wanted.arguments.keys(), made.arguments.keys()) + right_values


def _jaccard(first: Iterable[str], second: Iterable[str]) -> float:
    """Intersection over union, with repeats counted. It is 1 if both are empty."""
    first_counts = collections.Counter(first)
    second_counts = collections.Counter(second)
    union = (first_counts | second_counts).total()
    return (first_counts & second_counts).total() / union if union else 1.0
