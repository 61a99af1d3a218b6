"""Handles the columns that change what a row means, such as Alpaca's `input` or a numbered `score_2`.

Each is used as in the well-known layout that has it. Where its meaning is in doubt the row is refused, with a
ValueError that names the setting which would settle it.
"""

import collections
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rljax.data import image_rows, sets, values
from rljax.data._conversations import with_standard_calls
from rljax.data._tables import parse_list, plain_name
from rljax.data.fields import QUESTIONS, columns_of
from rljax.data.json_rows import Row
from rljax.errors import UsageError

RANKING_KINDS = ("chats", "pairs", "labels", "rankings")  # the kinds that can be made from ranked responses
NUMBERED = re.compile(r"(response|score|rank)_?(\d+)")
_SYNONYMS = {
    "preferred_output": "chosen",  # OpenAI
    "non_preferred_output": "rejected",
    "system_prompt": "system",  # OpenOrca
    "kto_tag": "label",  # LLaMA-Factory
}
_GOLD_ANSWERS = ("reference_answer", "ideal")  # OpenAI's reinforcement fine-tuning, and its evals
_PROMPT_PARTS = ("input", "context", "passage")
_OPTIONS = ("choices", "options")
_MEDIA = ("video", "videos", "audio", "audios")
NAMES = frozenset({*_SYNONYMS, *_PROMPT_PARTS, *_OPTIONS, *_MEDIA, *image_rows.COLUMNS, "history"})
# Names of columns that suggest a ranking of the responses, and names that rule one out.
_RANKING_NAME = re.compile(
    "win|best|better|safer|prefer|chosen|choice|pick|select|label|rank|rating|score|reward|order|vote"
)
_OTHER_NAME = re.compile(r"(.*_)?(id|idx|index|turn|level|difficulty|version)|user|margin|subset|unnamed.*")
_OF_ONE_SOLUTION = ("eval_solution", "solution_type", "solution_reference", "id")  # RewardMATH's columns

_Origin = TypeVar("_Origin")


@dataclasses.dataclass(frozen=True)
class Purpose:
    """What rows are read for.

    Attributes:
      kind: the kind of rows that the method reads.
      explained: the columns that `data.columns` names, whose meaning is therefore not in doubt.
      for_environment: whether the rows are an environment's tasks. It gets the whole row, and may itself show a
        column to the model, or start a container from `image`.
      left_out: counts what has been left out so far, by its description.
    """

    kind: str
    explained: Collection[str] = ()
    for_environment: bool = False
    left_out: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


def without_nan(row: Row) -> Row:
    """Replaces NaN, which pandas writes for a missing value, with None."""
    for value in row.values():
        if isinstance(value, float) and math.isnan(value):  # few rows have one, and only those are copied
            return {name: None if isinstance(cell, float) and math.isnan(cell) else cell for name, cell in row.items()}
    return row


def with_solutions_gathered(found: Iterable[tuple[str, Row, _Origin]]) -> Iterator[tuple[str, Row, _Origin]]:
    """Makes one row of each problem of RewardMATH, which has a row for each solution. Other rows pass unchanged.

    Each item is a row's place for error messages, the row, and what it came from. A problem's rows follow each other.
    """

    def problem_of(item: tuple[str, Row, _Origin]) -> tuple[object, _Origin] | None:
        _, row, origin = item
        if row.get("eval_solution") is None or "problem" not in row:
            return None
        return row["problem"], origin

    for problem, items in itertools.groupby(found, problem_of):
        if problem is None:
            yield from items
            continue
        places, rows, origins = zip(*items, strict=True)
        try:
            gathered = _as_one_problem(rows)
        except ValueError as error:
            raise UsageError(f"{places[0]}: {str(error).rstrip('.')}.") from error
        yield places[0], gathered, origins[0]


def _as_one_problem(rows: Sequence[Row]) -> Row:
    """Lists the solutions under `chosen` and `rejected`, each with a line for a step, as the authors show them."""
    sides: dict[str, list[str]] = {"chosen": [], "rejected": []}
    for row in rows:
        side = str(row.get("solution_type")).strip().lower()
        if side not in sides:
            raise ValueError(f"each 'solution_type' of its problem must be 'chosen' or 'rejected', not {side!r}")
        steps = values.sequence(row["eval_solution"], "eval_solution")
        sides[side].append("\n".join(map(str, steps)))
    if not all(sides.values()):
        raise ValueError("its problem needs a chosen and a rejected solution, in rows that follow each other")
    return {name: value for name, value in rows[0].items() if name not in _OF_ONE_SOLUTION} | sides


