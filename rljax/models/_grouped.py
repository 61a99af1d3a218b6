"""Grouped matrix products: each token goes through the MLPs of the experts that it chose, and through no others.

A *choice* is one token's pick of one expert. Choices are sorted by expert, and none is ever dropped. `by_tiles` cuts
each expert's choices into tiles of equal size, and takes them in rounds. The first round is one batched product of
every expert's first tile with the weights where they lie. Each later round takes the few experts that have the most
left, so its memory does not grow with the number of experts.

The libraries' ragged products do not serve. On a CPU or a GPU, `jax.lax.ragged_dot` multiplies every row by every
expert. With the Hopper kernel of tokamax 0.0.17, gradients on an H200 differ from these by 4%, where rounding to
bfloat16 explains 0.3%.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import EllipsisType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from rljax.models import _quantized
from rljax.models.product import einsum

Gating = Callable[[jax.Array, jax.Array], jax.Array]  # (the gate's output, the up projection's) -> the hidden layer
Carry = TypeVar("Carry")
Picked = jax.Array | EllipsisType  # the indices of some of a device's experts, or all of them


class Projection(NamedTuple):
    """One matrix of every expert."""

    weight: jax.Array  # [experts, out, in]
    steps: jax.Array | None  # the scales of a quantised weight
    bias: jax.Array | None  # [experts, out]

    def matrices(self, dtype: jnp.dtype) -> jax.Array:
        """The weight, widened or rounded to `dtype`."""
        if self.steps is None:
            return self.weight.astype(dtype)
        return _quantized.dequantize(self.weight, self.steps).astype(dtype)


class MLPs(NamedTuple):
    """The weights of the experts on one device."""

    gate: Projection
    up: Projection
    down: Projection


@dataclasses.dataclass(frozen=True)
class Rounds:
    """How `by_tiles` divides its work."""

    tile: int  # the choices in a tile
    at_once: int  # the experts of a device that a later round takes
    in_place: bool  # whether there is a first round, which takes them all
    axis: str | None = None  # the mesh axis that experts are split over. Tiles travel along it to their experts.
    lanes: tuple[str, ...] = ()  # the mesh axes whose devices must all run the same rounds, since they communicate


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def by_tiles(
    rounds: Rounds, gating: Gating, mlps: MLPs, x: jax.Array, shares: jax.Array, chosen: jax.Array
) -> jax.Array:
    """For each token of `x` [N, W], the outputs of its `chosen` experts [N, k], weighted by `shares` [N, k] and added.

    The number of rounds depends on the routing, so the backward pass is a loop of its own. It computes each round
    again, and so stores only the inputs.
    """

    def run(outputs: jax.Array, experts: Picked, choices: jax.Array) -> jax.Array:
        tiles = _read(x, choices // chosen.shape[1])
        y = _run_tiles(rounds, gating, _pick(mlps, experts), tiles, _read(shares.reshape(-1), choices))
        return _write(outputs, choices, y)

    outputs = _each_round(rounds, chosen, len(mlps.gate.weight), run, jnp.zeros((chosen.size, x.shape[1]), x.dtype))
    return _sum_by_token(outputs, len(x))


class _Stored(NamedTuple):
    """The inputs of `by_tiles`. Each weight is in one of the first two, and None in the other."""

    trained: MLPs
    frozen: MLPs
    x: jax.Array
    shares: jax.Array
    chosen: jax.Array


def _forward(rounds: Rounds, gating: Gating, mlps: MLPs, *inputs: CustomVJPPrimal) -> tuple[jax.Array, _Stored]:
    trained = jax.tree.map(lambda leaf: leaf.value if leaf.perturbed else None, mlps)
    frozen = jax.tree.map(lambda leaf: None if leaf.perturbed else leaf.value, mlps)
    x, shares, chosen = (each.value for each in inputs)
    y = by_tiles(rounds, gating, _joined(trained, frozen), x, shares, chosen)
    return y, _Stored(trained, frozen, x, shares, chosen)


_Gradients = tuple[MLPs, jax.Array, jax.Array]  # of the trained weights, and of each choice's input and share


def _backward(
    rounds: Rounds, gating: Gating, stored: _Stored, d_y: jax.Array | SymbolicZero
) -> tuple[MLPs | jax.Array | None, ...]:
    if isinstance(d_y, SymbolicZero):
        return None, None, None, None
    trained, frozen, x, shares, chosen = stored

    def run(gradients: _Gradients, experts: Picked, choices: jax.Array) -> _Gradients:
        def outputs(own: MLPs, tiles: jax.Array, tile_shares: jax.Array) -> jax.Array:
            return _run_tiles(rounds, gating, _joined(own, _pick(frozen, experts)), tiles, tile_shares)

        tokens = choices // chosen.shape[1]
        _, backward = jax.vjp(outputs, _pick(trained, experts), _read(x, tokens), _read(shares.reshape(-1), choices))
        d_own, d_tiles, d_tile_shares = backward(_read(d_y, tokens))
        d_trained, d_rows, d_shares = gradients
        d_trained = jax.tree.map(lambda total, d: total.at[experts].add(d, unique_indices=True), d_trained, d_own)
        return d_trained, _write(d_rows, choices, d_tiles), _write(d_shares, choices, d_tile_shares)

    zeros = (
        jax.tree.map(jnp.zeros_like, trained),
        jnp.zeros((chosen.size, x.shape[1]), x.dtype),
        jnp.zeros(chosen.size, shares.dtype),
    )
    count = len(_joined(trained, frozen).gate.weight)
    d_trained, d_rows, d_shares = _each_round(rounds, chosen, count, run, zeros)
    return d_trained, _sum_by_token(d_rows, len(x)), d_shares.reshape(shares.shape), None


by_tiles.defvjp(_forward, _backward, symbolic_zeros=True)


def _each_round(
    rounds: Rounds, chosen: jax.Array, count: int, run: Callable[[Carry, Picked, jax.Array], Carry], carry: Carry
) -> Carry:
    """Calls `run(carry, experts, choices)` for each round, where every device has `count` experts.

    `experts` are those of this device that the round takes. `choices` [devices, experts, tile] are this lane's tiles
    for the experts that each device takes, as indices into the flattened `chosen`. One beyond its end is padding.
    """
    devices = jax.lax.axis_size(rounds.axis) if rounds.axis else 1
    device = jax.lax.axis_index(rounds.axis) if rounds.axis else 0
    order = jnp.argsort(chosen.reshape(-1), stable=True)
    loads = jnp.bincount(chosen.reshape(-1), length=devices * count)
    ends = loads.cumsum()
    longest = jax.lax.pmax(loads, rounds.lanes) if rounds.lanes else loads

    def tiles(experts: jax.Array, done: jax.Array) -> jax.Array:
        ranks = (ends - loads + done)[experts][..., None] + jnp.arange(rounds.tile)
        padding = chosen.size + jnp.arange(ranks.size).reshape(ranks.shape)
        return jnp.where(ranks < ends[experts][..., None], _read(order, ranks), padding)

    def later_round(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        done, carry = state
        _, on_device = jax.lax.top_k((longest - done).reshape(devices, count), rounds.at_once)
        experts = on_device + count * jnp.arange(devices)[:, None]
        carry = run(carry, on_device[device], tiles(experts, done))
        return done.at[experts].add(rounds.tile, unique_indices=True), carry

    done = jnp.zeros_like(loads)  # how many of each expert's choices have had their turn
    if rounds.in_place:
        carry = run(carry, ..., tiles(jnp.arange(devices * count).reshape(devices, count), done))
        done += rounds.tile
    return jax.lax.while_loop(lambda state: (state[0] < longest).any(), later_round, (done, carry))[1]


def _run_tiles(rounds: Rounds, gating: Gating, mlps: MLPs, tiles: jax.Array, shares: jax.Array) -> jax.Array:
    """Sends tiles [devices, experts, tile, W] through their experts, and weights the outputs by `shares`."""

    def exchanged(tiles: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(tiles, rounds.axis, 0, 0) if rounds.axis else tiles

    def product(rows: jax.Array, projection: Projection) -> jax.Array:
        y = einsum("eti,eoi->eto", rows, projection.matrices(rows.dtype))
        if projection.bias is not None:
            y += projection.bias[:, None].astype(y.dtype)
        return y

    rows = jax.lax.collapse(exchanged(tiles).swapaxes(0, 1), 1, 3)  # [experts, every lane's tile, W]
    outputs = product(gating(product(rows, mlps.gate), product(rows, mlps.up)), mlps.down)
    outputs = exchanged(outputs.reshape(len(rows), len(tiles), rounds.tile, -1).swapaxes(0, 1))
    return (outputs * shares[..., None]).astype(tiles.dtype)


def _pick(mlps: MLPs, experts: Picked) -> MLPs:
    return jax.tree.map(lambda leaf: leaf[experts], mlps)


def _joined(trained: MLPs, frozen: MLPs) -> MLPs:
    return jax.tree.map(lambda one, other: other if one is None else one, trained, frozen, is_leaf=lambda x: x is None)


def _read(rows: jax.Array, index: jax.Array) -> jax.Array:
    return rows.at[index].get(mode="fill", fill_value=0)


def _write(rows: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    return rows.at[index].set(values, mode="drop", unique_indices=True)


def _sum_by_token(rows: jax.Array, tokens: int) -> jax.Array:
    """Adds up a row for each choice, in an order that does not depend on the rounds."""
    return rows.reshape(tokens, -1, rows.shape[1]).sum(1, dtype=jnp.float32).astype(rows.dtype)
