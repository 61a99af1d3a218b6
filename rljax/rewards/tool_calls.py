"""Scores of a reply's tool calls against the expected ones: ToolRL's, and TL-Training's."""

import collections
import json
from collections.abc import Iterable, Sequence

from rljax.chat import Call, read_text
from rljax.chat.calls import BARE, Tool, as_call, properties_of
from rljax.chat.tools import ToolsLike, read_tools
from rljax.data.json_rows import Row
from rljax.data.values import Text, brief
from rljax.errors import UsageError, require
from rljax.marks import checks_rows
from rljax.rewards._reply_text import answer_text


def expected_calls(column: object) -> list[Call]:
    """Reads a row's column `calls`: one call or a list of them, as objects or as JSON text."""
    try:
        calls = json.loads(column) if isinstance(column, str) else column
        if isinstance(calls, dict):
            calls = [calls]
        return [as_call(call) for call in calls]  # type: ignore[union-attr]
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(
            f"'calls' must be a list of objects with 'name' and 'arguments', not {brief(column)}."
        ) from error


def _check_rows(rows: Sequence[Row]) -> None:
    for row in rows:
        if row.get("calls") is not None:
            _expected_call(row["calls"], row.get("tools"))


@checks_rows(_check_rows)
def graded_call(
    completions: Sequence[Text], calls: Sequence[object], tools: Sequence[ToolsLike], **_: object
) -> list[float | None]:
    """TL-Training's reward: 1 for the expected tool call, and down to -2 by the kind of error.

    Ye et al. 2024, "TL-Training", arXiv:2412.15495. The column `calls` has the one call that is expected, and `tools`
    has the schemas of those on offer. A row without `calls` gets no score. The grades are those of the authors' code:

    - No call that can be read, several calls, or a tool that is not on offer: -2.
    - Another of the tools: -1.5.
    - The sum of -0.8 for any parameter that the tool lacks, -0.5 for any needless one, and -0.5 for any missing one.
    - The right parameters with a wrong value: -0.25.
    """
    scores: list[float | None] = []
    for completion, column, offered in zip(completions, calls, tools, strict=True):
        if column is None:
            scores.append(None)
            continue
        expected, schemas = _expected_call(column, offered)
        parts = read_text(answer_text(completion))
        made = parts.calls or BARE(parts.answer, ())[0]
        scores.append(_grade(made, expected, schemas))
    return scores


def _expected_call(column: object, offered: ToolsLike) -> tuple[Call, list[Tool]]:
    """A row's one call, and the schemas of its tools."""
    calls = expected_calls(column)
    require(len(calls) == 1, f"graded_call grades one call, and a row's 'calls' has {len(calls)}: {brief(column)}.")
    try:
        schemas = read_tools(offered)
    except ValueError as error:
        raise UsageError(f"{error}.") from error
    require(
        calls[0].name in _names(schemas), f"A row expects a call of {calls[0].name!r}, which is not among its 'tools'."
    )
    return calls[0], schemas


def _names(tools: Sequence[Tool]) -> set[str]:
    return {tool["function"]["name"] for tool in tools}


def _grade(made: Sequence[Call | str], expected: Call, tools: Sequence[Tool]) -> float:
    call = made[0] if len(made) == 1 else None
    if not isinstance(call, Call) or call.name not in _names(tools):
        return -2.0
    if call.name != expected.name:
        return -1.5
    parameters = properties_of(call.name, tools).keys()
    # Parquet and Arrow give every call a null for each argument of any other, so a null counts as left out.
    given = {name: value for name, value in call.arguments.items() if value is not None}
    wanted = {name: value for name, value in expected.arguments.items() if value is not None}
    unwanted = given.keys() - wanted.keys()
    penalty = 0.0
    if unwanted - parameters:
        penalty += 0.8
    if unwanted & parameters:
        penalty += 0.5
    if wanted.keys() - given.keys():
        penalty += 0.5
    if penalty:
        return -penalty
    return 1.0 if given == wanted else -0.25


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