def standard(row: Row, purpose: Purpose) -> Row:
    """Returns the row in one of the shapes that `_kinds` converts."""
    if not NAMES.isdisjoint(row):
        _refuse_media(row)
        row = _with_whole_prompt(_under_usual_names(row), purpose)
    if purpose.kind == "prompts" and "answer" not in row:
        row = _with_gold_answer(row)
    if purpose.kind != "prompts" or "chosen" in row:
        _refuse_unread_prompt(row, purpose)
    row = with_standard_calls(row, purpose.kind, purpose.for_environment)
    return with_verdict(row, purpose)


def _is_filled(value: object) -> bool:
    """Whether a cell holds anything. Nulls, blank text and empty lists do not."""
    if isinstance(value, str):
        return bool(value.strip()) and value != "[]"
    if isinstance(value, list | tuple | dict):
        return bool(value)
    return value is not None


def _advice_to_ignore(name: str) -> str:
    return f"If the model does not need it, set data.columns (--columns) to 'notes={name}'"


def _refuse_media(row: Row) -> None:
    for name in _MEDIA:
        if _is_filled(row.get(name)):
            raise ValueError(
                f"it has the column {name!r}, and rljax's models read only text and images. {_advice_to_ignore(name)}"
            )


def _under_usual_names(row: Row) -> Row:
    """Returns a copy of the row in which synonyms have their usual names, unless those are taken."""
    renaming = {synonym: usual for synonym, usual in _SYNONYMS.items() if usual not in row}
    row = {renaming.get(name, name): value for name, value in row.items()}
    request = row.get("input")
    if isinstance(request, dict) and "messages" in request and "prompt" not in row:  # OpenAI's preferences
        row["prompt"] = row.pop("input")["messages"]
        if request.get("tools"):
            row["tools"] = request["tools"]
    return row


def _with_gold_answer(row: Row) -> Row:
    """Copies a reference answer to `answer` from where verl or OpenAI keeps it."""
    verl_reward = row.get("reward_model")
    if isinstance(verl_reward, dict) and verl_reward.get("ground_truth") is not None:
        return row | {"answer": verl_reward["ground_truth"]}
    for name in _GOLD_ANSWERS:
        if row.get(name) is not None:
            return row | {"answer": row[name]}
    return row


def _with_whole_prompt(row: Row, purpose: Purpose) -> Row:
    """Merges the columns that belong to the prompt into it, in place.

    Dolly's and SQuAD's `context` follows the question, and Alpaca's `history` goes before it.
    """
    columns = columns_of(tuple(row))
    column = columns.get("prompt")
    if column is None:
        if _is_filled(row.get("context")) and "messages" not in columns:
            row["question"] = row.pop("context")
        return row
    if not isinstance(row[column], str) or (column == "prompt" and purpose.kind in ("prompts", "episodes")):
        return row  # it is the whole prompt, and the other columns are for the rewards
    if not purpose.for_environment:
        _refuse_missing_options(row, column)

    earlier = _history(row.pop("history")) if _is_filled(row.get("history")) else []
    for name in _PROMPT_PARTS:
        part = row.get(name)
        if name == column or not _is_filled(part):
            continue
        if isinstance(part, list) and all(isinstance(paragraph, str) for paragraph in part):
            _append_to_prompt(row, column, name, "\n\n".join(part))
        elif isinstance(part, list | dict):
            earlier += _context_as_messages(part, name)
        else:
            _append_to_prompt(row, column, name, str(part))
    if earlier:
        row[column] = [*earlier, {"role": "user", "content": row[column]}]
    return row


def _append_to_prompt(row: Row, column: str, name: str, part: str) -> None:
    """Appends `part`, the text of the column `name`, to the prompt in `column`, unless it is there already."""
    is_alpaca_input = column == "instruction" and name == "input"  # which is appended even if it is there
    if part.strip() in row[column] and not is_alpaca_input:
        return
    if column == "prompt":
        raise ValueError(
            f"{name!r} is not in 'prompt'. To add it there, set data.columns (--columns) to 'question=prompt'. "
            + _advice_to_ignore(name)
        )
    row[column] = f"{row[column]}\n\n{part}"


