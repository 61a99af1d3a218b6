"""How a run that began in format 1 reads its data.

Such a run's weights, its place in the data and its held-out set all depend on the prompts as they were read then, so
it keeps those. Two things are mended for it: which responses count as good, and how written replies are shown.
"""

import dataclasses
import functools
import hashlib
import json
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rljax.config import override
from rljax.data import fields, layouts, values
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.data.shapes import Conventions
from rljax.errors import UsageError
from rljax.learners.encoder import Encoder
from rljax.learners.state import COLLECTOR, KEPT_REFERENCE
from rljax.learners.text import TextLearner
from rljax.runtime.workdir._format_1_tokens import Tokens
from rljax.runtime.workdir.formats import Header, Progress
from rljax.types import Learner, Memory, Stored

log = logging.getLogger("rljax")

_EncodePrompts = Callable[[Sequence[Row]], list[list[int]]]
_EncodeExamples = Callable[[Row], list[Example]]


class DataCheck(NamedTuple):
    """How a run's data compares with what it was when a checkpoint was written."""

    same: bool
    mended: bool = False  # the data is the same, but this release reads its rows in another way


def with_conventions(config: ConfigDict, header: Header) -> ConfigDict:
    """Returns the config from which to make the learner that goes on with a run. Only format 1's text runs differ."""
    if header["first_format"] > 1 or config.recipe.kind == "control":
        return config
    return _reading(config, _with_mended_verdict, _kept_prompts, _mended_examples)


def check_data(progress: Progress, learner: Learner, make_learner: Callable[[ConfigDict], TextLearner]) -> DataCheck:
    """Compares a checkpoint's fingerprint with the learner's data, in the way of that checkpoint's format."""
    if progress["format"] > 1 or not isinstance(learner, TextLearner):
        return DataCheck(progress["data"] == learner.fingerprint())
    if progress["data"] == _fingerprint(learner):
        return DataCheck(True)
    # Either the data has changed, or only our reading of it. Reading it wholly as format 1 did tells which.
    config = _reading(learner.config, _as_in_format_1, _format_1_prompts, _format_1_examples)
    config.data.conventions = dataclasses.replace(config.data.conventions, unread_cells_yield=False)
    unmended = make_learner(config)
    return DataCheck(progress["data"] == _fingerprint(unmended), mended=True)


def with_mended_data(state: Stored) -> Stored:
    """Drops what a state keeps about each example by its index, since mending has moved those, and warns of it."""
    log.warning(
        "This release reads the labels, scores or chats of this data rightly where the run's first did not, so from "
        "here it trains and evaluates on other rows or tokens. Its earlier steps are kept. To start afresh, choose a "
        "new workdir."
    )
    return state | {key: Memory({}) for key in (KEPT_REFERENCE, COLLECTOR) if key in state}


def _fingerprint(learner: TextLearner) -> str:
    """Returns the digest of a learner's rows and tokens that format 1 would have stored."""
    splits: list[Any] = [learner.source.tasks, learner.source.held_out]  # of tasks, or of examples
    if learner.config.recipe.kind in ("prompts", "episodes"):
        return _digest([[(task.row, task.tokens) for task in tasks] for tasks in splits])
    total = hashlib.sha256()
    for examples in splits:
        for example in examples:
            total.update(b"".join([_digest(example.row).encode(), example.tokens, *example.responses, *example.masks]))
    return total.hexdigest()


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda other: type(other).__name__)
    return hashlib.sha256(text.encode()).hexdigest()


def _reading(
    config: ConfigDict,
    layout: Callable[[Row, layouts.Purpose], Row],
    prompt_encoder: Callable[[Encoder, _EncodePrompts], _EncodePrompts],
    example_encoder: Callable[[Encoder, _EncodeExamples], _EncodeExamples],
) -> ConfigDict:
    """Returns a copy of `config` that reads data by format 1's conventions, with these three parts of them."""
    config = override(config, {})
    config.data.conventions = Conventions(
        cleaned=dict,
        layout=layout,
        names=fields.NAMES,
        solution=values.last_text,
        prompt_encoder=prompt_encoder,
        example_encoder=example_encoder,
        questions_as_chats=False,
        separates=False,
        by_set=False,
        lazy=False,
        reads_images=False,
        checks_rows=False,  # they passed that release's checks, and the run cannot go on with other rows
    )
    return config


