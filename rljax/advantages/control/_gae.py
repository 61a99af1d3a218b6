"""Generalised advantage estimation over rollouts in which episodes end, for single actions and for chunks."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax import advantages


def truncated_gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    valid: ArrayLike,
    *,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[jax.Array, jax.Array]:
    """Generalised advantage estimation over a rollout in which episodes end and begin.

    Schulman et al. 2016, arXiv:1506.02438. Where a time limit or the rollout's end cuts an episode off, the next value
    stands for the rest (Pardo et al. 2018, "Time Limits in Reinforcement Learning", arXiv:1712.00378).

    Args:
      rewards: [T, E].
      values: [T, E], of the observations that were acted on.
      next_values: [T, E], of the observations that the actions led to, before any reset.
      terminated: [T, E], true where nothing follows a step.
      truncated: [T, E], true where a limit cut the episode off.
      valid: [T, E], false for a step that only resets the environment.
      gamma: the discount.
      lam: from 0, which trusts the next value, to 1, which trusts the rewards.

    Returns:
      The advantages [T, E] and the returns [T, E]. They are zero on steps that are not valid, and have no gradient.

    >>> never = [[False], [False]]
    >>> found, _ = truncated_gae([[1.0], [1.0]], [[0.0], [0.0]], [[0.0], [4.0]], never, never, [[True], [True]],
    ...                          gamma=0.5, lam=1.0)
    >>> found.tolist()
    [[2.5], [3.0]]
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    values = jnp.asarray(values, jnp.float32)
    next_values = jnp.asarray(next_values, jnp.float32)
    terminated = jnp.asarray(terminated, bool)
    truncated = jnp.asarray(truncated, bool)
    valid = jnp.asarray(valid, bool)
    chex.assert_rank(rewards, 2)
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated, valid])
    is_last = (terminated | truncated).at[-1].set(True)
    rewards += jnp.where(is_last & ~terminated, gamma * next_values, 0)
    discounts = jnp.where(is_last, 0.0, gamma)
    estimates, returns = advantages.gae(rewards.T, values.T, valid.T, gamma=discounts.T, lam=lam)  # type: ignore[arg-type]
    return estimates.T, returns.T


def chunk_members(places: ArrayLike, valid: ArrayLike, *, length: int) -> jax.Array:
    """Finds the chunks of actions in a rollout, for `chunk_gae`.

    Args:
      places: [T, E], the place of each step's action in its chunk, from 0.
      valid: [T, E], false for a step that only resets the environment.
      length: of a whole chunk.

    Returns:
      [T, E, length] booleans: which actions of the chunk that begins at each step were carried out within the rollout.
      Where none begins, all are false.

    >>> chunk_members([[1], [0], [1], [0]], [[True]] * 4, length=2)[:, 0].tolist()
    [[False, False], [True, True], [False, False], [True, False]]
    """
    places = jnp.where(jnp.asarray(valid, bool), jnp.asarray(places), -1)
    chex.assert_rank(places, 2)
    return _ahead(places + 1, length) == jnp.arange(length) + 1


def chunk_gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    members: ArrayLike,
    *,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[jax.Array, jax.Array]:
    """`truncated_gae` in which a chunk of actions is one step, whose reward is the plain sum of theirs.

    Ren et al. 2024, "Diffusion Policy Policy Optimization", arXiv:2409.00588.

    Args:
      rewards: [T, E].
      values: [T, E], of the observations that were acted on.
      next_values: [T, E], of the observations that the actions led to, before any reset.
      terminated: [T, E], true where nothing follows a step.
      truncated: [T, E], true where a limit cut the episode off.
      members: [T, E, length], from `chunk_members`.
      gamma: the discount of a chunk.
      lam: from 0, which trusts the next value, to 1, which trusts the rewards.

    Returns:
      The advantages [T, E] and the returns [T, E] of the chunks that begin at each step, and zero where none does.

    >>> never = [[False], [False]]
    >>> members = [[[True, True]], [[False, False]]]
    >>> found, _ = chunk_gae([[1.0], [2.0]], [[0.0], [0.0]], [[9.0], [4.0]], never, never, members, gamma=0.5)
    >>> found.tolist()
    [[5.0], [0.0]]
    """
    members = jnp.asarray(members, bool)
    chex.assert_rank(members, 3)
    totals = _ahead(jnp.asarray(rewards, jnp.float32), members.shape[-1]).sum(-1, where=members)
    last = jnp.arange(len(members))[:, None] + jnp.maximum(members.sum(-1) - 1, 0)

    def at_last(array: ArrayLike) -> jax.Array:
        return jnp.take_along_axis(jnp.asarray(array), last, 0)

    is_cut = at_last(truncated).astype(bool) | (last == len(members) - 1)
    flags = at_last(terminated), is_cut, members[..., 0]
    return truncated_gae(totals, values, at_last(next_values), *flags, gamma=gamma, lam=lam)


def _ahead(array: jax.Array, length: int) -> jax.Array:
    """[T, E, length]: each entry of `array` [T, E] and those that follow it, with zeros beyond the last."""
    padded = jnp.pad(array, ((0, length - 1), (0, 0)))
    return jnp.stack([padded[offset : offset + len(array)] for offset in range(length)], -1)
