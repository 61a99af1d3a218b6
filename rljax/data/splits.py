"""Keeping the rows that are trained on apart from those that are held out."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Hashable
from typing import Any

from rljax.data.digests import chat_digest, digest
from rljax.data.json_rows import Row
from rljax.errors import require

log = logging.getLogger("rljax")

Key = Callable[[Row], Hashable]  # gives equal values for two rows of the same task


@dataclasses.dataclass(frozen=True)
class Splits:
    """The rows that a run trains on, and those that it is evaluated on."""

    train: list[Row]
    held_out: list[Row]
    trained_on: float = 0.0  # the share of the held-out rows that equal a training row


def hold_out(rows: list[Row], share: float, whole: bool) -> Splits:
    """Holds out a `share` of the prompts, chosen by their digests.

    So the split is the same for every seed, and the copies of a prompt stay on one side. An environment's tasks may all
    have one prompt: with `whole`, they are then told apart by their whole rows.
    """
    require(0 < share < 1, f"data.holdout must lie between 0 and 1, not {share}.")
    digests = [chat_digest(_question(row) or row) for row in rows]
    if whole and len(set(digests)) == 1:
        digests = list(map(digest, rows))
    distinct = sorted(set(digests))
    require(
        len(distinct) > 1, "The data has fewer than two different prompts, so none can be held out. Set data.eval_path."
    )
    count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
    log.info(f"Holding out {count} of {len(distinct)} prompts for evaluation. To choose them, set data.eval_path.")
    first_trained = distinct[count]
    train = [row for row, row_digest in zip(rows, digests, strict=True) if row_digest >= first_trained]
    held_out = [row for row, row_digest in zip(rows, digests, strict=True) if row_digest < first_trained]
    return Splits(train, held_out)


def separated(splits: Splits, share: float, task_columns: Collection[str] | None) -> Splits:
    """Removes the overlap between the splits: from the training rows if any are left, or else from the held-out.

    If both splits are the same, a share of them is held out. If there is only one task, both keep it.

    Args:
      splits: the rows as they were given.
      share: how much to hold out if both splits are the same.
      task_columns: the columns that identify an environment's task; None if the prompt identifies a task.
    """
    key = _key(splits, task_columns)
    held_out_keys = set(map(key, splits.held_out))
    train = [row for row in splits.train if key(row) not in held_out_keys]
    if train:
        taken = len(splits.train) - len(train)
        if taken:
            log.warning(f"Took {taken} of {len(splits.train)} rows out of training, since each equals a held-out one.")
        return Splits(train, splits.held_out)
    train_keys = set(map(key, splits.train))
    untrained = [row for row in splits.held_out if key(row) not in train_keys]
    if untrained:
        taken = len(splits.held_out) - len(untrained)
        log.warning(f"All the training rows are among the held-out ones, so {taken} of those are not evaluated on.")
        return Splits(splits.train, untrained)
    if len(held_out_keys) == 1:
        return dataclasses.replace(splits, trained_on=1.0)
    log.info("The training and the held-out rows are the same.")
    held_out = hold_out(splits.held_out, share, whole=True).held_out
    held_out_keys = set(map(key, held_out))
    return Splits([row for row in splits.train if key(row) not in held_out_keys], held_out)


def as_given(splits: Splits, task_columns: Collection[str] | None) -> Splits:
    """Leaves every row where it is, and records the share of the held-out rows that are trained on."""
    key = _key(splits, task_columns)
    trained = set(map(key, splits.train))
    shared = sum(key(row) in trained for row in splits.held_out)
    return dataclasses.replace(splits, trained_on=shared / len(splits.held_out))


def _key(splits: Splits, task_columns: Collection[str] | None) -> Key:
    """Chooses the function that identifies a row's task."""
    if task_columns is not None:
        return lambda row: digest([row.get(name) for name in task_columns])
    first = _question_key(splits.train[0])
    if all(_question_key(row) == first for rows in (splits.train, splits.held_out) for row in rows):
        return digest  # a prompt that all rows share identifies none of them
    return _question_key


def _question_key(row: Row) -> Hashable:
    """The texts that a row asks, without roles. For a row without a prompt, its whole texts."""
    question = _question(row) or row.get("text") or row.get("responses") or [row.get("chosen"), row.get("rejected")]
    if isinstance(question, str):
        return (question,)
    return tuple(item["content"] if isinstance(item, dict) else str(item) for item in question)


def _question(row: Row) -> Any:
    """What the row asks, in a form that is the same for every kind of row that is made from it."""
    return row.get("prompt") or row.get("messages", [])[:-1]
