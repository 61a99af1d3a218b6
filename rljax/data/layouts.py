"""Columns that change what a row means. Each is used as its well-known layout has it, or the row is refused.

A refusal is a ValueError that names the setting which would say what the column means.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Collection
from typing import Any

from rljax.data import values
from rljax.data._conversations import with_standard_calls
from rljax.data._tables import listed, plain_name
from rljax.data.fields import QUESTIONS, columns_of
from rljax.data.json_rows import Row

RANKING_KINDS = ("chats", "pairs", "labels", "rankings")  # that can be made from several responses in an order
NUMBERED = re.compile(r"(response|score|rank)_?(\d+)")
_SYNONYMS = {
    "preferred_output": "chosen",  # OpenAI
    "non_preferred_output": "rejected",
    "system_prompt": "system",  # OpenOrca
    "kto_tag": "label",  # LLaMA-Factory
}
_GOLD_ANSWERS = ("reference_answer", "ideal")  # OpenAI's reinforcement fine-tuning, and its evals
_PARTS = ("input", "context", "passage")
_OPTIONS = ("choices", "options")
_MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "audio", "audios")
_PICTURE = re.compile(r"^data:|\.(png|jpe?g|gif|webp|bmp|tiff?)\b", re.IGNORECASE)
NAMES = frozenset({*_SYNONYMS, *_PARTS, *_OPTIONS, *_MEDIA, "history"})
_VERDICT = re.compile(
    "win|best|better|safer|prefer|chosen|choice|pick|select|label|rank|rating|score|reward|order|vote"
)
_NO_VERDICT = re.compile(r"(.*_)?(id|idx|index|turn|level|difficulty|version)|user|margin|subset|unnamed.*")


@dataclasses.dataclass(frozen=True)
class Purpose:
    """What rows are read for."""

    kind: str
    explained: Collection[str] = ()  # the names that data.columns gives
    for_environment: bool = False  # which gets the whole row, and may show a column or start a container from it
    left_out: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by what they are


def without_nan(row: Row) -> Row:
    """pandas writes NaN for a value that is missing."""
    for value in row.values():
        if isinstance(value, float) and value != value:
            return {name: None if isinstance(x, float) and x != x else x for name, x in row.items()}
    return row


def standard(row: Row, purpose: Purpose) -> Row:
    """The row in one of the shapes that `Fields` reads."""
    if not NAMES.isdisjoint(row):
        _refuse_media(row, purpose)
        row = _with_whole_prompt(_under_usual_names(row), purpose)
    if purpose.kind == "prompts" and "answer" not in row:
        row = _with_gold_answer(row)
    if purpose.kind != "prompts" or "chosen" in row:
        _refuse_unread_prompt(row, purpose)
    return with_verdict(with_standard_calls(row, purpose.kind, purpose.for_environment), purpose)


def _given(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip()) and value != "[]"
    return value is not None and not (isinstance(value, list | tuple | dict) and not value)


def _to_keep(name: str) -> str:
    return f"If the model does not need it, set data.columns (--columns) to 'notes={name}'"


def _refuse_media(row: Row, purpose: Purpose) -> None:
    for name in _MEDIA:
        value = row.get(name)
        container = purpose.for_environment and name == "image" and not _PICTURE.search(str(value))
        if _given(value) and not (container and isinstance(value, str)):
            raise ValueError(f"it has the column {name!r}, and rljax's models read only text. {_to_keep(name)}")


def _under_usual_names(row: Row) -> Row:
    row = {_SYNONYMS[name] if name in _SYNONYMS and _SYNONYMS[name] not in row else name: x for name, x in row.items()}
    request = row.get("input")
    if isinstance(request, dict) and "messages" in request and "prompt" not in row:  # OpenAI's preferences
        row["prompt"] = row.pop("input")["messages"]
        if request.get("tools"):
            row["tools"] = request["tools"]
    return row


def _with_gold_answer(row: Row) -> Row:
    of_verl = row.get("reward_model")
    if isinstance(of_verl, dict) and of_verl.get("ground_truth") is not None:
        return row | {"answer": of_verl["ground_truth"]}
    for name in _GOLD_ANSWERS:
        if row.get(name) is not None:
            return row | {"answer": row[name]}
    return row


def _with_whole_prompt(row: Row, purpose: Purpose) -> Row:
    """Dolly's and SQuAD's `context` follows the question, and Alpaca's `history` goes before it."""
    column = columns_of(tuple(row)).get("prompt")
    if column is None:
        if _given(row.get("context")) and "messages" not in columns_of(tuple(row)):
            row["question"] = row.pop("context")
        return row
    if not isinstance(row[column], str) or (column == "prompt" and purpose.kind in ("prompts", "episodes")):
        return row  # it is the whole prompt, and the other columns are for the rewards
    for name in (name for name in _OPTIONS if _given(row.get(name)) and not purpose.for_environment):
        if not all(str(option) in row[column] for option in _options(row[name])):
            raise ValueError(
                f"{column!r} lacks the options in {name!r}. An experiment's format(row) can write them into the "
                f"prompt, and the answer to match. {_to_keep(name)}"
            )
    earlier = _history(row.pop("history")) if _given(row.get("history")) else []
    for name in (name for name in _PARTS if name != column and _given(row.get(name))):
        part = row[name]
        if isinstance(part, list) and all(isinstance(x, str) for x in part):
            part = "\n\n".join(part)
        elif isinstance(part, list | dict):
            earlier += _context_as_messages(part, name)
            continue
        if (column, name) == ("instruction", "input") or str(part).strip() not in row[column]:
            if column == "prompt":
                raise ValueError(
                    f"{name!r} is not in 'prompt'. To add it there, set data.columns (--columns) to 'question=prompt'. "
                    + _to_keep(name)
                )
            row[column] = f"{row[column]}\n\n{part}"
    if earlier:
        row[column] = [*earlier, {"role": "user", "content": row[column]}]
    return row


