"""A mixture of experts, in which a token is multiplied only by those that it is routed to.

A lane's tokens are sorted by expert and cut into tiles, each of one expert. No token is ever dropped. The last tile of
each expert is part empty, so the work is at most twice the least possible, however many experts there are.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from rljax import mesh
from rljax.models._layers import Linear, Shape, exact, normalised, param
from rljax.models.architecture import Architecture, Mixture
from rljax.models.blocked import take
from rljax.models.product import einsum, project


class Experts(nnx.Module):
    """Every expert is split over the mesh as a plain MLP is, so tokens stay on their lane."""

    def __init__(self, lead: Shape, architecture: Architecture, mixture: Mixture):
        width = architecture.width
        each = (*lead, mixture.count)
        self.mixture = mixture
        self.eps = architecture.norm_eps
        self.router = param(lead, (mixture.count, width), (None, None), stored=jnp.float32)
        self.router_norm = exact(lead, width, 1.0) if mixture.scaled else nnx.data(None)
        self.expert_scale = exact(lead, mixture.count, 1.0) if mixture.scaled else nnx.data(None)
        if mixture.biased:
            self.router_bias = exact(lead, mixture.count, 0.0)
        self.gate = Linear(each, (mixture.width, width), ("tp", "fsdp"), mixture.biased)
        self.up = Linear(each, (mixture.width, width), ("tp", "fsdp"), mixture.biased)
        self.down = Linear(each, (width, mixture.width), ("fsdp", "tp"), mixture.biased)

    def route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The shares and the numbers [..., chosen] of each token's experts. In float32, since rounding flips ties."""
        m = self.mixture
        x = x.astype(jnp.float32)
        if m.scaled:
            x = normalised(x, self.eps) * self.router_norm[...] * x.shape[-1] ** -0.5
        logits = project(x, self.router[...])
        if m.biased:
            logits += self.router_bias[...]
        shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), m.chosen)
        shares = shares / shares.sum(-1, keepdims=True) if m.normalised else shares
        return shares * self.expert_scale[...][chosen] if m.scaled else shares, chosen

    def __call__(self, x: jax.Array, routed: jax.Array, activation: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """The output for `x` [B, T, W]. The router reads `routed`, of the same shape."""
        devices = jax.sharding.get_abstract_mesh()
        lanes = 1 if devices.empty else math.gcd(mesh.lanes(devices), len(x))
        shares, chosen = self.route(routed.reshape(lanes, -1, x.shape[-1]))
        owners, sources, places = jax.vmap(lambda chosen: _tiles(chosen, self.mixture.count))(chosen)

        def product(linear: Linear, tiles: jax.Array, axes: tuple[str | None, ...]) -> jax.Array:
            matrices = mesh.constrain(linear.matrix(owners).astype(x.dtype), mesh.LANES, None, *axes)
            y = einsum("dnti,dnoi->dnto", tiles, matrices)
            if linear.bias is not None:
                y += linear.bias[...][owners][:, :, None].astype(y.dtype)
            return y

        tiles = take(x.reshape(lanes, -1, x.shape[-1]), sources)
        gate, up = (product(linear, tiles, ("tp", None)) for linear in (self.gate, self.up))
        inner = _clamped_swiglu(gate, up, *self.mixture.clamp) if self.mixture.clamp else activation(gate) * up
        outputs = take(jax.lax.collapse(product(self.down, inner, (None, "tp")), 1, 3), places)
        return (outputs * shares[..., None]).sum(-2).astype(x.dtype).reshape(x.shape)


def _clamped_swiglu(gate: jax.Array, up: jax.Array, limit: float, slope: float) -> jax.Array:
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)


def _tiles(chosen: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For experts [N, k]: each tile's expert, its tokens [tiles, size] (N for none), and where each choice lies."""
    flat = chosen.reshape(-1)
    size = math.ceil(chosen.size / count)
    tiles = (chosen.size + min(count, chosen.size) * (size - 1)) // size
    loads = jnp.bincount(flat, length=count)
    gaps = -loads % size
    order = jnp.argsort(flat, stable=True)
    sorted_places = jnp.arange(chosen.size) + (gaps.cumsum() - gaps)[flat[order]]
    places = jnp.zeros_like(flat).at[order].set(sorted_places, unique_indices=True)
    sources = jnp.full(tiles * size, len(chosen)).at[sorted_places].set(order // chosen.shape[1], unique_indices=True)
    owners = jnp.zeros(tiles, int).at[places // size].set(flat)
    return owners, sources.reshape(tiles, size), places.reshape(chosen.shape)
