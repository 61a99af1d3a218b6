"""Losses for critics: value functions and Q functions."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rljax.advantages.precision import in_float32


def value_clip(values: ArrayLike, old_values: ArrayLike, returns: ArrayLike, *, clip: float = 0.5) -> Array:
    """PPO's clipped value loss: half the larger squared error, of `values` or of `values` held near the old ones.

    Engstrom et al. 2020, "Implementation Matters in Deep Policy Gradients", arXiv:2005.12729, describe it.

    Args:
      values: [..., T], the only input that gets a gradient.
      old_values: [..., T], before the update.
      returns: [..., T].
      clip: how far the held values may be from the old ones. `math.inf` turns the clip off.

    Returns:
      [..., T] float32.

    Example:
      >>> print(value_clip([1.0, 1.0], [0.0, 1.0], [2.0, 2.0]))  # the first counts as 0.5
      [1.125 0.5]
    """
    values = jnp.asarray(values, jnp.float32)
    old_values = jax.lax.stop_gradient(jnp.asarray(old_values, jnp.float32))
    returns = jax.lax.stop_gradient(jnp.asarray(returns, jnp.float32))
    error = values - returns
    clipped_error = jnp.clip(values, old_values - clip, old_values + clip) - returns
    return 0.5 * jnp.where(jnp.abs(clipped_error) > jnp.abs(error), clipped_error, error) ** 2


@in_float32
def multi_value_clip(values: Array, old_values: Array, returns: Array, *, clip: float = 0.5) -> Array:
    """`value_clip` for a critic with a head for each reward, summed over the heads.

    The three inputs are [..., T, heads], and the float32 result is [..., T].

    Example:
      >>> print(multi_value_clip(jnp.zeros((1, 2)), jnp.zeros((1, 2)), jnp.array([[1.0, 2.0]])))
      [2.5]
    """
    chex.assert_equal_shape([values, old_values, returns])
    return value_clip(values, old_values, returns, clip=clip).sum(-1)


@in_float32
def value_error(scores: Array, returns: Array) -> Array:
    """Half the squared error of a value model's `scores`. Both inputs and the result are [..., T].

    As in "Value Augmented Sampling", arXiv:2405.06639.

    Example:
      >>> print(value_error(jnp.array([0.0, 1.0]), jnp.array([2.0, 2.0])))
      [2. 0.5]
    """
    chex.assert_equal_shape([scores, returns])
    return 0.5 * jnp.square(scores - returns)


@in_float32
def q_error(q: Array, targets: Array) -> Array:
    """Half the squared error of each of several Q heads, summed over the heads.

    As in "Implicit Language Q-Learning", arXiv:2206.11871.

    Args:
      q: [..., T, heads], of the tokens that were taken.
      targets: [..., T], such as `advantages.td_targets` gives.

    Returns:
      [..., T].

    Example:
      >>> print(q_error(jnp.array([[1.0, 4.0]]), jnp.array([2.0])))
      [2.5]
    """
    chex.assert_shape(targets, q.shape[:-1])
    return 0.5 * jnp.square(q - targets[..., None]).sum(-1)


@in_float32
def expectile_error(v: Array, delayed_q: Array, *, tau: float = 0.7) -> Array:
    """ILQL's value loss: half the expectile regression loss of V against the least of the target Q heads.

    "Implicit Language Q-Learning", arXiv:2206.11871.

    Args:
      v: [..., T].
      delayed_q: [..., T, heads], under the target network, of the tokens that were taken.
      tau: the expectile. The nearer it is to 1, the nearer V comes to the best Q in the data.

    Returns:
      [..., T].

    Example:
      >>> print(expectile_error(jnp.array([0.0, 4.0]), jnp.array([[2.0, 5.0], [2.0, 5.0]])))
      [1.4 0.6]
    """
    chex.assert_shape(v, delayed_q.shape[:-1])
    error = delayed_q.min(-1) - v
    return 0.5 * jnp.where(error < 0, 1 - tau, tau) * jnp.square(error)


@in_float32
def cql_penalty(all_q: Array, q: Array) -> Array:
    """The penalty of conservative Q-learning, which lowers the Q of the tokens that the data did not take.

    As in "Implicit Language Q-Learning", arXiv:2206.11871.

    Args:
      all_q: [..., heads, V], of every token.
      q: [..., heads], of the token that was taken.

    Returns:
      [...]: `logsumexp(all_q) - q`, summed over the heads.

    Example:
      >>> print(cql_penalty(jnp.zeros((1, 2)), jnp.zeros(1)))  # log 2
      0.693
    """
    chex.assert_shape(q, all_q.shape[:-1])
    return (jax.nn.logsumexp(all_q, -1) - q).sum(-1)


@in_float32
def archer_critic(estimates: Array, targets: Array) -> Array:
    """The loss of ArCHer's critic of whole replies: the squared errors of two V heads and of two Q heads.

    "ArCHer", arXiv:2402.19446. The V heads count at the first token, which comes before the reply, and the Q heads at
    the others. The weights should keep only the first token and the one after the reply.

    Args:
      estimates: [P, G, T, 4]: two of V, and then two of Q.
      targets: [P, G, 4], in the same order.

    Returns:
      [P, G, T].

    Example:
      >>> estimates = jnp.array([[[[1.0, 2.0, 9.0, 9.0], [9.0, 9.0, 3.0, 4.0]]]])
      >>> print(archer_critic(estimates, jnp.zeros((1, 1, 4))))
      [[[5. 25.]]]
    """
    chex.assert_shape(estimates, (None, None, None, 4))
    is_first_token = (jnp.arange(estimates.shape[2]) == 0)[:, None]
    is_v_head = jnp.arange(4) < 2
    return jnp.square(estimates - targets[:, :, None]).sum(-1, where=is_first_token == is_v_head)
