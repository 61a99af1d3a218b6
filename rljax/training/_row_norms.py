"""The norm of each response's own gradient. The shared backward pass sums those away, so here each row runs alone."""

import functools
import math

import chex
import jax
import numpy as np
import optax
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.models.packed import bucket
from rljax.models.weights import Weights
from rljax.policies.protocol import Constants, Policy
from rljax.types import Rollouts


def row_norms(
    policy: Policy, params: Weights, constants: Constants, batch: Rollouts, mesh: Mesh, budget: int
) -> np.ndarray:
    """[P, G]: the norm of the gradient of a response's summed log-probabilities; zero where it is not valid."""
    norms = np.zeros(batch.valid.shape, np.float32)
    places = [(prompt, row) for prompt, row in np.argwhere(batch.valid).tolist()]
    if not places:
        return norms
    count = _rows_at_once(params, batch, mesh, budget)
    axis = meshes.spec(mesh, [count], [meshes.LANES])[0]
    for index, inputs in enumerate(policy.lone_rows(batch, places, count)):
        chosen = places[index * count : (index + 1) * count]
        at = tuple(np.transpose(chosen))
        masks = np.pad(batch.mask[at], [(0, count - len(chosen)), (0, 0)])
        with jax.set_mesh(mesh):
            found = _norms(policy, params, constants, *meshes.put((inputs, masks), mesh, axis))
        norms[at] = meshes.fetch(found)[: len(chosen)]
    return norms


def _rows_at_once(params: Weights, batch: Rollouts, mesh: Mesh, budget: int) -> int:
    """As many rows as there is room for the gradients of. A large model takes one at a time."""
    lanes = meshes.lanes(mesh)
    length = bucket(batch.prompt_tokens.shape[-1] + batch.tokens.shape[-1], 2, 4)
    gradient_bytes = sum(weight.nbytes for weight in params.values()) / mesh.shape["tp"]
    gradients = int(meshes.memory(mesh.devices.flat[0]) / 8 // gradient_bytes)
    each_lane = min(gradients, max(budget // length, 1), math.ceil(batch.valid.size / lanes))
    return max(each_lane * lanes, 1)


@functools.partial(jax.jit, static_argnames="policy")
def _norms(
    policy: Policy, params: Weights, constants: Constants, inputs: chex.ArrayTree, masks: jax.Array
) -> jax.Array:
    def total(params: Weights, row: chex.ArrayTree, mask: jax.Array) -> jax.Array:
        lane = jax.tree.map(lambda array: array[None], row)
        return policy.forward(params, constants, lane, {}, (), "inputs")["logprobs"].sum(where=mask)

    return jax.vmap(lambda row, mask: optax.tree.norm(jax.grad(total)(params, row, mask)))(inputs, masks)