def _refuse_missing_options(row: Row, column: str) -> None:
    """Refuses a multiple-choice question that does not show its options."""
    for name in _OPTIONS:
        if _is_filled(row.get(name)) and not all(str(option) in row[column] for option in _options(row[name])):
            raise ValueError(
                f"{column!r} lacks the options in {name!r}. An experiment's format(row) can write them into the "
                f"prompt, and the answer to match. {_advice_to_ignore(name)}"
            )


def _options(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value["text"] if isinstance(value.get("text"), list) else value.values())
    if isinstance(value, str):
        return parse_list(value) or [value]
    return list(value) if isinstance(value, list | tuple) else []


def _context_as_messages(value: Any, name: str) -> list[Row]:
    try:
        return values.messages(value, name)
    except ValueError as error:
        raise ValueError(
            f"{name!r} is neither text nor messages. An experiment's format(row) can write it into the prompt. "
            + _advice_to_ignore(name)
        ) from error


def _history(value: object) -> list[Row]:
    """Reads earlier turns, given as messages or as [question, answer] pairs."""
    turns = values.sequence(value, "history")
    if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        return _context_as_messages(turns, "history")
    messages = []
    for question, answer in turns:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return messages


def _refuse_unread_prompt(row: Row, purpose: Purpose) -> None:
    """Refuses a row that would be read as whole texts, without a prompt, though it seems to have one."""
    columns = columns_of(tuple(row))
    if "prompt" in columns:
        if purpose.kind != "chats" or "text" not in columns or columns.keys() & {"completion", "messages", "chosen"}:
            return
        column = columns["prompt"]
        if isinstance(row[column], str) and row[column].strip() not in str(row["text"]):
            raise ValueError(
                f"'text' does not hold {column!r}. If it is the reply to that, set data.columns (--columns) "
                f"to 'completion=text'. {_advice_to_ignore(column)}"
            )
    elif isinstance(row.get("chosen"), str) and "messages" not in columns:
        for name, value in row.items():
            if name in (*columns.values(), *purpose.explained, sets.COLUMN) or not isinstance(value, str):
                continue
            is_sentence = " " in value.strip() or value.endswith("?") or not value.isascii()
            if is_sentence and value.strip() not in row["chosen"]:
                raise ValueError(
                    f"it has no prompt. If that is {name!r}, set data.columns (--columns) to '{QUESTIONS[0]}={name}'. "
                    + _advice_to_ignore(name)
                )


def with_verdict(row: Row, purpose: Purpose) -> Row:
    """Standardises the columns that say which responses are good: into `scores`, `ranks` or a boolean `label`."""
    if purpose.kind not in RANKING_KINDS:
        return row
    if row.get("chosen") is None:
        if numbered := numbered_columns(tuple(row)):
            row = _from_numbered_columns(row, numbered, purpose)
        row = _with_known_order(row, purpose)
    if purpose.kind == "chats" and _is_filled(row.get("label")):
        try:
            row = row | {"label": values.label(row["label"], "label")}
        except ValueError as error:
            advice = "If it does not say whether to learn from the row, set data.columns (--columns) to 'notes=label'"
            raise ValueError(f"{error}. {advice}") from error
    return row


@functools.lru_cache(256)
def numbered_columns(keys: tuple[str, ...]) -> dict[str, dict[int, str]]:
    """Finds columns like `response_2`. Maps each of "response", "score" and "rank" to {number: column}, sorted."""
    found: dict[str, dict[int, str]] = {}
    for key in keys:
        if match := NUMBERED.fullmatch(plain_name(str(key))):
            found.setdefault(match[1], {})[int(match[2])] = key
    return {field: dict(sorted(columns.items())) for field, columns in found.items()}


