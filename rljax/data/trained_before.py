"""Keeping prompts out of an evaluation if they were trained on in an earlier phase, or as rows of another kind."""

import dataclasses
import logging
from collections.abc import Iterable

from ml_collections import ConfigDict

from rljax.data.digests import digest
from rljax.data.json_rows import Row
from rljax.data.shapes import Conventions
from rljax.data.splits import Splits
from rljax.errors import require

log = logging.getLogger("rljax")

KEY = "trained_before"  # of `config.data`: the marks of those prompts. Only a phase that has any has the key.


def mark_of(row: Row) -> str:
    """Returns a short digest of all that the user says in a row, whatever its layout and its system prompt."""
    return _mark(_asked(row))


def marks_trained(rows: Iterable[Row]) -> set[str]:
    """Returns the marks of all that training on some rows shows. A chat shows its beginning up to each user's turn."""
    return {_mark(asked[:turns]) for asked in map(_asked, rows) for turns in range(1, len(asked) + 1)}


def left_out(config: ConfigDict, splits: Splits) -> Splits:
    """Returns the splits without the held-out rows that `config`, which is a run's `data`, has marked.

    A file that is named for one evaluation is scored whole.
    """
    marks = set(config.get(KEY, ()))
    if not marks or not Conventions.of(config).separates:
        return splits
    unseen = [row for row in splits.held_out if mark_of(row) not in marks]
    require(unseen, "Earlier phases have trained on all the held-out rows. Give other rows as data.eval_path.")
    taken = len(splits.held_out) - len(unseen)
    if taken:
        log.warning(
            f"Left {taken} of {len(splits.held_out)} held-out rows out, since an earlier phase trained on them."
        )
    return dataclasses.replace(splits, held_out=unseen)


def untrained_prompts(config: ConfigDict, prompts: Splits, written: Splits) -> list[Row]:
    """Returns the held-out `prompts` on which to sample, for a run that trains on the same data read as `written`.

    The two readings can hold out different rows, as when SFT leaves out those that are labelled bad. Any prompt that
    is trained on is then left out, and the prompts of the held-out `written` rows are added.
    """
    if not Conventions.of(config).separates:
        return prompts.held_out
    held_out = set(map(mark_of, written.held_out))
    trained = marks_trained(written.train) - held_out
    rows = [row for row in prompts.held_out if mark_of(row) not in trained]
    if len(rows) < len(prompts.held_out):
        rows += [row for row in prompts.train if mark_of(row) in held_out]
    require(rows, "The run trains on all the held-out prompts. Give other rows as data.eval_path.")
    return rows


def _asked(row: Row) -> list[str]:
    """The user's messages in a row's prompt. Where it has no prompt, its first whole text or chat stands for one."""
    texts = [row.get(name) for name in ("prompt", "messages", "text", "chosen")]
    prompt = next(filter(None, [*texts, *(row.get("responses") or ())]), "")
    if isinstance(prompt, str):
        return [prompt.strip()]
    return [str(message.get("content")).strip() for message in prompt if message["role"] == "user"]


def _mark(asked: list[str]) -> str:
    return digest(asked)[:16]
