"""A loss as a sum of terms, each with weights that are made once for a whole update."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import Stage, bind, function_name
from rljax.errors import require

Arrays = dict[str, Any]  # by the names that stages ask for: NumPy arrays on the host, and JAX's in a program


def term(
    fn: Callable[..., object],
    *,
    coef: float | Callable[..., jax.typing.ArrayLike] | ConfigDict = 1.0,
    weights: Callable[..., jax.Array] | ConfigDict = losses.token_mean,
    rowwise: bool = False,
    pairwise: bool = False,
    **settings: object,
) -> ConfigDict:
    """Returns the config node of one term of a loss. The term adds `coef * sum(weights * fn(...))` to the loss.

    Args:
      fn: takes the arrays of a micro-batch of p prompts by name, each [p, G, ...]. It returns a loss of shape [p, G,
        T], [p, G] or [p]. It may instead return a pair: the loss, and a dict of metrics with such shapes. Each metric's
        mean under `weights` is logged as `loss/TERM/NAME`.
      coef: a number, or a function of `step`. A term whose coefficient is the number 0 is not computed.
      weights: a stage that returns each token's weight [P, G, T] for a whole update, and so decides how the loss is
        averaged. The weights are summed down to the loss's shape.
      rowwise: true if a response's loss does not depend on the other responses of its group. The trainer may then split
        a group between micro-batches, or skip some of its responses.
      pairwise: true if `fn` takes [..., 2, T] arrays, with the preferred response first, and returns [...]. A group's
        loss is then the mean over its pairs in `beats`, and `weights` should be `losses.pair_mean`.
      **settings: values for the keyword-only parameters of `fn`.
    """
    result = bind(fn, **settings)
    for name in ("coef", "weights", "rowwise", "pairwise"):
        require(name not in result, f"{function_name(fn)} may not have a setting named {name!r}.")
    result.coef = float(coef) if isinstance(coef, int | float) else coef
    result.weights = weights if isinstance(weights, ConfigDict) else bind(weights)
    result.rowwise = rowwise
    result.pairwise = pairwise
    return result


@dataclasses.dataclass(frozen=True)
class Term:
    """What `term` describes, ready to run."""

    name: str
    loss: Stage
    weights: Stage
    coef: float | Stage
    rowwise: bool
    pairwise: bool

    @classmethod
    def of(cls, name: str, node: ConfigDict | Callable[..., object]) -> "Term":
        if not isinstance(node, ConfigDict):
            node = term(node)
        coef = node.coef if isinstance(node.coef, int | float) else Stage.of(node.coef)
        rowwise = node.rowwise and not node.pairwise
        return cls(name, Stage.of(node), Stage.of(node.weights), coef, rowwise, node.pairwise)

    @property
    def zero_without(self) -> str | None:
        """The array whose zeros make a row's loss and gradient zero, if the loss says that it has one."""
        return self.loss.inputs.get(getattr(self.loss.fn, "zero_without", ""))

    def __call__(self, arrays: Arrays) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The loss before its weights, and its metrics."""
        if not self.pairwise:
            return _with_metrics(self.loss, arrays)
        preferred = arrays["beats"]
        first, second = np.triu_indices(preferred.shape[-1], 1)
        forward = preferred[:, first, second]
        is_pair = forward | preferred[:, second, first]
        rows = jnp.stack([jnp.where(forward, first, second), jnp.where(forward, second, first)], -1)
        paired = {}
        for name in self.loss.needs:
            by_row = name != "head" and arrays[name].ndim > 1
            paired[name] = arrays[name][np.arange(len(rows))[:, None, None], rows] if by_row else arrays[name]

        def mean_over_pairs(values: jax.Array) -> jax.Array:
            return jnp.where(is_pair, values, 0.0).sum(-1) / jnp.maximum(is_pair.sum(-1), 1)

        return jax.tree.map(mean_over_pairs, _with_metrics(self.loss, paired))


class Shares(NamedTuple):
    """One micro-batch's part of each sum over an update."""

    total: jax.Array
    terms: dict[str, jax.Array]  # each before its coefficient
    metrics: dict[str, tuple[jax.Array, jax.Array]]  # by "TERM/NAME": the weighted sum, and the sum of the weights


