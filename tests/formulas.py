"""What the tests of formulas share: a small batch, and the formulas compiled whole."""

import functools
import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np

import rljax

# One prompt, with four responses of one to four tokens.
YES = np.ones((1, 4), bool)
MASK = np.arange(4) < np.array([[1, 2, 3, 4]])[..., None]
CORRECT = np.array([[True, False, True, False]])
_RNG = np.random.default_rng(2)
OLD = np.float32(-_RNG.random((1, 4, 4)) - 0.5) * MASK
NEW = OLD + np.float32(0.4 * _RNG.standard_normal((1, 4, 4))) * MASK
SIGNED = np.float32([[1, -2, -1, 0.5]])[..., None] * MASK


def compiled(fn):
    """One program for the whole call is quicker than one for each operation, and is how a recipe runs it."""

    @functools.cache
    def with_settings(**settings):
        return jax.jit(functools.partial(fn, **settings))

    @functools.wraps(fn)
    def call(*arrays, **settings):
        return with_settings(**settings)(*arrays)

    return call


def _all_compiled(package):
    found = {name: getattr(package, name) for name in package.__all__}
    return types.SimpleNamespace(**{name: compiled(fn) for name, fn in found.items() if inspect.isfunction(fn)})


advantages = _all_compiled(rljax.advantages)
losses = _all_compiled(rljax.losses)


def same(actual, expected):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, np.shape(actual)), rtol=1e-4, atol=1e-5)


def slope(fn, at=NEW):
    return jax.jit(jax.grad(lambda x: jnp.sum(fn(x))))(at)
