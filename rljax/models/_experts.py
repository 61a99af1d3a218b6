"""A mixture of experts, in which a token is multiplied only by the experts that it is routed to.

The tokens of a lane (one shard of the batch) are sorted by expert and cut into tiles of equal size, each of which
belongs to one expert. No token is ever dropped. Only the last tile of each expert is padded, so the work is at most
twice the least possible, however many experts there are.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from rljax import mesh
from rljax.models._layers import Linear, Shape, float32_vector, normalised, param
from rljax.models.architecture import Architecture, Mixture
from rljax.models.blocked import take
from rljax.models.product import einsum, project


class Experts(nnx.Module):
    """A router and its experts. Each expert is sharded as a plain MLP is, so tokens never leave their lane."""

    def __init__(self, lead: Shape, architecture: Architecture, mixture: Mixture):
        width = architecture.width
        per_expert = (*lead, mixture.count)
        self.mixture = mixture
        self.eps = architecture.norm_eps
        self.router = param(lead, (mixture.count, width), (None, None), stored=jnp.float32)
        self.router_norm = float32_vector(lead, width, 1.0) if mixture.scaled else nnx.data(None)
        self.expert_scale = float32_vector(lead, mixture.count, 1.0) if mixture.scaled else nnx.data(None)
        if mixture.biased:
            self.router_bias = float32_vector(lead, mixture.count, 0.0)
        self.gate = Linear(per_expert, (mixture.width, width), ("tp", "fsdp"), mixture.biased)
        self.up = Linear(per_expert, (mixture.width, width), ("tp", "fsdp"), mixture.biased)
        self.down = Linear(per_expert, (width, mixture.width), ("fsdp", "tp"), mixture.biased)

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the routing weights and the indices of each token's top-k experts, both [..., k].

        It computes in float32, since rounding would flip near ties.
        """
        mixture = self.mixture
        x = x.astype(jnp.float32)
        if mixture.scaled:
            x = normalised(x, self.eps) * self.router_norm[...] * x.shape[-1] ** -0.5
        logits = project(x, self.router[...])
        if mixture.biased:
            logits += self.router_bias[...]
        weights, chosen = jax.lax.top_k(jax.nn.softmax(logits), mixture.chosen)
        if mixture.normalised:
            weights = weights / weights.sum(-1, keepdims=True)
        if mixture.scaled:
            weights = weights * self.expert_scale[...][chosen]
        return weights, chosen

    def __call__(
        self, x: jax.Array, router_input: jax.Array, activation: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """Applies the experts to `x` [B, T, W]. The router reads `router_input`, which has the same shape."""
        devices = jax.sharding.get_abstract_mesh()
        lanes = 1 if devices.empty else math.gcd(mesh.lanes(devices), len(x))
        weights, chosen = self.route(router_input.reshape(lanes, -1, x.shape[-1]))
        tiling = jax.vmap(lambda chosen: _tile(chosen, self.mixture.count))(chosen)

        def apply(linear: Linear, tiles: jax.Array, axes: tuple[str | None, ...]) -> jax.Array:
            """Multiplies each tile by its own expert's matrix."""
            matrices = mesh.constrain(linear.matrix(tiling.experts).astype(x.dtype), mesh.LANES, None, *axes)
            y = einsum("dnti,dnoi->dnto", tiles, matrices)
            if linear.bias is not None:
                y += linear.bias[...][tiling.experts][:, :, None].astype(y.dtype)
            return y

        tiles = take(x.reshape(lanes, -1, x.shape[-1]), tiling.tokens)
        gate = apply(self.gate, tiles, ("tp", None))
        up = apply(self.up, tiles, ("tp", None))
        hidden = _clamped_swiglu(gate, up, *self.mixture.clamp) if self.mixture.clamp else activation(gate) * up
        tiled_outputs = apply(self.down, hidden, (None, "tp"))
        outputs = take(jax.lax.collapse(tiled_outputs, 1, 3), tiling.slots)  # [lanes, tokens, k, W]
        return (outputs * weights[..., None]).sum(-2).astype(x.dtype).reshape(x.shape)


def _clamped_swiglu(gate: jax.Array, up: jax.Array, limit: float, slope: float) -> jax.Array:
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)


class _Tiling(NamedTuple):
    """How the N tokens of a lane are laid out in tiles."""

    experts: jax.Array  # [tiles] the expert that each tile belongs to
    tokens: jax.Array  # [tiles, tile size] the token in each slot, or N in an empty one
    slots: jax.Array  # [N, k] the slot of each of a token's choices, counted through all tiles


def _tile(chosen: jax.Array, expert_count: int) -> _Tiling:
    """Sorts tokens into tiles by their chosen experts [N, k]."""
    choices = chosen.reshape(-1)
    tile_size = math.ceil(chosen.size / expert_count)
    most_padding = min(expert_count, chosen.size) * (tile_size - 1)
    tile_count = (chosen.size + most_padding) // tile_size

    loads = jnp.bincount(choices, length=expert_count)
    padding = -loads % tile_size  # fills up each expert's last tile
    order = jnp.argsort(choices, stable=True)
    # A choice's slot is its rank, plus the padding of all earlier experts.
    sorted_slots = jnp.arange(chosen.size) + (padding.cumsum() - padding)[choices[order]]

    slots = jnp.zeros_like(choices).at[order].set(sorted_slots, unique_indices=True)
    tokens = jnp.full(tile_count * tile_size, len(chosen))
    tokens = tokens.at[sorted_slots].set(order // chosen.shape[1], unique_indices=True)
    experts = jnp.zeros(tile_count, int).at[slots // tile_size].set(choices)
    return _Tiling(experts, tokens.reshape(tile_count, tile_size), slots.reshape(chosen.shape))
