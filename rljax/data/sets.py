"""The data sets of a run: which one a row belongs to, and the share of each batch that each gets."""

import collections
import logging
import math
import numbers
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from rljax.data.json_rows import Row
from rljax.data.values import brief
from rljax.errors import UsageError, require, unknown

log = logging.getLogger("rljax")

COLUMN = "data_source"  # holds the name of a row's set
UNNAMED = ""  # the one set of a run whose rows have no such column


def as_name(cell: object) -> str:
    """Returns the name of the set that a cell of the column names."""
    return UNNAMED if cell is None else str(cell)


def name_of(row: Row) -> str:
    return as_name(row.get(COLUMN))


def as_typed(text: str) -> str:
    """Returns text with its accents as a keyboard gives them. macOS saves a letter and its accent apart."""
    return unicodedata.normalize("NFC", text)


def written_name(row: Row) -> str:
    """Reads the name that a user has given to a row's set, if any. Raises ValueError for one that cannot be a name."""
    cell = row.get(COLUMN)
    if cell is None:
        return UNNAMED
    name = as_typed(str(cell).strip())
    if not isinstance(cell, str | numbers.Number) or not name.isprintable():
        raise ValueError(
            f"{COLUMN!r} names the row's data set, so it must be a line of text, not {brief(cell)}. If it means "
            f"something else, set data.columns (--columns) to 'notes={COLUMN}'"
        )
    return name


def name_the_rest(rows: list[Row], name: str) -> None:
    """Puts the rows that name no set into this one, in place."""
    for index, row in enumerate(rows):
        if not row.get(COLUMN):
            rows[index] = row | {COLUMN: name}


def indices_by_set(rows: Iterable[Row]) -> dict[str, list[int]]:
    """Returns the places of each set's rows. The sets are in the order in which they first appear."""
    indices = collections.defaultdict(list)
    for index, row in enumerate(rows):
        indices[name_of(row)].append(index)
    return dict(indices)


def rows_by_set(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """Returns each set's rows. The sets are in the order in which they first appear."""
    grouped = collections.defaultdict(list)
    for row in rows:
        grouped[name_of(row)].append(row)
    return dict(grouped)


def warn_of_similar(names: Iterable[str]) -> None:
    """Warns of sets whose names differ only by case, spaces or a final full stop, as in a column typed by hand."""
    first_of: dict[str, str] = {}
    for name in dict.fromkeys(names):
        plain = "".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if first_of.setdefault(plain, name) != name:
            log.warning(f"{first_of[plain]!r} and {name!r} are taken as two sets. If they are one, spell them alike.")


def unknown_set(key: str, name: str, known: Collection[str], kind: str = "set") -> UsageError:
    """Returns the error for a config key that names a set which the data lacks."""
    if set(known) <= {UNNAMED}:
        return UsageError(
            f"{key} names the set {name!r}, but the data is one set without a name. Give its rows the column "
            f"{COLUMN!r}, or name its files as in data.path=NAME=FILE,NAME=FILE."
        )
    return unknown(f"{kind} in {key}:", name, known)


def shares_of(asked: Mapping[str, object], sizes: Mapping[str, int], endless: Collection[str]) -> dict[str, float]:
    """Returns the share of a batch that each set gets, for those that get any. They add up to 1.

    Args:
      asked: `data.shares`. If it names every set, these are weights. Otherwise they are parts of 1, and the other sets
        divide the rest in proportion to their sizes.
      sizes: each set's number of training rows. That of an endless set counts the first rows of its source.
      endless: the names of the endless sets.
    """
    shares = {name: _checked_share(name, share, sizes) for name, share in asked.items()}
    total = sum(shares.values())
    others = [name for name in sizes if name not in shares]
    if not others:
        require(total > 0, "data.shares are all 0, so there is nothing to train on.")
        return {name: shares[name] / total for name in sizes if shares[name]}

    listed = ", ".join(others[:10])
    rest = round(1 - total, 9)
    require(
        rest >= 0,
        f"data.shares add up to {total:g}, which leaves less than nothing for {listed}. Give shares that add up to "
        "less than 1, or give every set one; then they are weights, and may add up to anything.",
    )
    if not rest:
        log.warning(f"data.shares add up to 1, so nothing of {listed} is trained on.")
    unsized = [name for name in others if name in endless]
    if rest and 0 < len(unsized) < len(others):
        raise UsageError(
            f"The set {unsized[0]!r} is endless, so it has no size to go by. Set data.shares.{unsized[0]}."
        )
    rows = sum(sizes[name] for name in others)
    shares |= {name: rest * sizes[name] / rows for name in others}
    return {name: shares[name] for name in sizes if shares[name]}


def _checked_share(name: str, share: object, trained: Collection[str]) -> float:
    if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= float(share) < math.inf:
        raise UsageError(f"data.shares.{name} must be a number from 0 up, such as 0.3, not {share!r}.")
    if name not in trained:
        raise unknown_set("data.shares", name, trained, "training set")
    return float(share)
