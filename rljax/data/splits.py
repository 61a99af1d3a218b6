"""Keeping the rows that are trained on apart from those that are held out."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

from rljax.data import sets
from rljax.data.digests import chat_digest, digest
from rljax.data.json_rows import Row
from rljax.data.streams import Rows
from rljax.errors import UsageError, require

log = logging.getLogger("rljax")

Key = Callable[[Row], Hashable]  # gives equal values for two rows of the same task


@dataclasses.dataclass(frozen=True)
class Splits:
    """The rows that a run trains on, and those that it is evaluated on."""

    train: list[Row]
    held_out: list[Row]
    trained_on: float = 0.0  # the share of the held-out rows that equal a training row
    endless: Mapping[str, Rows] = dataclasses.field(default_factory=dict)  # by set; `train` has only their first rows


def hold_out(rows: list[Row], share: float, whole: bool, name: str = "") -> Splits:
    """Holds out a `share` of the prompts, chosen by their digests.

    So the split is the same for every seed, and the copies of a prompt stay on one side. An environment's tasks may all
    have one prompt: with `whole`, they are then told apart by their whole rows. `name` is their set's, for the log.
    """
    digests = [chat_digest(_question(row) or row) for row in rows]
    if whole and len(set(digests)) == 1:
        digests = list(map(digest, rows))
    return hold_out_by(rows, digests, share, "prompts", name)


def hold_out_by(rows: list[Row], digests: list[str], share: float, what: str, name: str = "") -> Splits:
    """Holds out the rows with the lowest `share` of the distinct `digests`. Those are of `what`, such as "prompts"."""
    require(0 < share < 1, f"data.holdout must lie between 0 and 1, not {share}.")
    distinct = sorted(set(digests))
    require(
        len(distinct) > 1, f"The data has fewer than two different {what}, so none can be held out. Set data.eval_path."
    )
    count = min(max(round(share * len(distinct)), 1), len(distinct) - 1)
    counted = f"{what} of {name}" if name else what
    advice = "give that set test rows in data.eval_path" if name else "set data.eval_path"
    log.info(f"Holding out {count} of {len(distinct)} {counted} for evaluation. To choose them, {advice}.")
    first_trained = distinct[count]
    train = [row for row, row_digest in zip(rows, digests, strict=True) if row_digest >= first_trained]
    held_out = [row for row, row_digest in zip(rows, digests, strict=True) if row_digest < first_trained]
    return Splits(train, held_out)


def with_own_held_out(splits: Splits, share: float, whole: bool) -> Splits:
    """Holds out a `share` of each set that has no held-out rows yet. If others have some, the share may be 0."""
    if splits.held_out and share == 0:
        return splits
    require(0 < share < 1, f"data.holdout must lie between 0 and 1, not {share}.")
    tested = set(map(sets.name_of, splits.held_out))
    train = []
    held_out = []
    too_small = []
    for name, rows in sets.rows_by_set(splits.train).items():
        own = Splits(rows, [])
        if name not in tested:
            try:
                own = hold_out(rows, share, whole, name)
            except UsageError:
                too_small.append(name)
        train += own.train
        held_out += own.held_out
    held_out += splits.held_out
    if_no_sets = f"If the column {sets.COLUMN!r} does not name data sets, set data.columns to 'notes={sets.COLUMN}'."
    require(held_out, f"No set has two different prompts, so none can be held out. Set data.eval_path. {if_no_sets}")
    if len(too_small) == 1:
        log.warning(f"The set {too_small[0]!r} has only one prompt, so none is held out, and it gets no score.")
    elif too_small:
        log.warning(
            f"{len(too_small)} sets, such as {too_small[0]!r}, have only one prompt each, so none of those is "
            f"held out, and they get no score. {if_no_sets}"
        )
    return Splits(train, held_out)


def separated_by_set(splits: Splits, share: float, task_columns: Collection[str] | None) -> Splits:
    """As `separated`, for each set by itself. Then it takes out of training what another set holds out.

    A set that this leaves without rows is not trained on, unless that would leave the run with nothing.
    """
    train = sets.rows_by_set(splits.train)
    held_out = sets.rows_by_set(splits.held_out)
    if len(train | held_out) == 1:
        return separated(splits, share, task_columns)
    key = _key(splits, task_columns)
    if key is digest:
        key = _digest_in_any_set
    kept = {}
    one_task = set()  # the games that are evaluated on the only task that they have
    for name, rows in train.items():
        own = Splits(rows, [])
        if name in held_out:
            own = separated(Splits(rows, held_out[name]), share, task_columns)
            held_out[name] = own.held_out
        if own.trained_on and task_columns is not None:
            one_task.add(name)
        train[name] = own.train
        kept[name] = [] if own.trained_on and name not in one_task else own.train

    all_held_out = [row for rows in held_out.values() for row in rows]
    held_out_keys = set(map(key, all_held_out))
    for name, rows in kept.items():
        # What is still on both sides of one set is a game's only task, or a prompt that all the set's rows share.
        own_keys = set(map(key, held_out.get(name, ())))
        kept[name] = [row for row in rows if key(row) not in held_out_keys or key(row) in own_keys]
    if not any(kept.values()):
        log.warning("All the training rows equal held-out ones. They are trained on.")
        return as_given(Splits([row for rows in train.values() for row in rows], all_held_out), task_columns)

    for name, rows in train.items():
        taken = len(rows) - len(kept[name])
        if not kept[name]:
            log.warning(f"All the training rows of {name} equal held-out ones, so that set is not trained on.")
        elif taken:
            log.warning(f"Took {taken} of {len(rows)} rows of {name} out of training, since other sets hold them out.")
    shared = {key(row) for name in one_task for row in kept[name]}
    trained_on = sum(key(row) in shared for row in all_held_out) / len(all_held_out)
    return Splits([row for rows in kept.values() for row in rows], all_held_out, trained_on)


def _digest_in_any_set(row: Row) -> Hashable:
    return digest({name: value for name, value in row.items() if name != sets.COLUMN})


def without_held_out(
    endless: Mapping[str, Rows], splits: Splits, task_columns: Collection[str] | None
) -> dict[str, Rows]:
    """Returns endless sets that pass over the held-out tasks, but for any that `splits` has left in training."""
    if not endless:
        return {}
    key = _key(splits, task_columns)
    held_out = set(map(key, splits.held_out)) - set(map(key, splits.train))

    def untested(start: Rows) -> Iterator[Row]:
        passed_over = 0
        for row in start():
            passed_over = passed_over + 1 if key(row) in held_out else 0
            require(passed_over < 100_000, "The endless source gives nothing but held-out tasks any more.")
            if not passed_over:
                yield row

    return {name: functools.partial(untested, start) for name, start in endless.items()}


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
