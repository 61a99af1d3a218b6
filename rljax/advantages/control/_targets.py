"""What critics are trained towards: temporal-difference targets, and sums of rewards over windows."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def td_target(rewards: ArrayLike, discounts: ArrayLike, next_values: ArrayLike) -> jax.Array:
    """The temporal-difference target, `rewards + discounts * next_values`.

    Sutton 1988, "Learning to Predict by the Methods of Temporal Differences".

    Args:
      rewards: [N].
      discounts: [N].
      next_values: [N], of the observations that the transitions led to.

    Returns:
      [N], without a gradient.

    >>> td_target([1.0, 1.0], [0.5, 0.0], [4.0, 4.0]).tolist()
    [3.0, 1.0]
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    discounts = jnp.asarray(discounts, jnp.float32)
    next_values = jnp.asarray(next_values, jnp.float32)
    chex.assert_equal_shape([rewards, discounts, next_values])
    return jax.lax.stop_gradient(rewards + discounts * next_values)


def n_step_reward(
    rewards: ArrayLike, terminated: ArrayLike, valid: ArrayLike, *, gamma: float = 0.99
) -> tuple[jax.Array, jax.Array]:
    """Merges each window of consecutive transitions into the reward and the discount of one.

    Sutton and Barto 2018, "Reinforcement Learning: An Introduction", section 7.1.

    Args:
      rewards: [N, T].
      terminated: [N, T], true where nothing follows a step.
      valid: [N, T], true from the start of a window until its episode, or the data, ends.
      gamma: the discount of one step.

    Returns:
      The discounted sum of the valid rewards [N], and the discount [N] of the value after the last valid step.

    >>> reward, discount = n_step_reward([[1.0, 2.0, 9.0]], [[False] * 3], [[True, True, False]], gamma=0.5)
    >>> reward.tolist(), discount.tolist()
    ([2.0], [0.25])
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    terminated = jnp.asarray(terminated, bool)
    valid = jnp.asarray(valid, bool)
    chex.assert_rank(rewards, 2)
    chex.assert_equal_shape([rewards, terminated, valid])
    total = (rewards * gamma ** jnp.arange(rewards.shape[1])).sum(1, where=valid)
    return total, jnp.where((terminated & valid).any(1), 0.0, gamma ** valid.sum(1))


def double_q_target(
    rewards: ArrayLike, discounts: ArrayLike, next_q: ArrayLike, next_q_selector: ArrayLike
) -> jax.Array:
    """Double Q-learning's target: one network chooses the next action, and another values it.

    van Hasselt et al. 2016, "Deep Reinforcement Learning with Double Q-learning", arXiv:1509.06461.

    Args:
      rewards: [N].
      discounts: [N].
      next_q: [N, A], from the target network.
      next_q_selector: [N, A], from the trained network. With `next_q` here too, this is plain Q-learning's target.

    Returns:
      [N], without a gradient.

    >>> double_q_target([1.0], [0.5], [[2.0, 6.0]], [[1.0, 0.0]]).tolist()
    [2.0]
    """
    next_q = jnp.asarray(next_q, jnp.float32)
    next_q_selector = jnp.asarray(next_q_selector, jnp.float32)
    chex.assert_equal_shape([next_q, next_q_selector])
    chosen = jax.nn.one_hot(next_q_selector.argmax(-1), next_q.shape[-1])
    return td_target(rewards, discounts, (next_q * chosen).sum(-1))


def soft_q_target(
    rewards: ArrayLike, discounts: ArrayLike, next_q: ArrayLike, next_logprobs: ArrayLike, alpha: ArrayLike
) -> jax.Array:
    """Soft actor-critic's target, `rewards + discounts * (next_q - alpha * next_logprobs)`.

    Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", arXiv:1812.05905.

    Args:
      rewards: [N].
      discounts: [N].
      next_q: [N], the least of the target critics' values of a next action that was drawn from the policy.
      next_logprobs: [N], of that action.
      alpha: the temperature, which is the weight of the entropy.

    Returns:
      [N], without a gradient.

    >>> soft_q_target([1.0], [0.5], [2.0], [-4.0], 0.5).tolist()
    [3.0]
    """
    next_q = jnp.asarray(next_q, jnp.float32)
    next_logprobs = jnp.asarray(next_logprobs, jnp.float32)
    chex.assert_equal_shape([next_q, next_logprobs])
    return td_target(rewards, discounts, next_q - alpha * next_logprobs)


def dsac_t_targets(
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_q: ArrayLike,
    next_deviations: ArrayLike,
    next_logprobs: ArrayLike,
    alpha: ArrayLike,
    noise: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """DSAC-T's two targets, both from the target critic with the least mean.

    Duan et al. 2023, "Distributional Soft Actor-Critic with Three Refinements", arXiv:2310.05858.

    Args:
      rewards: [N].
      discounts: [N].
      next_q: [C, N], each target critic's mean return for a next action that was drawn from the target policy.
      next_deviations: [C, N], the standard deviations of those returns.
      next_logprobs: [N], of that action.
      alpha: the temperature.
      noise: [N], standard normal. It is clipped to three deviations, as in the authors' code.

    Returns:
      The expected return [N], and a drawn one [N], without gradients.

    >>> expected, drawn = dsac_t_targets([1.0], [0.5], [[4.0], [2.0]], [[9.0], [2.0]], [-4.0], 0.5, [1.0])
    >>> expected.tolist(), drawn.tolist()
    ([3.0], [4.0])
    """
    next_q = jnp.asarray(next_q, jnp.float32)
    next_deviations = jnp.asarray(next_deviations, jnp.float32)
    chex.assert_equal_shape([next_q, next_deviations])
    expected = soft_q_target(rewards, discounts, next_q.min(0), next_logprobs, alpha)
    deviation = jnp.take_along_axis(next_deviations, next_q.argmin(0)[None], 0)[0]
    return expected, td_target(expected, discounts, deviation * jnp.clip(jnp.asarray(noise), -3, 3))


def recoil_target(
    is_expert: ArrayLike, terminated: ArrayLike, next_values: ArrayLike, *, gamma: float = 0.99, bound: float = 2.0
) -> jax.Array:
    """The target of ReCOIL's critics, which needs no reward.

    Sikchi et al. 2023, "Dual RL", arXiv:2302.08560, with the bounds of Al-Hafez et al. 2023, "LS-IQ", arXiv:2303.00599.
    An expert's step is worth `bound` for ever. Any other step earns `-bound`, and does so for ever if it terminates.

    Args:
      is_expert: [N].
      terminated: [N].
      next_values: [N].
      gamma: the discount, below 1.
      bound: the size of the implied rewards.

    Returns:
      [N], without a gradient.

    >>> recoil_target([True, False, False], [False, False, True], [1.0, 1.0, 1.0], gamma=0.5).tolist()
    [4.0, -1.5, -4.0]
    """
    is_expert = jnp.asarray(is_expert, bool)
    terminated = jnp.asarray(terminated, bool)
    next_values = jnp.asarray(next_values, jnp.float32)
    chex.assert_equal_shape([is_expert, terminated, next_values])
    highest = bound / (1 - gamma)
    others = -bound + gamma * jnp.where(terminated, -highest, next_values)
    return jax.lax.stop_gradient(jnp.where(is_expert, highest, others))


def reference_returns(rewards: ArrayLike, terminated: ArrayLike, valid: ArrayLike, *, gamma: float = 0.99) -> jax.Array:
    """The discounted return of each window of transitions, below which Cal-QL does not push a value.

    Nakamoto et al. 2023, "Cal-QL", arXiv:2303.05479. Where a window does not terminate, its last reward is taken to go
    on for ever, as the authors' code does for an episode of sparse rewards that fails.

    Args:
      rewards: [N, T].
      terminated: [N, T], true where nothing follows a step.
      valid: [N, T], true from the start of a window until its episode, or the data, ends.
      gamma: the discount, below 1.

    Returns:
      [N], without a gradient.

    >>> reference_returns([[-1.0, -1.0]] * 2, [[False, True], [False, False]], [[True, True]] * 2, gamma=0.5).tolist()
    [-1.5, -2.0]
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    total, discounts = n_step_reward(rewards, terminated, valid, gamma=gamma)
    last = rewards[jnp.arange(len(rewards)), jnp.asarray(valid, bool).sum(1) - 1]
    return td_target(total, discounts, last / (1 - gamma))
