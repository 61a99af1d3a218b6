"""A mixture of experts: its weights, its router, and how its work is split over the mesh.

Experts are dealt out over `fsdp`, and tokens travel to them (expert parallelism). Each expert's hidden layer is split
over `tp`. Where `fsdp` does not divide the number of experts, each is split along the model's width instead, as a plain
MLP is, and every device gathers them. `_grouped.py` has the products.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from rljax import cards, mesh
from rljax.models import _grouped
from rljax.models._grouped import MLPs, Projection, Rounds
from rljax.models._layers import Linear, Shape, float32_vector, normalised, param
from rljax.models.architecture import Architecture, Mixture
from rljax.models.product import is_steady, project

_ROUND_BYTES = 48 << 20  # for the weights of one round's experts
_MOST_AT_ONCE = 8  # with more, a few busy experts would leave most of a round empty
_LEAST_ROWS = 16  # an accelerator multiplies fewer no faster
_SMALL = 1 << 14  # an expert with fewer weights is not worth compiling a first round for


class Experts(nnx.Module):
    """A router and its experts."""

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
        for linear in (self.gate, self.up, self.down):
            # Of two dimensions that name an axis, the first that it divides is split.
            axes = (*linear.weight.axes[:-3], "fsdp", *linear.weight.axes[-2:])
            linear.weight = param((), linear.weight.shape, axes)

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
        mixture = self.mixture
        tokens = x.reshape(-1, x.shape[-1])
        shares, chosen = self.route(router_input.reshape(tokens.shape))
        mlps = MLPs(_arrays(self.gate), _arrays(self.up), _arrays(self.down))

        def gating(gate: jax.Array, up: jax.Array) -> jax.Array:
            return _clamped_swiglu(gate, up, *mixture.clamp) if mixture.clamp else activation(gate) * up

        devices = jax.sharding.get_abstract_mesh()
        if devices.empty or devices.size == 1:
            return _on_one_device(gating, None, mlps, tokens, shares, chosen).reshape(x.shape)
        return _on_mesh(gating, mlps, tokens, shares, chosen).reshape(x.shape)


def _clamped_swiglu(gate: jax.Array, up: jax.Array, limit: float, slope: float) -> jax.Array:
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(slope * gate) * (jnp.clip(up, -limit, limit) + 1)


def _arrays(linear: Linear) -> Projection:
    steps = None if linear.steps is None else linear.steps[...]
    bias = None if linear.bias is None else linear.bias[...]
    return Projection(linear.weight[...], steps, bias)


def _on_mesh(gating: _grouped.Gating, mlps: MLPs, x: jax.Array, shares: jax.Array, chosen: jax.Array) -> jax.Array:
    """Hands each device its lane's tokens and its own part of the experts."""
    devices = jax.sharding.get_abstract_mesh()
    fsdp = devices.shape["fsdp"]
    by_expert = "fsdp" if fsdp > 1 and len(mlps.gate.weight) % fsdp == 0 else None
    by_width = "tp" if mlps.down.weight.shape[-1] % devices.shape["tp"] == 0 else None
    if by_width:
        mlps = mlps._replace(down=_divisible(mlps.down, devices.shape["tp"]))

    def run(mlps: MLPs, x: jax.Array, shares: jax.Array, chosen: jax.Array) -> jax.Array:
        return _on_one_device(gating, by_expert, mlps, x, shares, chosen)[None]

    by_output = jax.P(by_expert, by_width)
    by_input = jax.P(by_expert, None, by_width)
    down = Projection._make([by_input, by_input, jax.P(by_expert)])
    by_lane = jax.P(mesh.LANES)
    in_specs = (MLPs._make([by_output, by_output, down]), by_lane, by_lane, by_lane)
    on_each_device = jax.shard_map(run, in_specs=in_specs, out_specs=jax.P(by_width, mesh.LANES), check_vma=False)
    padding = ((0, -len(x) % mesh.lanes(devices)), (0, 0))
    parts = on_each_device(mlps, jnp.pad(x, padding), jnp.pad(shares, padding), jnp.pad(chosen, padding))
    return parts.sum(0)[: len(x)]


def _divisible(down: Projection, parts: int) -> Projection:
    """The same down projection, in a form whose inputs can be cut into `parts`, the outputs of which add up."""
    if down.steps is not None:  # a group of inputs that straddles two parts gives its step to both
        down = down._replace(steps=jnp.repeat(down.steps, parts // math.gcd(parts, down.steps.shape[-1]), axis=-1))
    if down.bias is not None:
        down = down._replace(bias=down.bias / parts)
    return down


def _on_one_device(
    gating: _grouped.Gating, axis: str | None, mlps: MLPs, x: jax.Array, shares: jax.Array, chosen: jax.Array
) -> jax.Array:
    """One device's work. `axis` is the mesh axis that the experts are split over, if any."""
    return _grouped.by_tiles(_rounds(mlps, x, chosen, axis), gating, mlps, x, shares, chosen)


def _rounds(mlps: MLPs, x: jax.Array, chosen: jax.Array, axis: str | None) -> Rounds:
    """Plans the rounds. A tile has an expert's mean load, so padding at most doubles the rows."""
    devices = jax.lax.axis_size(axis) if axis else 1
    count, hidden, _ = mlps.gate.weight.shape
    expert_size = 3 * hidden * x.shape[1]
    card = cards.current()
    on_cpu = mesh.platform() == "cpu"
    # Without bfloat16 in hardware, the compiler widens whatever it multiplies.
    widened = x.dtype != jnp.float32 and (on_cpu or (card is not None and not card.bfloat16))

    tile = math.ceil(chosen.size / (count * devices))
    at_once = 1
    if not on_cpu:  # where each round costs a wait for the host
        tile = max(tile, _LEAST_ROWS // devices)
        room = max(_ROUND_BYTES, chosen.size * x.shape[1] * x.dtype.itemsize)
        itemsize = 4 if widened else x.dtype.itemsize
        at_once = max(min(room // (expert_size * itemsize), _MOST_AT_ONCE, count), 1)

    usable = mlps.gate.weight.dtype == mlps.down.weight.dtype == x.dtype and not widened
    most_are_chosen = 2 * chosen.size * devices >= count
    # The first round may round otherwise than the rest, and other rows decide which round a choice is in.
    in_place = usable and most_are_chosen and expert_size >= _SMALL and not is_steady()
    return Rounds(tile, at_once, in_place, axis, mesh.LANES if axis else ())
