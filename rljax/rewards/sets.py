"""Rewards that score a whole set of samples, such as by its variety."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from rljax.errors import require

_LEAST = 3  # so that a set without one of its members still has a spread


def of_set(fn: Callable[..., float]) -> Callable[..., list[float]]:
    """Turns a function that scores a whole set of completions, such as by their diversity, into a reward function.

    `fn` takes a reward function's arguments, and returns one number. The set is a whole batch of N completions, and
    `fn` is called N + 1 times: on the whole set, and on the set without each completion. A completion's contribution is
    how much the score falls without it. Its reward is the set's score plus N times its contribution, after the
    contributions are centred. So the mean reward is the set's score, and any policy gradient raises that score.
    """
    settings = {name for name, each in inspect.signature(fn).parameters.items() if each.kind is each.KEYWORD_ONLY}

    def by_row(arguments: dict[str, Any]) -> dict[str, list[Any]]:
        columns = {name: value for name, value in arguments.items() if isinstance(value, list) and name not in settings}
        require(columns, f"{fn.__name__} must ask for the `completions` or the `samples` of its set.")
        return columns

    @functools.wraps(fn)
    def of_whole_set(**arguments: object) -> list[float]:
        return [fn(**arguments)] * len(next(iter(by_row(arguments).values())))

    @functools.wraps(fn)
    def shared_out(**arguments: object) -> list[float]:
        columns = by_row(arguments)
        count = len(next(iter(columns.values())))
        require(count >= _LEAST, f"A reward of a set needs at least {_LEAST} completions, and this batch has {count}.")
        without = np.zeros(count)
        for row in range(count):
            without[row] = fn(
                **arguments | {name: values[:row] + values[row + 1 :] for name, values in columns.items()}
            )
        return (fn(**arguments) + count * (without.mean() - without)).tolist()

    shared_out.of_whole_set = of_whole_set  # type: ignore[attr-defined]
    return shared_out


def frechet_distance(x: np.ndarray, mean: np.ndarray, root: np.ndarray) -> float:
    """The squared Frechet distance between the Gaussian of embeddings `x` [N, E] and another.

    The other has a `mean` [E] and the covariance `root.T @ root`. With such roots there is no root of a singular matrix
    to take: the trace of `(C C*)^(1/2)` is the sum of the singular values of their product.
    """
    own_mean, own_root = gaussian_of(x)
    shared = np.linalg.svd(own_root @ root.T, compute_uv=False).sum()
    return float(np.square(own_mean - mean).sum() + np.square(own_root).sum() + np.square(root).sum() - 2 * shared)


def gaussian_of(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean [E] of `x` [N, E], and a root [min(N, E), E] of its sample covariance."""
    x = np.asarray(x, np.float64)
    root = (x - x.mean(0)) / np.sqrt(len(x) - 1)
    if len(x) > x.shape[1]:
        root = np.asarray(np.linalg.qr(root, mode="r"))
    return x.mean(0), root


def vendi_score(x: np.ndarray) -> float:
    """The effective number of directions among embeddings [N, E] (Friedman and Dieng 2023, arXiv:2210.02410)."""
    x = np.asarray(x, np.float64)
    units = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), np.finfo(float).tiny)
    kernel = units @ units.T if len(x) < x.shape[1] else units.T @ units  # the two have the same nonzero eigenvalues
    shares = np.linalg.eigvalsh(kernel / len(x))
    shares = shares[shares > 0]
    return float(np.exp(-(shares * np.log(shares)).sum()))
