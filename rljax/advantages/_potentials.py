"""Changing a reward without changing the best policy, and measuring how far two rewards differ beyond that."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def potential_shaping(
    rewards: ArrayLike, potentials: ArrayLike, next_potentials: ArrayLike, terminated: ArrayLike, *, gamma: float = 0.99
) -> jax.Array:
    """Potential-based reward shaping: `rewards + gamma * next_potentials - potentials`.

    Ng, Harada and Russell 1999, "Policy Invariance under Reward Transformations".

    Args:
      rewards: [...].
      potentials: [...], of the state before each action.
      next_potentials: [...], of the state after it.
      terminated: [...]. The potential is 0 after a true end, but not after a time limit.
      gamma: the learner's own discount. With any other, the best policy can change.

    Returns:
      [...] float32.

    Example:
      >>> print(potential_shaping([0.0, 1.0], [2.0, 6.0], [6.0, 9.0], [False, True], gamma=0.5))
      [1. -5.]
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    potentials = jnp.asarray(potentials, jnp.float32)
    next_potentials = jnp.asarray(next_potentials, jnp.float32)
    chex.assert_equal_shape([rewards, potentials, next_potentials])
    return rewards + gamma * jnp.where(jnp.asarray(terminated, bool), 0.0, next_potentials) - potentials


def starc_distance(
    first: ArrayLike, second: ArrayLike, transitions: ArrayLike, *, gamma: float = 0.99, order: float = 2
) -> jax.Array:
    """The STARC distance of two reward functions: 0 if they order all policies alike, and 2 if they are opposite.

    Skalse et al. 2023, "STARC", arXiv:2309.15257, with the value canonicalisation under the uniform policy. The norms
    run over states and actions, unweighted. A reward under which all policies tie, up to rounding, counts as zero.

    Args:
      first: a reward [S, A] or [S, A, S].
      second: likewise.
      transitions: [S, A, S], the chance of each next state.
      gamma: the discount, below 1.
      order: of the norm, such as 1, 2 or `math.inf`.

    Returns:
      One float32 number.

    Example:
      >>> one_state = jnp.ones((1, 2, 1))  # with two actions
      >>> print(starc_distance([[1.0, 0.0]], [[7.0, 3.0]], one_state))
      0.0
      >>> print(starc_distance([[1.0, 0.0]], [[0.0, 1.0]], one_state))
      2.0
    """
    chances = jnp.asarray(transitions, jnp.float32)
    chex.assert_rank(chances, 3)

    def standardised(reward: ArrayLike) -> jax.Array:
        reward = jnp.asarray(reward, jnp.float32)
        expected = (chances * reward).sum(-1) if reward.ndim == 3 else reward
        chex.assert_shape(expected, chances.shape[:2])
        # Only differences of values matter. Taking their mean out keeps the system well conditioned as gamma nears 1.
        system = jnp.eye(len(chances)) - gamma * chances.mean(1) + 1 / len(chances)
        q = expected + gamma * (chances * jnp.linalg.solve(system, expected.mean(1))).sum(-1)
        advantages = (q - q.mean(1, keepdims=True)).ravel()
        size = jnp.linalg.norm(advantages, order)
        rounding = jnp.linalg.norm(1e-5 * expected.ravel(), order)
        return jnp.where(size > rounding, advantages / jnp.where(size > rounding, size, 1), 0)

    return jnp.linalg.norm(standardised(first) - standardised(second), order)
