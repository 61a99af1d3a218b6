"""The reward for following verifiable instructions, and reading them from a row."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from rljax.data.json_rows import Row
from rljax.data.values import Text
from rljax.errors import UsageError, require, unknown
from rljax.marks import checks_rows
from rljax.rewards._reply_text import answer_text
from rljax.rewards.instructions_kinds import CHECKERS, NEED_DETECTOR, Relation, detector


def _check_rows(rows: Sequence[Row], **_: object) -> None:
    checked = set()
    for row in rows:
        constraints = (row.get("instruction_id_list"), row.get("kwargs"))
        if row.get("instruction_id_list") and repr(constraints) not in checked:
            read_constraints(*constraints)
            checked.add(repr(constraints))


@checks_rows(_check_rows)
def follows_instructions(
    completions: Sequence[Text],
    instruction_id_list: Sequence[Sequence[str] | None],
    kwargs: Sequence[Sequence[Mapping[str, object] | None] | None],
    *,
    partial_credit: bool = False,
    **_: object,
) -> list[float | None]:
    """Scores 1.0 where a reply keeps all of its row's constraints, and 0.0 where it does not.

    Args:
        completions: Strings, or lists of chat messages of which the last assistant message is graded.
        instruction_id_list: For each reply, the kinds of its constraints, by IFEval's names.
        kwargs: For each reply, a dict of arguments for each constraint. Those that are None are ignored.
        partial_credit: Scores the share of the constraints that a reply keeps.

    Returns:
        One score a reply, or None where a row has no constraints.
    """
    scores: list[float | None] = []
    for completion, kinds, arguments in zip(completions, instruction_id_list, kwargs, strict=True):
        if not kinds:
            scores.append(None)
            continue
        text = answer_text(completion).strip()
        says_something = any(map(str.isalnum, text))  # silence would keep every "do not"
        kept = [says_something and check(text) for check in read_constraints(kinds, arguments)]
        scores.append(sum(kept) / len(kept) if partial_credit else float(all(kept)))
    return scores


def read_constraints(kinds: object, kwargs: object) -> list[Callable[[str], bool]]:
    """Returns a check of a reply for each constraint of a row. Raises a `UsageError` if one cannot be checked."""
    if not (isinstance(kinds, list | tuple) and isinstance(kwargs, list | tuple) and len(kinds) == len(kwargs) > 0):
        raise UsageError("instruction_id_list and kwargs must be lists of the same length, and not empty.")
    return [_read_constraint(str(kind), arguments or {}) for kind, arguments in zip(kinds, kwargs, strict=True)]


def _read_constraint(kind: str, arguments: Any) -> Callable[[str], bool]:
    if kind not in CHECKERS:
        raise unknown("kind of instruction", kind, CHECKERS)
    require(isinstance(arguments, dict), f"The kwargs of {kind} must be a dict, not {arguments!r}.")
    # The Hub's copy of IFEval gives every constraint every argument, as None where it does not apply.
    given = {name: value for name, value in arguments.items() if value is not None}
    _, *parameters = inspect.signature(CHECKERS[kind]).parameters.values()
    names = [parameter.name for parameter in parameters]
    require(set(given) == set(names), f"{kind} takes the kwargs {names}, not {list(given)}.")
    for parameter in parameters:
        fits, wanted = _TYPES[parameter.annotation]
        value = given[parameter.name]
        require(fits(value), f"The {parameter.name} of {kind} must be {wanted}, not {value!r}.")
    language = given.get("language", "en")
    if kind in NEED_DETECTOR and language not in _languages():
        raise unknown("language", language, _languages())
    return functools.partial(CHECKERS[kind], **given)


@functools.cache
def _languages() -> set[str]:
    return {language for language, _ in detector().rank("any text")}


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


# For each annotation of a checker's parameter: a test of a value, and what it asks for in words.
_TYPES: dict[object, tuple[Callable[[object], object], str]] = {
    int: (lambda value: type(value) is int and value >= 0, "a whole number"),
    str: (_is_text, "text"),
    list[str]: (lambda value: isinstance(value, list) and value and all(map(_is_text, value)), "a list of words"),
    Relation: (lambda value: value in get_args(Relation), "'less than' or 'at least'"),
}
