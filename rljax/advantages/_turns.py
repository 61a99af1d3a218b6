"""Converting between arrays over tokens [..., T] and arrays over turns [..., K].

`turn_ids` gives each token's turn, from 0. It never falls along a row, until it is -1 on padding.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def by_turn(x: ArrayLike, mask: ArrayLike, turn_ids: ArrayLike, *, turns: int | None = None) -> Array:
    """Sums `x` over the masked tokens of each turn.

    Args:
      x: broadcastable to [..., T].
      mask: [..., T].
      turn_ids: [..., T].
      turns: K, the number of turns; T by default.

    Returns:
      [..., K] float32.

    Example:
      >>> print(by_turn([1.0, 2.0, 9.0, 4.0], [True, True, False, True], jnp.array([0, 0, 1, 1]), turns=2))
      [3. 4.]
    """
    x = jnp.where(jnp.asarray(mask, bool), jnp.asarray(x, jnp.float32), 0.0)
    size = x.shape[-1] if turns is None else turns

    def sum_row(row: Array, ids: Array) -> Array:
        return jax.ops.segment_sum(row, ids, size)

    return jnp.vectorize(sum_row, signature="(t),(t)->(k)")(x, turn_ids)


def to_tokens(x: ArrayLike, turn_ids: ArrayLike) -> Array:
    """Gives each token the entry of `x` for its turn.

    Args:
      x: [..., K].
      turn_ids: [..., T].

    Returns:
      [..., T]. The entries on padding mean nothing.

    Example:
      >>> print(to_tokens([5.0, 7.0], jnp.array([0, 0, 1])))
      [5. 5. 7.]
    """
    return jnp.take_along_axis(jnp.asarray(x), jnp.maximum(turn_ids, 0), -1, mode="clip")


def turn_starts(mask: ArrayLike, turn_ids: ArrayLike) -> Array:
    """Marks the first masked token of each turn. Both inputs and the boolean result are [..., T].

    Example:
      >>> print(turn_starts([True, True, False, True], jnp.array([0, 0, 1, 1])))
      [True False False True]
    """
    mask = jnp.asarray(mask, bool)
    ids = jnp.where(mask, turn_ids, -1)
    latest = jax.lax.cummax(ids, ids.ndim - 1)
    latest_before = jnp.roll(latest, 1, -1).at[..., 0].set(-1)
    return mask & (ids > latest_before)


def turn_ends(mask: ArrayLike, turn_ids: ArrayLike) -> Array:
    """Marks the last masked token of each turn. Both inputs and the boolean result are [..., T].

    Example:
      >>> print(turn_ends([True, True, False, True], jnp.array([0, 0, 1, 1])))
      [False True False True]
    """
    turn_ids = jnp.asarray(turn_ids)
    # An end is a start of the row read backwards, with its turns numbered from the other side.
    reversed_mask = jnp.asarray(mask)[..., ::-1]
    reversed_ids = turn_ids.max(-1, keepdims=True) - turn_ids[..., ::-1]
    return turn_starts(reversed_mask, reversed_ids)[..., ::-1]


def played_turns(mask: Array, turn_ids: Array, turns: int) -> Array:
    """Marks the turns in which the policy wrote a token.

    Args:
      mask: [..., T].
      turn_ids: [..., T].
      turns: K, the number of turns.

    Returns:
      [..., K] bool.

    Example:
      >>> print(played_turns(jnp.array([True, True, False]), jnp.array([0, 1, -1]), turns=3))
      [True True False]
    """
    return by_turn(1.0, mask, turn_ids, turns=turns) > 0