def _options(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value["text"] if isinstance(value.get("text"), list) else value.values())
    if isinstance(value, str):
        return listed(value) or [value]
    return list(value) if isinstance(value, list | tuple) else []


def _context_as_messages(value: Any, name: str) -> list[Row]:
    try:
        return values.messages(value, name)
    except ValueError as error:
        raise ValueError(
            f"{name!r} is neither text nor messages. An experiment's format(row) can write it into the prompt. "
            + _to_keep(name)
        ) from error


def _history(value: Any) -> list[Row]:
    turns = values.sequence(value, "history")
    if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        return _context_as_messages(turns, "history")
    return [{"role": role, "content": x} for turn in turns for role, x in zip(("user", "assistant"), turn, strict=True)]


def _refuse_unread_prompt(row: Row, purpose: Purpose) -> None:
    """Whole texts are read without a prompt, which is right only if the row has none."""
    found = columns_of(tuple(row))
    if "prompt" in found:
        alone = purpose.kind == "chats" and "text" in found and not {"completion", "messages", "chosen"} & set(found)
        if alone and isinstance(row[found["prompt"]], str) and row[found["prompt"]].strip() not in str(row["text"]):
            raise ValueError(
                f"'text' does not hold {found['prompt']!r}. If it is the reply to that, set data.columns (--columns) "
                f"to 'completion=text'. {_to_keep(found['prompt'])}"
            )
    elif isinstance(row.get("chosen"), str) and "messages" not in found:
        for name, value in row.items():
            if name in found.values() or name in purpose.explained or not isinstance(value, str):
                continue
            sentence = " " in value.strip() or value.endswith("?") or not value.isascii()
            if sentence and value.strip() not in row["chosen"]:
                raise ValueError(
                    f"it has no prompt. If that is {name!r}, set data.columns (--columns) to '{QUESTIONS[0]}={name}'. "
                    + _to_keep(name)
                )


def with_verdict(row: Row, purpose: Purpose) -> Row:
    """With what says which responses are good: their scores, or a label that is true or false."""
    if purpose.kind not in RANKING_KINDS:
        return row
    if row.get("chosen") is None:
        if numbered := numbered_columns(tuple(row)):
            row = _from_numbered(row, numbered, purpose)
        row = _with_known_order(row, purpose)
    if purpose.kind == "chats" and _given(row.get("label")):
        try:
            row = row | {"label": values.label(row["label"], "label")}
        except ValueError as error:
            advice = "If it does not say whether to learn from the row, set data.columns (--columns) to 'notes=label'"
            raise ValueError(f"{error}. {advice}") from error
    return row


@functools.lru_cache(256)
def numbered_columns(keys: tuple[str, ...]) -> dict[str, dict[int, str]]:
    """For "response", "score" and "rank": the column of each number, in their order."""
    found: dict[str, dict[int, str]] = {}
    for key in keys:
        if match := NUMBERED.fullmatch(plain_name(str(key))):
            found.setdefault(match[1], {})[int(match[2])] = key
    return {field: dict(sorted(columns.items())) for field, columns in found.items()}


