"""Cutting an update into micro-batches of about equal work, on the host."""

import collections
import dataclasses
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.models import packed as packed_lib
from rljax.models.decoder import Decoder
from rljax.policies import _bins
from rljax.types import Rollouts

_token_outputs = jax.jit(packed_lib.token_outputs)


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    packed: packed_lib.Packed
    rows: np.ndarray  # [lanes * rows] each row's place in the flattened [P * G] batch; -1 for none
    keep: str  # what the backward pass keeps of each layer

    def select(self, x: np.ndarray) -> np.ndarray:
        """This micro-batch's rows of a [P, G, ...] array; zeros where there is no row."""
        chosen = x.reshape(-1, *x.shape[2:])[self.rows]
        chosen[self.rows < 0] = 0
        return chosen


def compiler_options(model: Decoder, mesh: Mesh) -> dict[str, str]:
    """For programs over packed tokens. Where it was measured, Eigen's products beat XLA's default by up to a fifth."""
    x86 = mesh.devices.flat[0].platform == "cpu" and platform.machine() == "x86_64"
    measured = x86 and jax.__version__.startswith("0.10.") and not model.architecture.small
    return {"xla_cpu_experimental_ynn_fusion_type": ""} if measured else {}


def micro_batches(
    model: Decoder, rollouts: Rollouts, needed: np.ndarray, mesh: Mesh, budget: int, rowwise: bool, parts: int = 1
) -> Iterator[MicroBatch]:
    """Packs the `needed` rows [P, G], at most `budget` tokens to a lane if they can be cut that finely.

    Unless the loss is `rowwise`, a group stays whole. The rows are those of one of `parts` minibatches.
    """
    prompt_lengths = rollouts.prompt_mask.sum(-1)
    lengths = (rollouts.turn_ids >= 0).sum(-1) * needed
    (group_size, width) = rollouts.tokens.shape[1:]
    lanes = meshes.lanes(mesh)

    tiers = collections.defaultdict(list)
    for p in np.flatnonzero(needed.any(1)).tolist():
        together = [[g] for g in np.flatnonzero(needed[p]).tolist()] if rowwise else [list(range(group_size))]
        units = sorted(((int(lengths[p, rows].sum()), rows) for rows in together), key=lambda unit: -unit[0])
        piece = _bins.Piece(p, int(prompt_lengths[p]), units)
        # Cutting a group into lanes that are mostly its prompt would cost much time and save little memory.
        least = max(piece.least, min(2 * piece.prompt_tokens, piece.tokens))
        tiers[budget * packed_lib.bucket(math.ceil(least / budget))].append(piece)

    for limit, pieces in sorted(tiers.items()):
        shared = _bins.share(pieces, lanes, limit)
        groups = [[group_of(rollouts, piece.prompt, piece.rows, lengths) for piece in lane] for lane in shared]
        with jax.set_mesh(mesh):  # whose kind of device decides the attention kernel
            sizes = packed_lib.sizes_for(model, groups + _fullest(model, rollouts, lanes * parts))
        most = min(sizes.tokens, limit + -limit % 32)
        sizes = sizes._replace(tokens=most, response_tokens=min(sizes.response_tokens, most))
        if model.architecture.small and "context_ids" in rollouts.extras and rollouts.tokens.size <= 1 << 18:
            sizes = sizes._replace(rows=needed.size)  # or it would be compiled again as episodes grow shorter
        sizes = sizes if rowwise else sizes._replace(rows=sizes.rows + -sizes.rows % group_size)
        rows = np.full((len(shared), sizes.rows), -1)
        for places, lane in zip(rows, shared, strict=True):
            flat = [piece.prompt * group_size + g for piece in lane for g in piece.rows]
            places[: len(flat)] = flat
        for i in range(0, len(shared), lanes):
            packed = packed_lib.pack(groups[i : i + lanes], sizes, width)
            yield MicroBatch(packed, rows[i : i + lanes].reshape(-1), "products" if limit == budget else "inputs")


def group_of(rollouts: Rollouts, p: int, rows: Sequence[int], lengths: np.ndarray) -> packed_lib.Group:
    """Some responses to a prompt, of the given `lengths` [P, G]. In an episode, observations get no outputs."""
    places = [(p, g, slice(lengths[p, g])) for g in rows]
    extras = rollouts.extras
    group = packed_lib.Group(rollouts.prompt_tokens[p, rollouts.prompt_mask[p]], [rollouts.tokens[at] for at in places])
    if "context_ids" not in extras:
        return group
    return group._replace(
        cuts=[[0, *(np.flatnonzero(np.diff(extras["context_ids"][at])) + 1).tolist(), at[2].stop] for at in places],
        read=[np.flatnonzero(rollouts.mask[at] | extras["given"][at] | extras["bootstrap"][at]) for at in places],
        allowed=[extras["allowed"][at] for at in places if "allowed" in extras],
    )


def read(
    run: Callable[[packed_lib.Packed], Any],
    model: Decoder,
    rollouts: Rollouts,
    rows: np.ndarray,
    mesh: Mesh,
    budget: int,
) -> dict[str, np.ndarray]:
    """What `run` gives for each token of the chosen `rows` [P, G], as [P, G, T, ...] arrays; zero elsewhere."""
    rows = rows & (rollouts.turn_ids >= 0).any(-1)
    if not rows.any():  # one row runs all the same, to tell the outputs' names and shapes
        rows = (np.arange(rows.size) == 0).reshape(rows.shape)
    with jax.set_mesh(mesh):
        parts = [
            (micro.rows, run(meshes.put(micro.packed, mesh, meshes.LANES)))
            for micro in micro_batches(model, rollouts, rows, mesh, budget, rowwise=True)
        ]
    outputs = {name: np.zeros((rows.size, *x.shape[1:]), np.float32) for name, x in parts[0][1].items()}
    for places, part in meshes.fetch(parts):
        for name, values in part.items():
            outputs[name][places[places >= 0]] = values[places >= 0]
    return {name: x.reshape(*rows.shape, *x.shape[1:]) for name, x in outputs.items()}


def token_outputs(
    model: Decoder, rollouts: Rollouts, mesh: Mesh, budget: int, temperature: float = 1.0
) -> dict[str, np.ndarray]:
    """A model's `logprobs` or `scores` for a batch's valid rows."""
    return read(
        lambda packed: _token_outputs(model, packed, temperature), model, rollouts, rollouts.valid, mesh, budget
    )


def _fullest(model: Decoder, rollouts: Rollouts, shares: int) -> list[list[packed_lib.Group]]:
    """A small model with a small batch always runs at the largest size that it could need, and so is compiled once."""
    full = packed_lib.Group(rollouts.prompt_tokens[0], list(rollouts.tokens[0]))
    each = math.ceil(len(rollouts.tokens) / shares)
    fits = each * (len(full.prompt) + rollouts.tokens[0].size) <= 4096
    return [[full] * each] if model.architecture.small and fits and "context_ids" not in rollouts.extras else []
