"""Cutting an update into micro-batches of about equal work, on the host."""

import dataclasses
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.models import _packed
from rljax.models._decoder import Decoder
from rljax.types import Rollouts

Item = TypeVar("Item")
_MOST_TOKENS = {"cpu": 2048, "gpu": 16384, "tpu": 8192}  # more would use memory and gain no speed


class _Piece(NamedTuple):
    """Some rows of one group."""

    prompt: int
    rows: list[int]


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    packed: _packed.Packed
    rows: np.ndarray  # [lanes * rows] each row's place in the flattened [P * G] batch; -1 for none
    keep: str  # what the backward pass keeps of each layer

    def select(self, x: np.ndarray) -> np.ndarray:
        """This micro-batch's rows of a [P, G, ...] array; zeros where there is no row."""
        chosen = x.reshape(-1, *x.shape[2:])[self.rows]
        chosen[self.rows < 0] = 0
        return chosen


def token_budget(model: Decoder, mesh: Mesh, trained: int, frozen: int) -> int:
    """The tokens of one lane whose stored activations fit beside `trained` and `frozen` parameters."""
    a, device, tp = model.architecture, mesh.devices.flat[0], mesh.shape["tp"]
    # Weights, two moments, the sum of gradients and one more gradient, all in float32.
    held = (20 * trained + model.dtype.itemsize * frozen) / (mesh.shape["fsdp"] * tp)
    free = max(meshes.memory(device) - held, meshes.memory(device) / 4)
    kept = 3 * a.width + (2 * a.mlp_width + (a.heads + 2 * a.kv_heads) * a.head_dim) / tp
    tokens = 0.6 * free / (len(a.layers) * kept * model.dtype.itemsize)
    return int(min(max(tokens, 256), _MOST_TOKENS[device.platform] * (8 if a.small else 1)))


def micro_batches(
    model: Decoder, rollouts: Rollouts, needed: np.ndarray, lanes: int, budget: int, rowwise: bool
) -> Iterator[MicroBatch]:
    """Packs the `needed` rows [P, G], about `budget` tokens to a lane at a time.

    A group stays whole, so that its prompt runs once, unless it is too large and the loss is `rowwise`.
    """
    prompt_lengths = rollouts.prompt_mask.sum(-1)
    lengths = (rollouts.turn_ids >= 0).sum(-1) * needed
    group_size, width = rollouts.tokens.shape[1:]
    prompts = np.flatnonzero(needed.any(1)).tolist()

    def cost(piece: _Piece) -> int:
        return int(prompt_lengths[piece.prompt] + lengths[piece.prompt, piece.rows].sum())

    def cut(prompt: int) -> list[_Piece]:
        if not rowwise:
            return [_Piece(prompt, list(range(group_size)))]
        rows = np.flatnonzero(needed[prompt]).tolist()
        room = max(budget - prompt_lengths[prompt], prompt_lengths[prompt])  # below this, cutting saves little memory
        parts = _share(rows, lengths[prompt, rows].tolist(), room, max(lanes // len(prompts), 1), 1)
        return [_Piece(prompt, sorted(part)) for part in parts if part]

    def group(piece: _Piece) -> _packed.Group:
        p = piece.prompt
        responses = [rollouts.tokens[p, g, : lengths[p, g]] for g in piece.rows]
        return _packed.Group(rollouts.prompt_tokens[p, : prompt_lengths[p]], responses)

    # A small model whose whole batch fits at once always runs at that size, and so is compiled just once.
    full = _packed.Group(rollouts.prompt_tokens[0], list(rollouts.tokens[0]))
    each = math.ceil(len(needed) / lanes)
    fits = each * (len(full.prompt) + group_size * width) <= min(budget, 4096)
    fullest = [[full] * each] if model.architecture.small and fits else []

    pieces = [piece for prompt in prompts for piece in cut(prompt)]
    bins = _share(pieces, list(map(cost, pieces)), budget, lanes, lanes) if pieces else []
    loads = np.array([sum(map(cost, lane)) for lane in bins])
    alike = 0
    for start in range(0, np.count_nonzero(loads), lanes):
        chosen = bins[start : start + lanes]
        groups = [list(map(group, lane)) for lane in chosen]
        if start >= alike:  # micro-batches of about this size share one shape, and so one compilation
            alike = math.ceil(np.count_nonzero(loads >= 0.8 * loads[start]) / lanes) * lanes
            sizes = _packed.sizes_for(model, [list(map(group, lane)) for lane in bins[start:alike]] + fullest)
            keep = "products" if loads[start] <= budget else "inputs"
        sizes = sizes if rowwise else sizes._replace(rows=sizes.rows + -sizes.rows % group_size)
        rows = np.full((lanes, sizes.rows), -1)
        for places, lane in zip(rows, chosen, strict=True):
            flat = [piece.prompt * group_size + g for piece in lane for g in piece.rows]
            places[: len(flat)] = flat
        yield MicroBatch(_packed.pack(groups, sizes, width), rows.reshape(-1), keep)


def _share(items: Sequence[Item], costs: Sequence[int], room: int, fewest: int, multiple: int) -> list[list[Item]]:
    """Shares items evenly among the fewest bins that hold them, fullest first. An oversized one gets its own."""
    order = sorted(range(len(items)), key=lambda i: -costs[i])
    count = max(math.ceil(sum(min(cost, room) for cost in costs) / (room * multiple)) * multiple, fewest)
    while True:
        bins: list[tuple[int, int, list[Any]]] = [(0, i, []) for i in range(count)]
        for i in order:
            load, index, content = bins[0]
            heapq.heapreplace(bins, (load + costs[i], index, [*content, items[i]]))
        if all(load <= room or len(content) == 1 for load, _, content in bins):
            return [content for _, _, content in sorted(bins, reverse=True)]
        count += multiple * max(count // (16 * multiple), 1)