def _from_numbered(row: Row, numbered: dict[str, dict[int, str]], purpose: Purpose) -> Row:
    """A score stays with the response of its number, whichever cells are empty."""
    row = dict(row)
    found = columns_of(tuple(row))
    if "responses" in found:
        responses = values.sequence(row.pop(found["responses"]), "responses")
        numbers = next((list(numbered[field]) for field in ("score", "rank") if field in numbered), [])
        by_number = dict(zip(numbers if len(numbers) == len(responses) else range(len(responses)), responses))  # noqa: B905
    elif "response" in numbered:
        by_number = {number: row.pop(column) for number, column in numbered["response"].items()}
    else:
        return row
    field = next((field for field in ("score", "rank") if field in numbered), "")
    if field and "scores" not in found:
        if set(numbered[field]) != set(by_number):
            raise ValueError(f"its responses are numbered {list(by_number)}, and its {field}s {list(numbered[field])}")
        verdicts = {number: row.pop(column) for number, column in numbered[field].items()}
        rated = [number for number in by_number if _given(verdicts[number])]
        unrated = [number for number in by_number if number not in rated and _given(by_number[number])]
        purpose.left_out[f"responses with no {field}"] += len(unrated)
        responses = ["" if by_number[number] is None else by_number[number] for number in rated]
        return row | {"responses": responses, f"{field}s": [verdicts[number] for number in rated]}
    if {"scores", "ranks", "comparisons"} & set(found):  # which count places, so an empty response keeps its own
        responses = ["" if x is None else x for x in by_number.values()]
        return row | {"responses": responses}
    if "responses" in found:
        return row | {"responses": list(by_number.values())}
    if "best" not in purpose.explained:
        first, second, *_ = [*numbered["response"].values(), "NAME"]
        raise ValueError(
            "nothing says which of its numbered responses is better. Set data.columns (--columns) to 'best=NAME' if a "
            f"column has that one's number, or to 'chosen={first},rejected={second}' if it is always the first; or "
            f"add a score or a rank for each. It has: {', '.join(map(str, row))[:300]}"
        )
    return _with_best(row, {number: x for number, x in by_number.items() if _given(x)})


def _with_best(row: Row, by_number: dict[int, Any]) -> Row:
    best = plain_name(str(row.pop("best")))
    match = re.fullmatch(r"(?:response_?)?(\d+)(?:\.0)?", best)
    number = int(match[1]) if match else None
    if number not in by_number and best != "tie":
        raise ValueError(f"'best' must be one of {list(by_number)}, or 'tie', not {best!r}")
    return row | {"responses": list(by_number.values()), "scores": [float(x == number) for x in by_number]}


def _with_known_order(row: Row, purpose: Purpose) -> Row:
    """A list of responses is best first, unless another column could say otherwise."""
    found = columns_of(tuple(row))
    if row.get(found.get("responses", "")) is None:
        return row
    if any(row.get(found.get(field, "")) is not None for field in ("scores", "ranks", "comparisons")):
        return row
    responses = values.sequence(row[found["responses"]], "responses")
    if "best" in purpose.explained:
        rest = {name: x for name, x in row.items() if name != found["responses"]}
        return _with_best(rest, dict(enumerate(responses)))
    for name, value in row.items():
        ours = name in (found["responses"], found.get("prompt"), found.get("messages"), "system")
        if not ours and name not in purpose.explained and _could_rank(plain_name(str(name)), value, len(responses)):
            raise ValueError(
                f"{name!r} could say which response is better. Set data.columns (--columns) to 'scores={name}' or "
                f"'ranks={name}' if it has a number for each, to 'best={name}' if it has the best one's place, from 0, "
                f"or to 'notes={name}' if the responses are best first"
            )
    return row


def _could_rank(name: str, value: Any, count: int) -> bool:
    if _VERDICT.search(name):
        return True
    if _NO_VERDICT.fullmatch(name):
        return False
    if isinstance(value, str) and value.startswith("["):
        value = listed(value) or value.strip("[]").split()
    if isinstance(value, list | tuple):
        return len(value) == count
    return str(value).strip().lower() in ("a", "b", "true", "false", *map(str, range(count + 1)))
