"""Sharing rows among lanes of equal capacity, so that little is padding and a prompt seldom runs twice."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from rljax.models.packed import bucket

_MOST_MISSES = 8  # groups that are tried in vain before a lane counts as full


class Piece(NamedTuple):
    """Some rows of one group."""

    prompt: int
    prompt_tokens: int
    units: list[tuple[int, list[int]]]  # (tokens, rows) that must stay together, the longest first

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + sum(tokens for tokens, _ in self.units)

    @property
    def least(self) -> int:
        """The smallest lane that each unit fits in."""
        return self.prompt_tokens + self.units[0][0]

    @property
    def rows(self) -> list[int]:
        return sorted(row for _, rows in self.units for row in rows)


def share(pieces: Sequence[Piece], lanes: int, limit: int) -> list[list[Piece]]:
    """Fills the fewest rounds of `lanes` lanes of at most `limit` tokens, as evenly as a bucketed size allows."""
    pieces = sorted(pieces, key=lambda piece: -piece.least)
    total = sum(piece.tokens for piece in pieces)
    filled = _fill(pieces, limit)
    count = len(filled) + -len(filled) % lanes
    room = bucket(max(math.ceil(total / count), pieces[0].least), 8)
    while room < limit and len(filled := _fill(pieces, room)) > count:
        room = bucket(room + 1, 8)
    filled = filled if len(filled) <= count else _fill(pieces, limit)
    return filled + [[]] * (-len(filled) % lanes)


def _fill(pieces: Sequence[Piece], room: int) -> list[list[Piece]]:
    """Fills one lane after another with whatever fits. The rest of a group that was cut goes first into the next."""
    waiting = collections.deque(pieces)
    lanes = []
    while waiting:
        lane = []
        free = room
        left: list[Piece] = []
        while waiting and len(left) < _MOST_MISSES:
            piece = waiting.popleft()
            taken = []
            rest = []
            space = free - piece.prompt_tokens
            for unit in piece.units:
                if unit[0] <= space:
                    taken.append(unit)
                    space -= unit[0]
                else:
                    rest.append(unit)
            if taken:
                lane.append(piece._replace(units=taken))
                free = space
            if rest:
                left.append(piece._replace(units=rest))
        waiting.extendleft(reversed(left))
        lanes.append(lane)
    return lanes
