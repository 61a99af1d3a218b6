"""One model from several that were trained from the same base."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rljax.errors import require, unknown
from rljax.models.decoder import Decoder
from rljax.models.weights import filled, merged, weights_of

METHODS = ("average", "ram")


def merge(
    base: Decoder, trained: Sequence[Decoder], *, method: str = "average", rescale: float = 1.2, least: float = 1e-5
) -> Decoder:
    """The base plus a mix of the trained models' changes to it, in float32 and with adapters merged in.

    Args:
      base: the model that all were trained from.
      trained: models of its architecture.
      method: "average" takes the mean of the changes. "ram" (Yuan et al. 2026, "Behavior Knowledge Merge in Reinforced
        Agentic Models", arXiv:2601.13572) takes each weight's mean over only the models that changed it.
      rescale: under "ram", the most by which a change that one model alone made is multiplied. It is reached by a model
        that shares at least half of its changes with others. 1 is the paper's RAM, and 1.2 its RAM+.
      least: under "ram", the size that a change must exceed to count.
    """
    if method not in METHODS:
        raise unknown("way to merge", method, METHODS)
    rounded = any(model.frozen_dtype != base.frozen_dtype for model in trained)
    require(
        not rounded, "A model's frozen weights were rounded, which would count as changes. Merge its exported adapter."
    )
    require(trained, "There is no trained model to merge.")
    require(rescale >= 1 and least >= 0, f"rescale must be at least 1 and least at least 0, not {rescale} and {least}.")
    result = Decoder(base.architecture, jnp.float32)
    weights = [(model, weights_of(model)) for model in (base, *trained)]
    plain = (weights_of(Decoder(model.architecture, jnp.float32)) for model in (base, *trained))
    shapes = [{name: x.shape for name, x in own.items()} for own in plain]
    for number, own in enumerate(shapes):
        require(own == shapes[0], f"Trained model {number} does not have the weights of the base's architecture.")

    def stacked(name: str) -> jax.Array:  # a weight at a time, since adapters are merged into copies
        return jnp.stack([merged(model, own, name) for model, own in weights])

    scales = None
    if method == "ram":
        shared, unique = np.sum([_counts(stacked(name), least) for name in shapes[0]], 0, dtype=float)
        scales = 1 + (rescale - 1) * (shared / unique.clip(1)).clip(max=1)
    return filled(result, {name: _mixed(stacked(name), scales, least) for name in shapes[0]})


@jax.jit
def _counts(weights: jax.Array, least: float) -> jax.Array:
    """[2, models]: each model's changes that another has too, and those that none has."""
    changed = jnp.abs(weights[1:] - weights[0]) > least
    count = functools.partial(jnp.sum, axis=range(1, changed.ndim), dtype=jnp.float32)
    return jnp.stack([count(changed & (changed.sum(0) > 1)), count(changed & (changed.sum(0) == 1))])


@jax.jit
def _mixed(weights: jax.Array, scales: jax.Array | None, least: float) -> jax.Array:
    changes = weights[1:] - weights[0]
    if scales is None:
        return weights[0] + changes.mean(0)
    changed = jnp.abs(changes) > least
    shares = jnp.where(changed.sum(0) == 1, scales.reshape(-1, *[1] * (changes.ndim - 1)), 1 / changed.sum(0).clip(1))
    return weights[0] + jnp.where(changed, shares * changes, 0.0).sum(0)
