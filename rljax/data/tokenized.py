"""A split's rows as tokens: all at the start if they are few, and otherwise each when it comes up."""

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from rljax.data.digests import digest
from rljax.data.json_rows import Row
from rljax.errors import UsageError, require

log = logging.getLogger("rljax")

LARGE = 10_000  # a split with more rows is tokenised as needed
_SAMPLE = 1000  # of its rows are tokenised at the start, so that a fault which many have shows at once

Item = TypeVar("Item")  # a `Task` or an `Example`


class Drawn(NamedTuple):
    items: list[Any]
    cursor: int  # the next position
    skipped: int


class Tokenized(Generic[Item]):
    """Tasks or examples by their ids. Those that cannot be used are left out and counted, never cut.

    Args:
      rows: of one split.
      encode: gives the items of some rows. A row may make several.
      flaw: why an item cannot be used, in words that follow "which"; or nothing.
      what: they are called in messages, such as "training prompts".
      lazy: whether a large split may wait. Its ids are then the places of its rows, each of which has any number of
        items. Otherwise each id has exactly one.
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
        first = rows
        if self.lazy:
            first = [rows[i] for i in np.random.default_rng(0).choice(len(rows), _SAMPLE, replace=False)]
        items = encode(first)
        flaws = list(map(flaw, items))
        usable = [item for item, own in zip(items, flaws, strict=True) if not own]
        reasons = collections.Counter(filter(None, flaws))
        of_what = f"{len(items)} {what}{' that were tried' if self.lazy else ''}"
        require(usable, f"All {of_what} {', or '.join(reasons)}.")
        for reason, count in reasons.items():
            if self.lazy:
                log.warning(f"{count} of {of_what} {reason}. All such are skipped as they come up, and counted.")
            else:
                log.warning(f"Dropped {count} of {of_what}, which {reason}.")
        self._reported.update(reasons)
        self.first: list[Any] = [_with_id(item, i) for i, item in enumerate(usable)]  # all, or else the sample
        self.rows: Sequence[Row] = rows if self.lazy else [item.row for item in self.first]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Item:
        return self._at(index)[0][0]

    def __iter__(self) -> Iterator[Item]:
        for index in range(len(self)):
            yield from self._at(index)[0]

    def draw(self, order: Callable[[int], int], cursor: int, count: int) -> Drawn:
        """The next `count` in an endless order. There are more if the last row makes several."""
        items: list[Item] = []
        skipped = 0
        while len(items) < count:
            usable, unusable = self._at(order(cursor))
            items += usable
            skipped += unusable
            cursor += 1
            require(skipped <= 2 * count * len(self), f"None of the {self._what} at this stage can be used.")
        return Drawn(items, cursor, skipped)

    def chosen(self, count: int) -> list[Item]:
        """The same `count` every time; with 0, all."""
        items: list[Item] = []
        skipped = 0
        for index in np.random.default_rng(0).permutation(len(self)).tolist():
            if count and len(items) >= count:
                break
            usable, unusable = self._at(index)
            items += usable
            skipped += unusable
        if skipped:
            log.warning(f"Skipped {skipped} of {len(items) + skipped} {self._what}.")
        return items

    def _at(self, index: int) -> tuple[list[Item], int]:
        """The usable items of an id, and the number of others."""
        if not self.lazy:
            return [self.first[index]], 0
        try:
            items = self._encode([self.rows[index]])
            flaws = list(map(self._flaw, items))
        except UsageError as error:  # a run could never get past this row
            self._report("cannot be rendered", f" The first: {error}")
            return [], 1
        for reason in filter(None, flaws):
            self._report(reason)
        usable = [_with_id(item, index) for item, own in zip(items, flaws, strict=True) if not own]
        return usable, max(len(items), 1) - len(usable)

    def _report(self, reason: str, more: str = "") -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            log.warning(f"Some {self._what} {reason}. They are skipped as they come up, and counted.{more}")


def _with_id(item: Any, index: int) -> Any:
    return dataclasses.replace(item, id=index)


def fingerprint(*splits: Tokenized[Any]) -> str:
    """Of all the rows, and of the tokens that were made at the start."""
    total = hashlib.sha256()
    for split in splits:
        total.update(b"%d" % len(split))
        for start in range(0, len(split), 1024):
            total.update(digest(split.rows[start : start + 1024]).encode())
        for item in split.first:
            for part in (item.tokens, *getattr(item, "responses", ()), *getattr(item, "masks", ())):
                total.update(np.asarray(part, "<i4").tobytes())
    return total.hexdigest()
