"""Random keys for a part that is added to an agent, and must not change what the rest of it draws."""

import jax
from jax import Array

_LAST = 2**31 - 1  # `split` counts up from 0, and so never reaches the numbers that count down from here


def spare_key(key: Array, number: int = 0) -> Array:
    """A key that is independent of every split of `key`, so that `key` itself can be passed on unchanged.

    Parts that take a spare of the same key each need their own `number`.
    """
    return jax.random.fold_in(key, _LAST - number)
