"""The norm of each response's own gradient. The shared backward pass sums those away, so here each row runs alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.models import Decoder
from rljax.models.packed import Packed, Sizes, bucket, pack, with_chunks
from rljax.models.weights import Weights
from rljax.policies.packing import group_of
from rljax.types import Rollouts

_SHORT = 16  # tokens in a block, where a row has several contexts


class RowNorms:
    """`outputs(params, frozen, packed, names, keep)` gives the model's log-probabilities."""

    def __init__(self, outputs: Callable[..., Any], model: Decoder, mesh: Mesh, budget: int):
        self.outputs = outputs
        self.model = model
        self.mesh = mesh
        self.budget = budget

    def __call__(self, params: Weights, frozen: Weights, rollouts: Rollouts) -> np.ndarray:
        """[P, G]: the norm of the gradient of a response's summed log-probabilities; zero where it is not valid."""
        lengths = (rollouts.turn_ids >= 0).sum(-1)
        width = rollouts.tokens.shape[-1]
        length = bucket(rollouts.prompt_tokens.shape[-1] + width, 2, 4)
        sizes = Sizes(length, width, 1, 1, length, length)
        if contexts := rollouts.extras.get("context_ids", np.zeros(1, int)).max():
            blocks = bucket(int(contexts) + length // _SHORT + 3)
            sizes = sizes._replace(blocks=blocks, block_length=_SHORT, context=max(length, 2 * _SHORT))
        places = list(zip(*np.nonzero(rollouts.valid), strict=True))
        every = [[group_of(rollouts, p, [g], lengths)] for p, g in places]
        sizes = with_chunks(sizes, self.model, every) if every else sizes
        count = self._at_once(params, length, rollouts.valid.size)
        norms = np.zeros(rollouts.valid.shape, np.float32)
        for start in range(0, len(places), count):
            chosen = places[start : start + count]
            lanes = every[start : start + count]
            index = tuple(np.transpose(chosen))
            masks = np.pad(rollouts.mask[index], [(0, count - len(chosen)), (0, 0)])
            packed = pack(lanes + [[]] * (count - len(chosen)), sizes, width)
            axis = meshes.spec(self.mesh, [count], [meshes.LANES])[0]
            with jax.set_mesh(self.mesh):
                found = self._norms(params, frozen, *meshes.put((packed, masks), self.mesh, axis))
            norms[index] = meshes.fetch(found)[: len(chosen)]
        return norms

    def _at_once(self, params: Weights, length: int, rows: int) -> int:
        """As many rows as there is room for the gradients of. A large model takes one at a time."""
        lanes = meshes.lanes(self.mesh)
        size = sum(x.nbytes for x in params.values()) / self.mesh.shape["tp"]
        each = int(min(meshes.memory(self.mesh.devices.flat[0]) / 8 // size, max(self.budget // length, 1)))
        return max(min(each, -(-rows // lanes)) * lanes, 1)

    @functools.partial(jax.jit, static_argnums=0)
    def _norms(self, params: Weights, frozen: Weights, packed: Packed, masks: jax.Array) -> jax.Array:
        def total(params: Weights, row: Packed, mask: jax.Array) -> jax.Array:
            lane = jax.tree.map(lambda x: x[None], row)
            return self.outputs(params, frozen, lane, (), "inputs")["logprobs"].sum(where=mask)

        return jax.vmap(lambda *row: optax.tree.norm(jax.grad(total)(params, *row)))(packed, masks)