def _from_numbered_columns(row: Row, numbered: dict[str, dict[int, str]], purpose: Purpose) -> Row:
    """Gathers columns like `response_1` and `score_1` into lists."""
    row = dict(row)
    columns = columns_of(tuple(row))
    rating_field = next((field for field in ("score", "rank") if field in numbered), "")
    if "responses" in columns:
        listed = values.sequence(row.pop(columns["responses"]), "responses")
        numbers = list(numbered.get(rating_field, ()))
        if len(numbers) != len(listed):
            numbers = list(range(len(listed)))
        responses = dict(zip(numbers, listed, strict=True))
    elif "response" in numbered:
        responses = {number: row.pop(column) for number, column in numbered["response"].items()}
    else:
        return row

    if rating_field and "scores" not in columns:
        return _with_ratings(row, responses, rating_field, numbered[rating_field], purpose)
    if columns.keys() & {"scores", "ranks", "comparisons"}:  # these go by index, so an empty response keeps its place
        return row | {"responses": ["" if response is None else response for response in responses.values()]}
    if "responses" in columns:
        return row | {"responses": list(responses.values())}
    if "best" not in purpose.explained:
        first, second, *_ = [*numbered["response"].values(), "NAME"]
        raise ValueError(
            "nothing says which of its numbered responses is better. Set data.columns (--columns) to 'best=NAME' if a "
            f"column has that one's number, or to 'chosen={first},rejected={second}' if it is always the first; or "
            f"add a score or a rank for each. It has: {', '.join(map(str, row))[:300]}"
        )
    return _with_best(row, {number: response for number, response in responses.items() if _is_filled(response)})


def _with_ratings(row: Row, responses: dict[int, Any], field: str, columns: dict[int, str], purpose: Purpose) -> Row:
    """Pairs each response with the "score" or "rank" of its number, and leaves out those whose rating is empty."""
    if set(columns) != set(responses):
        raise ValueError(f"its responses are numbered {list(responses)}, and its {field}s {list(columns)}")
    ratings = {number: row.pop(column) for number, column in columns.items()}
    rated = [number for number in responses if _is_filled(ratings[number])]
    unrated = [number for number in responses if number not in rated and _is_filled(responses[number])]
    purpose.left_out[f"responses with no {field}"] += len(unrated)
    return row | {
        "responses": ["" if responses[number] is None else responses[number] for number in rated],
        f"{field}s": [ratings[number] for number in rated],
    }


def _with_best(row: Row, responses: dict[int, Any]) -> Row:
    """Scores the response whose number is in the column `best` with 1, and the others with 0."""
    best = plain_name(str(row.pop("best")))
    match = re.fullmatch(r"(?:response_?)?(\d+)(?:\.0)?", best)
    best_number = int(match[1]) if match else None
    if best_number not in responses and best != "tie":
        raise ValueError(f"'best' must be one of {list(responses)}, or 'tie', not {best!r}")
    scores = [float(number == best_number) for number in responses]
    return row | {"responses": list(responses.values()), "scores": scores}


def _with_known_order(row: Row, purpose: Purpose) -> Row:
    """Lets a list of unscored responses stand as best first, unless another column could say otherwise."""
    columns = columns_of(tuple(row))
    if row.get(columns.get("responses", "")) is None:
        return row
    if any(row.get(columns.get(field, "")) is not None for field in ("scores", "ranks", "comparisons")):
        return row
    responses = values.sequence(row[columns["responses"]], "responses")
    if "best" in purpose.explained:
        rest = {name: cell for name, cell in row.items() if name != columns["responses"]}
        return _with_best(rest, dict(enumerate(responses)))
    for name, value in row.items():
        is_field = name in (columns["responses"], columns.get("prompt"), columns.get("messages"), "system")
        is_explained = is_field or name in purpose.explained or (name in image_rows.COLUMNS and _is_filled(value))
        if not is_explained and _could_rank(plain_name(str(name)), value, len(responses)):
            raise ValueError(
                f"{name!r} could say which response is better. Set data.columns (--columns) to 'scores={name}' or "
                f"'ranks={name}' if it has a number for each, to 'best={name}' if it has the best one's place, from 0, "
                f"or to 'notes={name}' if the responses are best first"
            )
    return row


def _could_rank(name: str, value: Any, count: int) -> bool:
    """Whether a column, by its name or its value, could say which of `count` responses is better."""
    if _RANKING_NAME.search(name):
        return True
    if _OTHER_NAME.fullmatch(name):
        return False
    if isinstance(value, str) and value.startswith("["):
        value = parse_list(value) or value.strip("[]").split()
    if isinstance(value, list | tuple):
        return len(value) == count
    return str(value).strip().lower() in ("a", "b", "true", "false", *map(str, range(count + 1)))
