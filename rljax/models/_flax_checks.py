"""Tries a user's module on a few rows, and refuses one with which training would be silently wrong."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from rljax.errors import require

if TYPE_CHECKING:
    from rljax.models.flax_model import FlaxModel

_ROWS = 3
_LENGTH = 8
# How far rounding may move a logit, as a share of its size.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 0.05


def example_tokens(vocab_size: int, max_positions: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocab_size, size=(_ROWS, min(_LENGTH, max_positions)), dtype=np.int32)


def check(model: FlaxModel, vocab_size: int) -> None:
    """Checks that the module is deterministic and causal, and that its optional methods agree with its call."""
    name = model.definition.kind.__name__
    model = _without_zero_weights(model)
    tokens = example_tokens(vocab_size, model.architecture.max_positions)
    other_tokens = (tokens + 1) % vocab_size
    half_precision = "f16[" in str(jax.make_jaxpr(_call)(model, tokens))
    tolerance = _HALF_PRECISION_TOLERANCE if half_precision else _TOLERANCE
    logits = np.asarray(_call(model, tokens))
    require(np.isfinite(logits).all(), f"{name} gives logits that are not finite. To rule a token out, give it -1e9.")
    typical_size = 4 * np.median(np.abs(logits))

    def agree(found: jax.Array, part: slice | tuple[slice, slice] = np.s_[:]) -> bool:
        expected = logits[part]
        return np.allclose(np.asarray(found)[part], expected, rtol=tolerance, atol=tolerance * typical_size)

    require(
        agree(_call(_with_other_keys(model), tokens)),
        f"{name} draws random numbers even after eval(), so the sampler and the trainer would disagree.",
    )
    require(
        agree(_call(model, np.concatenate([tokens[:1], other_tokens[1:]])), np.s_[:1]),
        f"The logits of {name} for one row depend on the other rows of the batch. Each row must stand alone.",
    )
    length = tokens.shape[1]
    for kept in range(1, length):
        require(
            agree(_call(model, np.where(np.arange(length) < kept, tokens, other_tokens)), np.s_[:, :kept]),
            f"{name} is not causal: changing later tokens changes earlier logits. Does it lack a causal mask?",
        )
    corner = np.s_[: _ROWS - 1, : length // 2 + 1]
    require(
        agree(_call(model, tokens[corner]), corner),
        f"{name} is not causal: its logits change with the padding on the right, or with the number of rows.",
    )
    if model.has_features:
        require(
            agree(_through_features(model, tokens)),
            f"{name}.logits(features(tokens)) must equal its call, and logits must read one token at a time.",
        )
    if model.has_cache:
        require(
            agree(_through_cache(model, tokens)),
            f"{name}.decode, token after token from init_cache, must agree with its call. Each row of a batch has "
            "its own position.",
        )


def _without_zero_weights(model: FlaxModel) -> FlaxModel:
    """Fills trained weights that are all zero with noise. They would hide a fault until training had moved them."""
    rng = np.random.default_rng(0)
    nonzero = jax.device_get(_any_nonzero(model.weights))
    noise = {
        spec.name: rng.normal(0, 0.1, model.weights[spec.name].shape).astype(spec.dtype)
        for spec in model.definition.specs
        if spec.trained and not nonzero[spec.name]
    }
    return dataclasses.replace(model, weights=model.weights | jax.device_put(noise))


def _with_other_keys(model: FlaxModel) -> FlaxModel:
    keys = {spec.name: model.weights[spec.name] + 1 for spec in model.definition.specs if spec.key_impl}
    return dataclasses.replace(model, weights=model.weights | keys)


@jax.jit
def _any_nonzero(weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return jax.tree.map(jnp.any, weights)


@jax.jit
@jax.default_matmul_precision("highest")
def _call(model: FlaxModel, tokens: jax.Array) -> jax.Array:
    return model.definition.run(model.weights, "__call__", tokens).astype(jnp.float32)


@jax.jit
@jax.default_matmul_precision("highest")
def _through_features(model: FlaxModel, tokens: jax.Array) -> jax.Array:
    features = model.features(tokens)
    return model.logits(jax.lax.collapse(features, 0, 2)).reshape(*tokens.shape, -1)


@jax.jit
@jax.default_matmul_precision("highest")
def _through_cache(model: FlaxModel, tokens: jax.Array) -> jax.Array:
    """The logits [B, T, V] from the module's cache. Row `i` starts `i` steps late, as rows do in the sampler."""
    name = model.definition.kind.__name__
    rows, length = tokens.shape
    row = jnp.arange(rows)
    empty = model.init_cache(rows, length)
    for batch in (rows, rows + 1):  # another axis may have the first size by chance
        shapes = jax.eval_shape(lambda batch=batch: model.init_cache(batch, length))
        require(
            all(leaf.shape[:1] == (batch,) for leaf in jax.tree.leaves(shapes)),
            f"Every array from {name}.init_cache(batch, length) must have the batch as its first axis.",
        )
    found = jax.eval_shape(model.decode, tokens[:, 0], row, empty)
    width = model.architecture.width
    require(
        isinstance(found, tuple)
        and len(found) == 2
        and getattr(found[0], "shape", None) == (rows, width)
        and _shapes(found[1]) == _shapes(empty),
        f"{name}.decode must return {'features' if model.has_features else 'logits'} [B, {width}], and a cache with "
        "the structure, shapes and types of init_cache's.",
    )

    def step(cache: object, time: jax.Array) -> tuple[object, jax.Array]:
        positions = jnp.clip(time - row, 0, length - 1)
        features, new_cache = model.decode(tokens[row, positions], positions, cache)
        return _select_rows(time >= row, new_cache, cache), features

    _, features = jax.lax.scan(step, empty, jnp.arange(length + rows - 1))
    return model.logits(features[row[:, None] + jnp.arange(length), row[:, None]])


def _shapes(tree: object) -> object:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _select_rows(condition: jax.Array, chosen: object, otherwise: object) -> object:
    return jax.tree.map(jax.vmap(jnp.where), jax.tree.map(lambda _: condition, chosen), chosen, otherwise)