@dataclasses.dataclass(frozen=True)
class Loss:
    """The sum of some terms. Their weights are fixed first, so the gradient does not depend on the micro-batches."""

    terms: tuple[Term, ...]

    @property
    def needs(self) -> set[str]:
        """The arrays that the terms' losses read."""
        needs = {name for term in self.terms for name in term.loss.needs}
        if any(term.pairwise for term in self.terms):
            needs.add("beats")
        return needs

    @property
    def rowwise(self) -> bool:
        """Whether groups may be split."""
        return all(term.rowwise for term in self.terms)

    def weigh(self, arrays: Arrays) -> tuple[Arrays, jax.Array]:
        """Each term's weights [P, G, T] for one update, and the rows [P, G] that the model must run."""
        weights = {}
        needed = jnp.zeros(arrays["valid"].shape, bool)
        for term in self.terms:
            weight = term.weights(arrays)
            require(weight.shape == arrays["mask"].shape, f"The weights of the term {term.name!r} must be [P, G, T].")
            weights[term.name] = jnp.where(arrays["mask"], weight, 0.0)
            rows = _any_in_row(weights[term.name])
            if term.zero_without in arrays:
                rows &= _any_in_row(arrays[term.zero_without])
            if not term.rowwise:
                rows = rows.any(1, keepdims=True) & arrays["mask"].any(-1)
            needed |= rows
        return weights, needed

    def __call__(self, arrays: Arrays, weights: Arrays) -> Shares:
        total = jnp.float32(0)
        terms = {}
        metrics = {}
        for term in self.terms:
            loss, own_metrics = term(arrays)
            weight = weights[term.name]
            terms[term.name] = _weighted_sum(term.loss, loss, weight)
            coef = term.coef(arrays) if isinstance(term.coef, Stage) else term.coef
            total += coef * terms[term.name]
            if term.zero_without in arrays:  # such rows may have been skipped, which must not change a metric
                weight = weight * _any_in_row(arrays[term.zero_without])[..., None]
            for name, metric in own_metrics.items():
                metrics[f"{term.name}/{name}"] = _weighted_sum(term.loss, metric, weight), weight.sum()
        return Shares(total, terms, metrics)


def check_shape(stage: Stage, shape: tuple[int, ...], full: tuple[int, ...]) -> None:
    """Refuses a result that is not [P, G, T], [P, G] or [P], where `full` is the first of those."""
    require(
        shape and shape == full[: len(shape)],
        f"{function_name(stage.fn)} returned the shape {shape}. It must give a value for each token {full}, "
        f"each response {full[:2]} or each prompt {full[:1]}.",
    )


def _with_metrics(loss: Stage, arrays: Arrays) -> tuple[jax.Array, dict[str, jax.Array]]:
    result = loss(arrays)
    if not isinstance(result, tuple):
        return result, {}
    require(
        len(result) == 2 and isinstance(result[1], Mapping),
        f"{function_name(loss.fn)} must return a loss, or a loss and a dict of metrics.",
    )
    return result[0], {name: jax.lax.stop_gradient(jnp.asarray(x, jnp.float32)) for name, x in result[1].items()}


def _weighted_sum(stage: Stage, values: jax.Array, weights: jax.Array) -> jax.Array:
    """A value with no weight may be anything, even NaN."""
    check_shape(stage, jnp.shape(values), weights.shape)
    weights = weights.sum(tuple(range(values.ndim, 3)))
    return jnp.where(weights != 0, weights * values, 0.0).sum()


def _any_in_row(array: jax.Array) -> jax.Array:
    """[P, G] for an array of [P, G, ...]; and [P, 1] for one of [P]."""
    return (array != 0).reshape(*(*array.shape, 1)[:2], -1).any(-1)
