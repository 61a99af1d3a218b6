"""Training a judge: the questions that labelled rows make, and the reward for a right verdict on one."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rljax import marks
from rljax.data.examples import as_group
from rljax.data.json_rows import Row
from rljax.data.rankings import comparisons
from rljax.data.values import Text, as_chat, brief, sequence
from rljax.errors import require
from rljax.rewards._reply_text import answer_text
from rljax.rewards.judge_forms import Case, Form, FormLike, form_of
from rljax.rewards.quoting import judged_text
from rljax.rewards.verdicts import by_character

# The kind of rows that a judge learns from, by its form's unit.
KINDS = {"response": "labels", "pair": "pairs", "list": "rankings", "step": "steps", "span": "chats"}


class _Lesson(NamedTuple):
    """A case with its right verdict."""

    case: Case
    truth: list[float | None]  # each text's or character's score; None for a step without a label
    wins: Sequence[Sequence[int]] = ()  # of rivals: the [winner, loser] places that a right verdict must respect


def judge_rows(
    row: Row,
    kind: str,
    *,
    form: FormLike,
    reads: str,
    critique: str = "",
    scale: tuple[float, float] = (0.0, 1.0),
) -> list[Row]:
    """For `data.recast`: turns a labelled row into a judge's questions. Rivals are shown in both orders.

    Args:
      row: of the kind that is named in `reads`.
      kind: of the result. "chats" have the right reply, for SFT. "prompts" have what `right_verdict` needs.
      form: the judge's.
      reads: the kind of rows that the form learns from.
      critique: a column with what the judge learns to write before its verdict. For rivals it is a list, with a text
        on each response, which is written after that response's name.
      scale: the lowest and highest of the data's scores, which a list's worst and best grades stand for.
    """
    form = form_of(form)
    require(reads == KINDS[form.unit], f"This form learns from {KINDS[form.unit]}, so data.recast.reads must say so.")
    require(kind in ("chats", "prompts"), f"A judge is trained by SFT or online RL, and this method reads {kind}.")
    lesson = _lesson(form, row, scale)
    if form.compares and not lesson.wins:  # any verdict would be right
        return []
    rows = []
    for order in _orders(form, lesson.case.texts):
        shown = _in_order(lesson, order) if form.compares else lesson
        if kind == "prompts":
            made: Row = {"judged": list(shown.case.texts), "truth": shown.truth, "wins": list(shown.wins)}
            made["syntax"] = _syntax(form)
        else:
            shown = _labelled_part(form, shown)
            if not shown.truth:
                continue
            reply = form.write(shown.truth, shown.case.texts, _critique(form, row, critique, order))  # type: ignore[arg-type]
            made = {"completion": as_chat(reply, "assistant") if form.chat else reply}
        rows.append({"prompt": form.question(shown.case)} | made)
    return rows


def _lesson(form: Form, row: Row, scale: tuple[float, float]) -> _Lesson:
    if form.unit == "step":
        labels = [None if label is None else float(label) for label in row["labels"]]
        require(set(labels) != {None}, "A judge of steps needs a label for at least one step of each row.")
        return _Lesson(Case(row["prompt"], row["completions"], row), labels)
    if row.get("messages"):
        row = row | {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}
    group = as_group(row)
    case = Case(group["prompt"], list(map(judged_text, group["responses"])), row)
    if form.unit == "span":
        return _Lesson(case, _marked(case.texts[0], row))
    if form.unit == "pair":
        return _Lesson(case, [1.0, 0.0], [[0, 1]])
    if form.unit == "response":
        return _Lesson(case, group["scores"])
    lowest, highest = scale
    require(lowest < highest, f"data.recast.scale must be a lowest and a higher score, not {scale}.")
    truth = [(score - lowest) / (highest - lowest) for score in group["scores"]]
    return _Lesson(case, truth, comparisons(group))


def _marked(text: str, row: Row) -> list[float | None]:
    """The score of each character, from the columns that list quotations."""
    require({"good_spans", "poor_spans"} & set(row), "A judge of spans needs the column good_spans or poor_spans.")
    quotes = []
    for column, score in (("good_spans", 1.0), ("poor_spans", -1.0)):
        if row.get(column) not in (None, "", "[]", []):
            quotes += [(str(quote), score) for quote in sequence(row[column], column)]
    scores, missed = by_character(quotes, text)
    require(not missed, f"good_spans or poor_spans quotes what is not in the response {brief(text)}.")
    return list(scores)


def _orders(form: Form, texts: Sequence[str]) -> Iterator[list[int]]:
    """Data often lists the best first, so a longer list is shuffled before it is reversed."""
    order = list(range(len(texts)))
    if form.compares and len(texts) > 2:
        random.Random("".join(texts)).shuffle(order)
    yield order
    if form.compares:
        yield order[::-1]


def _in_order(lesson: _Lesson, order: list[int]) -> _Lesson:
    wins = [[order.index(winner), order.index(loser)] for winner, loser in lesson.wins]
    return _Lesson(lesson.case.in_order(order), [lesson.truth[place] for place in order], wins)


def _labelled_part(form: Form, lesson: _Lesson) -> _Lesson:
    """What can be written as a verdict: the steps before the first that has no label."""
    if form.unit == "list":
        require(
            all(score is not None and 0 <= score <= 1 for score in lesson.truth),
            "A row has a score outside data.recast.scale. Set that to the lowest and the highest that there can be.",
        )
    if None not in lesson.truth:
        return lesson
    count = lesson.truth.index(None)
    return _Lesson(lesson.case.in_order(range(count)), lesson.truth[:count])


def _critique(form: Form, row: Row, column: str, order: list[int]) -> str:
    if not column:
        return ""
    require(row.get(column) is not None, f"A row has nothing in the column {column!r}, which is to be the critique.")
    if not form.compares:
        return str(row[column])
    wrong_shape = (
        f"The column {column!r} must be a list with a text on each of a row's responses, the chosen one's first. One "
        "text on all of them would be wrong when they are shown in the other order."
    )
    try:
        texts = sequence(row[column], column)
    except ValueError:
        texts = []
    require(len(texts) == len(order), wrong_shape)
    return "\n".join(f"{form.name_of(place)}: {texts[source]}" for place, source in enumerate(order))


def agreement(form: Form, scores: np.ndarray, truth: Sequence[float | None], wins: Sequence[Sequence[int]]) -> float:
    """The share of a verdict that is right.

    That is of the `wins` among rivals, where a tie is wrong; of the characters that either side marks; or else of
    the labels, where a score must lie on its label's side of a half.
    """
    known = np.array([np.nan if score is None else score for score in truth])
    if form.compares:
        right = [scores[winner] > scores[loser] for winner, loser in wins]
    elif form.unit == "span":
        right = list((scores == known)[(scores != 0) | (known != 0)])
    else:
        right = list((np.abs(scores - known) < 0.5)[~np.isnan(known)])
    return float(np.mean(right)) if right else 1.0


def _syntax(form: Form) -> str:
    return f"{form.label} {form.parser.instruction}".strip()


def _check_rows(rows: Sequence[Row], *, form: FormLike, **_: object) -> None:
    """A config has the form twice, and a flag may have changed only one."""
    read = _syntax(form_of(form))
    for asked in {row.get("syntax") or read for row in rows}:
        require(
            asked == read,
            f"The judge is asked for {asked!r}, and its reward reads {read!r}. Make data.recast.form and "
            "rewards.right_verdict.form alike.",
        )


@marks.checks_rows(_check_rows)
def right_verdict(
    completions: Sequence[Text],
    finished: Sequence[bool],
    judged: Sequence[Sequence[str]],
    truth: Sequence[Sequence[float | None]],
    wins: Sequence[Sequence[Sequence[int]]],
    log_metric: Callable[[str, float], None] = lambda name, value: None,
    *,
    form: FormLike,
    partial: bool = False,
) -> list[float]:
    """The reward of a judge in training: 1 if its verdict is wholly right, or with `partial`, the share that is.

    A reply that is cut off or unreadable gets 0. Their share is logged as `unreadable`. For two rivals, `better_first`
    and `better_second` are the share of right verdicts where the better one was shown in that place.
    """
    form = form_of(form)
    rewards = []
    for completion, ended, texts, scores, own_wins in zip(completions, finished, judged, truth, wins, strict=True):
        try:
            given = form.read(answer_text(completion), texts) if ended else None
        except ValueError:
            given = None
        share = 0.0 if given is None else agreement(form, given, scores, own_wins)
        log_metric("unreadable", given is None)
        if len(texts) == 2 and own_wins:
            log_metric("better_second" if own_wins[0][0] else "better_first", share)
        rewards.append(share if partial else float(share == 1))
    return rewards