# How such a run goes on reading its data.


def _with_mended_verdict(row: Row, purpose: layouts.Purpose) -> Row:
    """Reads a row's texts as format 1 did, and its labels as today, unless today's reader refuses them."""
    try:
        return layouts.with_verdict(_with_format_1_texts(row), purpose)
    except ValueError as error:
        _warn_once(str(error).split(". ")[0])
        return _as_in_format_1(row, purpose)


def _kept_prompts(encoder: Encoder, todays: _EncodePrompts) -> _EncodePrompts:
    """Keeps format 1's prompts, except for episodes, whose prompt has to be the start of their contexts."""
    return todays if encoder.env else Tokens.of(encoder).prompts


def _mended_examples(encoder: Encoder, todays: _EncodeExamples) -> _EncodeExamples:
    """Encodes examples as today, and as format 1 did where today's encoder refuses one."""

    def encode(row: Row) -> list[Example]:
        try:
            return todays(row)
        except UsageError as error:
            _warn_once(str(error.__cause__ or error).split(". ")[0].rstrip("."))
            return Tokens.of(encoder).examples(row)

    return encode


@functools.cache
def _warn_once(cause: str) -> None:
    log.warning(f"A new run would refuse this data: {cause}. This run goes on reading it as it began to.")


# How format 1 itself read it.


def _format_1_prompts(encoder: Encoder, todays: _EncodePrompts) -> _EncodePrompts:
    return Tokens.of(encoder).prompts


def _format_1_examples(encoder: Encoder, todays: _EncodeExamples) -> _EncodeExamples:
    return Tokens.of(encoder).examples


def _as_in_format_1(row: Row, purpose: layouts.Purpose) -> Row:
    """Reads a row's texts, label and numbered columns as format 1 did."""
    row = _with_format_1_texts(row)
    if purpose.kind == "chats" and str(row.get("label")).strip().lower() in ("false", "no"):
        row["label"] = False
    if purpose.kind in layouts.RANKING_KINDS and row.get("chosen") is None:
        for field, columns in layouts.numbered_columns(tuple(row)).items():
            if f"{field}s" not in fields.columns_of(tuple(row)):
                cells = [row.pop(column) for column in columns.values()]
                row[f"{field}s"] = [cell for cell in cells if cell not in ("", None)]
    return row


def _with_format_1_texts(row: Row) -> Row:
    """Returns a copy of a row whose texts are what format 1 made of them."""
    row = dict(row)
    columns = fields.columns_of(tuple(row))
    for field in ("prompt", "completion", "chosen", "rejected"):
        column = columns.get(field)
        if column is None or column in ("answer", "solution"):
            continue
        if isinstance(row[column], float) and math.isnan(row[column]):
            _warn_once(f"{column!r} is missing in some rows, and is read as the text 'nan'")
            row[column] = "nan"
    for field in ("prompt", "messages", "completion", "chosen", "rejected", "responses", "observations"):
        if field in columns:
            row[columns[field]] = _with_glued_parts(row[columns[field]])
    if columns.get("prompt") == "instruction" and row.get("input"):
        row["instruction"] = f"{row['instruction']}\n\n{row['input']}"
    return row


def _with_glued_parts(value: Any) -> Any:
    """Joins the text parts of each message in `value` with nothing between them, as format 1 did."""
    if isinstance(value, list):
        return [_with_glued_parts(item) for item in value]
    parts = value.get("content") if isinstance(value, dict) else None
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return value | {"content": "".join(part["text"] for part in parts)}
    return value
