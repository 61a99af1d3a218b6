"""Cutting a batch into the decoder's micro-batches, so that little is padding and few prompts run twice."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.models import Decoder, packed
from rljax.models.packed import Group, bucket
from rljax.policies.protocol import MicroBatch
from rljax.types import Rollouts

_MOST_MISSES = 8  # groups that are tried in vain before a lane counts as full
_SHORT_BLOCK = 16  # tokens in a block of a lone row that has several contexts


class _Unit(NamedTuple):
    """Responses that must share a lane."""

    tokens: int
    rows: list[int]


class _Piece(NamedTuple):
    """Some rows of one group."""

    prompt: int
    prompt_tokens: int
    units: list[_Unit]  # the longest first

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + sum(unit.tokens for unit in self.units)

    @property
    def least(self) -> int:
        """The smallest lane that each unit fits in."""
        return self.prompt_tokens + self.units[0].tokens

    @property
    def rows(self) -> list[int]:
        return sorted(row for unit in self.units for row in unit.rows)


def micro_batches(
    model: Decoder, batch: Rollouts, needed: np.ndarray, mesh: Mesh, budget: int, whole_groups: bool, parts: int = 1
) -> Iterator[MicroBatch]:
    """Packs the `needed` rows [P, G], at most `budget` tokens to a lane if they can be cut that finely."""
    lengths = (batch.turn_ids >= 0).sum(-1) * needed
    _, group_size, width = batch.tokens.shape
    lanes = meshes.lanes(mesh)
    for limit, pieces in sorted(_by_lane_size(batch, needed, lengths, budget, whole_groups).items()):
        filled = _shared_out(pieces, lanes, limit)
        groups = [[group_of(batch, piece.prompt, piece.rows, lengths) for piece in lane] for lane in filled]
        with jax.set_mesh(mesh):  # whose kind of device decides the attention kernel
            sizes = packed.sizes_for(model, groups + _fullest(model, batch, lanes * parts))
        most = min(sizes.tokens, limit + -limit % 32)
        sizes = sizes._replace(tokens=most, response_tokens=min(sizes.response_tokens, most))
        if model.architecture.small and "context_ids" in batch.extras and batch.tokens.size <= 1 << 18:
            sizes = sizes._replace(rows=needed.size)  # or it would be compiled again as episodes grow shorter
        if whole_groups:
            sizes = sizes._replace(rows=sizes.rows + -sizes.rows % group_size)
        rows = np.full((len(filled), sizes.rows), -1)
        for places, lane in zip(rows, filled, strict=True):
            flat = [piece.prompt * group_size + row for piece in lane for row in piece.rows]
            places[: len(flat)] = flat
        keep = "products" if limit == budget else "inputs"
        for first in range(0, len(filled), lanes):
            inputs = packed.pack(groups[first : first + lanes], sizes, width)
            yield MicroBatch(inputs, rows[first : first + lanes].reshape(-1), keep)


def lone_rows(
    model: Decoder, batch: Rollouts, places: Sequence[tuple[int, int]], lanes: int
) -> Iterator[packed.Packed]:
    """The responses at `places`, so many at a time, each with its prompt in a lane of its own."""
    lengths = (batch.turn_ids >= 0).sum(-1)
    width = batch.tokens.shape[-1]
    length = bucket(batch.prompt_tokens.shape[-1] + width, 2, 4)
    sizes = packed.Sizes(length, width, 1, 1, length, length)
    last_context = int(batch.extras["context_ids"].max()) if "context_ids" in batch.extras else 0
    if last_context:
        blocks = bucket(last_context + length // _SHORT_BLOCK + 3)
        sizes = sizes._replace(blocks=blocks, block_length=_SHORT_BLOCK, context=max(length, 2 * _SHORT_BLOCK))
    groups = [[group_of(batch, prompt, [row], lengths)] for prompt, row in places]
    sizes = packed.with_chunks(sizes, model, groups)
    for first in range(0, len(groups), lanes):
        chosen = groups[first : first + lanes]
        yield packed.pack(chosen + [[]] * (lanes - len(chosen)), sizes, width)


def group_of(batch: Rollouts, prompt: int, rows: Sequence[int], lengths: np.ndarray) -> Group:
    """Some responses to a prompt, cut to their `lengths` [P, G]. In an episode, observations get no outputs."""
    places = [(prompt, row, slice(lengths[prompt, row])) for row in rows]
    extras = batch.extras
    group = Group(batch.prompt_tokens[prompt, batch.prompt_mask[prompt]], [batch.tokens[at] for at in places])
    if "context_ids" not in extras:
        return group
    return group._replace(
        cuts=[[0, *(np.flatnonzero(np.diff(extras["context_ids"][at])) + 1).tolist(), at[2].stop] for at in places],
        read=[np.flatnonzero(batch.mask[at] | extras["given"][at] | extras["bootstrap"][at]) for at in places],
        allowed=[extras["allowed"][at] for at in places if "allowed" in extras],
    )


def _by_lane_size(
    batch: Rollouts, needed: np.ndarray, lengths: np.ndarray, budget: int, whole_groups: bool
) -> dict[int, list[_Piece]]:
    """Each group, under the size of lane that it needs: `budget`, or a multiple for one that cannot be cut to that."""
    pieces = collections.defaultdict(list)
    for prompt in np.flatnonzero(needed.any(1)).tolist():
        if whole_groups:
            together = [list(range(needed.shape[1]))]
        else:
            together = [[row] for row in np.flatnonzero(needed[prompt]).tolist()]
        units = [_Unit(int(lengths[prompt, rows].sum()), rows) for rows in together]
        piece = _Piece(prompt, int(batch.prompt_mask[prompt].sum()), sorted(units, key=lambda unit: -unit.tokens))
        # Cutting a group into lanes that are mostly its prompt would cost much time and save little memory.
        least = max(piece.least, min(2 * piece.prompt_tokens, piece.tokens))
        pieces[budget * bucket(math.ceil(least / budget))].append(piece)
    return pieces


def _shared_out(pieces: Sequence[_Piece], lanes: int, limit: int) -> list[list[_Piece]]:
    """Fills the fewest rounds of `lanes` lanes of at most `limit` tokens, as evenly as a bucketed size allows."""
    pieces = sorted(pieces, key=lambda piece: -piece.least)
    total = sum(piece.tokens for piece in pieces)
    filled = _fill(pieces, limit)
    count = len(filled) + -len(filled) % lanes
    room = bucket(max(math.ceil(total / count), pieces[0].least), 8)
    while room < limit:
        tighter = _fill(pieces, room)
        if len(tighter) <= count:
            filled = tighter
            break
        room = bucket(room + 1, 8)
    return filled + [[]] * (-len(filled) % lanes)


def _fill(pieces: Sequence[_Piece], room: int) -> list[list[_Piece]]:
    """Fills one lane after another with whatever fits. The rest of a group that was cut goes first into the next."""
    waiting = collections.deque(pieces)
    lanes = []
    while waiting:
        lane = []
        free = room
        left: list[_Piece] = []
        while waiting and len(left) < _MOST_MISSES:
            piece = waiting.popleft()
            taken = []
            rest = []
            space = free - piece.prompt_tokens
            for unit in piece.units:
                if unit.tokens <= space:
                    taken.append(unit)
                    space -= unit.tokens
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


def _fullest(model: Decoder, batch: Rollouts, shares: int) -> list[list[Group]]:
    """The fullest lane that a small batch could need. A small model always runs at that size, and is compiled once."""
    if not model.architecture.small or "context_ids" in batch.extras:
        return []
    full = Group(batch.prompt_tokens[0], list(batch.tokens[0]))
    groups = math.ceil(len(batch.tokens) / shares)
    if groups * (len(full.prompt) + batch.tokens[0].size) > 4096:
        return []
    return [[full] * groups]
