"""Keeping the rows that are trained on apart from those that are held out."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Hashable
from typing import Any

from rljax.data.digests import chat_digest, digest
from rljax.data.json_rows import Row
from rljax.errors import require

log = logging.getLogger("rljax")

Key = Callable[[Row], Hashable]


@dataclasses.dataclass(frozen=True)
class Splits:
    train: list[Row]
    held_out: list[Row]
    trained_on: float = 0.0  # the share of the held-out rows that equal a training row


def hold_out(rows: list[Row], share: float, whole: bool) -> Splits:
    """Splits by a digest of the prompt: the same for every seed, and copies of a prompt stay on one side.

    The tasks of an environment may all have one prompt, and are told apart by their `whole` rows.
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
    train = [row for row, own in zip(rows, digests, strict=True) if own >= first_trained]
    held_out = [row for row, own in zip(rows, digests, strict=True) if own < first_trained]
    return Splits(train, held_out)


def separated(splits: Splits, share: float, task_columns: Collection[str] | None) -> Splits:
    """Without the training rows that equal a held-out one, unless there is only one task.

    Args:
      splits: as they were given.
      share: to hold out, if the two are the same.
      task_columns: those that make an environment's task; None where the prompt does.
    """
    key = _key(splits, task_columns)
    held = set(map(key, splits.held_out))
    train = [row for row in splits.train if key(row) not in held]
    if train:
        if taken := len(splits.train) - len(train):
            log.warning(f"Took {taken} of {len(splits.train)} rows out of training, since each equals a held-out one.")
        return Splits(train, splits.held_out)
    trained = set(map(key, splits.train))
    if others := [row for row in splits.held_out if key(row) not in trained]:
        taken = len(splits.held_out) - len(others)
        log.warning(f"All the training rows are among the held-out ones, so {taken} of those are not evaluated on.")
        return Splits(splits.train, others)
    if len(held) == 1:
        return dataclasses.replace(splits, trained_on=1.0)
    log.info("The training and the held-out rows are the same.")
    held_out = hold_out(splits.held_out, share, whole=True).held_out
    held = set(map(key, held_out))
    return Splits([row for row in splits.train if key(row) not in held], held_out)


def as_given(splits: Splits, task_columns: Collection[str] | None) -> Splits:
    """With the share that is trained on, but with every row where it was."""
    key = _key(splits, task_columns)
    trained = set(map(key, splits.train))
    shared = sum(key(row) in trained for row in splits.held_out)
    return dataclasses.replace(splits, trained_on=shared / len(splits.held_out))


def _key(splits: Splits, task_columns: Collection[str] | None) -> Key:
    """What is equal for two rows of the same task."""
    if task_columns is not None:
        return lambda row: digest([row.get(name) for name in task_columns])
    first = _asked(splits.train[0])
    if all(_asked(row) == first for rows in (splits.train, splits.held_out) for row in rows):
        return digest  # one prompt for all is no question
    return _asked


def _asked(row: Row) -> Hashable:
    question = _question(row) or row.get("text") or row.get("responses") or [row.get("chosen"), row.get("rejected")]
    if isinstance(question, str):
        return (question,)
    return tuple(x["content"] if isinstance(x, dict) else str(x) for x in question)


def _question(row: Row) -> Any:
    """What the row asks, in a form that is the same for every kind of row that is made from it."""
    return row.get("prompt") or row.get("messages", [])[:-1]
