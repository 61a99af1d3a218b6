"""A split's rows as tokens. A small split is tokenised at the start, and a large one row by row as it is read."""

import collections
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rljax import images
from rljax.data import sets
from rljax.data.digests import digest
from rljax.data.json_rows import Row
from rljax.errors import UsageError, require

log = logging.getLogger("rljax")

LARGE = 10_000  # a split with more rows is tokenised as needed
_SAMPLE = 1000  # rows of a large split that are tokenised at the start, so that a common fault shows at once

Item = TypeVar("Item")  # a `Task` or an `Example`


class Drawn(NamedTuple, Generic[Item]):
    """The result of `Tokenized.draw`."""

    items: list[Item]
    cursor: int  # the position in the order at which the next draw begins
    skipped: int  # how many unusable items were passed over


class Tokenized(Generic[Item]):
    """A split's tasks or examples, by id. Those that cannot be used are left out and counted, never truncated.

    Args:
      rows: the split's rows.
      encode: makes the items of some rows. One row may make several.
      flaw: says why an item cannot be used, such as "are longer than 512 tokens"; "" for a usable one.
      what: the items' name in messages, such as "training prompts".
      lazy: whether a large split is tokenised as it is read. An id is then a row's index, and may have any number of
        items. Otherwise each id has exactly one.

    Attributes:
      first: the usable items that were made at the start: all of them, or if the split is lazy those of a sample.
      rows: the row of each id.
      ids_by_set: the ids of each data set.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        encode: Callable[[Sequence[Row]], list[Item]],
        flaw: Callable[[Item], str],
        what: str,
        lazy: bool,
    ):
        self._encode = encode
        self._flaw = flaw
        self._what = what
        self._reported: set[str] = set()
        self.lazy = lazy and len(rows) > LARGE
        if self.lazy:
            sample = np.random.default_rng(0).choice(len(rows), _SAMPLE, replace=False)
            items = encode([rows[i] for i in sample])
            # The sample may miss the few rows that have an image, and a model that cannot see would skip them all.
            encode(list(itertools.islice(filter(images.within, rows), 1)))
        else:
            items = encode(rows)
        flaws = list(map(flaw, items))
        usable = [item for item, reason in zip(items, flaws, strict=True) if not reason]
        reasons = collections.Counter(filter(None, flaws))
        description = f"{len(items)} {what}"
        if self.lazy:
            description += " that were tried"
        require(usable, f"All {description} {', or '.join(reasons)}.")
        for reason, count in reasons.items():
            if self.lazy:
                log.warning(f"{count} of {description} {reason}. All such are skipped as they come up, and counted.")
            else:
                log.warning(f"Dropped {count} of {description}, which {reason}.")
        self._reported.update(reasons)
        self.first: list[Any] = [with_id(item, i) for i, item in enumerate(usable)]
        self.rows: Sequence[Row] = rows if self.lazy else [item.row for item in self.first]
        self.ids_by_set = self._usable_sets(rows)

    def _usable_sets(self, rows: Sequence[Row]) -> dict[str, list[int]]:
        """Returns the ids of each set, and warns of a set that is lost whole."""
        ids_by_set = sets.indices_by_set(self.rows)
        if self.lazy:
            seen = {sets.name_of(item.row) for item in self.first}
            for name in [name for name in ids_by_set if name not in seen]:
                if not any(self.at(index)[0] for index in ids_by_set[name][:_SAMPLE]):
                    del ids_by_set[name]
        for name in sorted(set(map(sets.name_of, rows)) - ids_by_set.keys()):
            log.warning(f"None of the {self._what} of the set {name!r} can be used, so that set is left out.")
        return ids_by_set

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Item:
        items, _ = self.at(index)
        return items[0]

    def __iter__(self) -> Iterator[Item]:
        for index in range(len(self)):
            items, _ = self.at(index)
            yield from items

    def draw(self, order: Callable[[int], int], cursor: int, count: int) -> Drawn[Item]:
        """Returns `count` items of an endless `order`, from `cursor` on; more if the last row makes several."""
        items: list[Item] = []
        skipped = 0
        while len(items) < count:
            usable, unusable = self.at(order(cursor))
            items += usable
            skipped += unusable
            cursor += 1
            require(skipped <= 2 * count * len(self), f"None of the {self._what} at this stage can be used.")
        return Drawn(items, cursor, skipped)

    def chosen(self, count: int, ids: Sequence[int] | None = None) -> list[Item]:
        """Returns `count` random items, perhaps among some `ids`, the same at every call. A count of 0 is all."""
        items: list[Item] = []
        skipped = 0
        for index in np.random.default_rng(0).permutation(len(self) if ids is None else ids).tolist():
            if count and len(items) >= count:
                break
            usable, unusable = self.at(index)
            items += usable
            skipped += unusable
        if skipped:
            log.warning(f"Skipped {skipped} of {len(items) + skipped} {self._what}.")
        return items

    def at(self, index: int) -> tuple[list[Item], int]:
        """Returns the usable items of an id, and the number of its unusable ones."""
        if not self.lazy:
            return [self.first[index]], 0
        usable, unusable = self.encoded(self.rows[index])
        return [with_id(item, index) for item in usable], unusable

    def encoded(self, row: Row) -> tuple[list[Item], int]:
        """Tokenises one row. Returns its usable items, and the number of its unusable ones."""
        try:
            items = self._encode([row])
            flaws = list(map(self._flaw, items))
        except UsageError as error:  # a run could never get past this row
            self._report("cannot be rendered", f" The first: {error}")
            return [], 1
        for reason in filter(None, flaws):
            self._report(reason)
        usable = [item for item, item_flaw in zip(items, flaws, strict=True) if not item_flaw]
        return usable, max(len(items), 1) - len(usable)

    def _report(self, reason: str, more: str = "") -> None:
        """Warns of each reason for skipping once."""
        if reason not in self._reported:
            self._reported.add(reason)
            log.warning(f"Some {self._what} {reason}. They are skipped as they come up, and counted.{more}")


def with_id(item: Any, index: int) -> Any:
    return dataclasses.replace(item, id=index)


def fingerprint(*splits: Tokenized[Any]) -> str:
    """Returns a digest of the splits' rows, and of the tokens that were made at the start."""
    total = hashlib.sha256()
    for split in splits:
        total.update(b"%d" % len(split))
        for start in range(0, len(split), 1024):
            total.update(digest(split.rows[start : start + 1024]).encode())
        for item in split.first:
            for part in (item.tokens, *getattr(item, "responses", ()), *getattr(item, "masks", ())):
                total.update(np.asarray(part, "<i4").tobytes())
            if hasattr(item, "stored"):  # a denoiser's samples
                total.update(item.stored.tobytes())
    return total.hexdigest()
