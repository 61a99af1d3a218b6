"""Variants of the group-relative advantage, which differ in their baseline or their scale."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages._group import group_relative
from rljax.advantages._masked import masked_mean
from rljax.advantages.precision import in_float32
from rljax.marks import compares_group


@in_float32
def remax(rewards: Array, greedy_rewards: Array) -> Array:
    """ReMax's advantage: each reward less that of the greedy response to the same prompt.

    "ReMax", arXiv:2310.10505.

    Args:
      rewards: [P, G].
      greedy_rewards: [P].

    Returns:
      [P, G].

    Example:
      >>> print(remax(jnp.array([[1.0, 0.0]]), jnp.array([0.25])))
      [[0.75 -0.25]]
    """
    chex.assert_rank(greedy_rewards, 1)
    return rewards - greedy_rewards[:, None]


@compares_group
@in_float32
def lite_ppo(rewards: Array, valid: Array) -> Array:
    """Lite PPO's advantage: each reward less its group's mean, over the standard deviation of the whole batch.

    "Part I: Tricks or Traps?", arXiv:2508.08221.

    Args:
      rewards: [P, G].
      valid: [P, G]. Rows that are false take no part.

    Returns:
      [P, G] float32.

    Example:
      >>> print(lite_ppo(jnp.array([[0.0, 4.0], [0.0, 0.0]]), jnp.ones((2, 2), bool)))  # the deviation is 2
      [[-1. 1.] [0. 0.]]
    """
    batch_deviations = group_relative(rewards.ravel(), valid.ravel(), scale=False)
    batch_std = jnp.sqrt(jnp.square(batch_deviations).sum() / jnp.maximum(valid.sum() - 1, 1))
    return group_relative(rewards, valid, scale=False) / (batch_std + 1e-6)


@compares_group
@in_float32
def opo(rewards: Array, valid: Array, mask: Array) -> Array:
    """OPO's advantage: each reward less the group's mean reward, weighted by the responses' lengths.

    "On-Policy RL with Optimal Reward Baseline", arXiv:2505.23585.

    Args:
      rewards: [..., G].
      valid: [..., G].
      mask: [..., G, T], false throughout a row that is not valid.

    Returns:
      [..., G] float32.

    Example:
      >>> mask = jnp.array([[True, False, False], [True, True, True]])
      >>> print(opo(jnp.array([1.0, 0.0]), jnp.ones(2, bool), mask))  # the baseline is 1/4
      [0.75 -0.25]
    """
    centred = group_relative(rewards, valid, scale=False)  # so that a tied group is exactly zero
    lengths = mask.sum(-1)
    chex.assert_equal_shape([centred, lengths])
    baseline = (lengths * centred).sum(-1, keepdims=True) / jnp.maximum(lengths.sum(-1, keepdims=True), 1)
    return centred - baseline


@compares_group
@in_float32
def gdpo(reward_parts: Array, reward_weights: Array, valid: Array, *, eps: float = 1e-4) -> Array:
    """GDPO's advantage: standardises each reward function in its group, and their weighted sum over the batch.

    "GDPO", arXiv:2601.05242.

    Args:
      reward_parts: [P, G, F], the scores of F reward functions. NaN where one does not apply.
      reward_weights: broadcastable to [P, G, F].
      valid: [P, G].
      eps: added to each standard deviation.

    Returns:
      [P, G] float32.

    Example:
      >>> parts = jnp.array([[[0.0, 200.0], [1.0, 100.0], [2.0, 0.0]]])  # the second's larger scale does not count
      >>> print(gdpo(parts, jnp.array([2.0, 1.0]), jnp.ones((1, 3), bool)))
      [[-1. 0. 1.]]
    """
    chex.assert_rank(reward_parts, 3)
    standardised = group_relative(reward_parts.swapaxes(1, 2), eps=eps).swapaxes(1, 2)
    total = (reward_weights * standardised).sum(-1)
    return group_relative(total.ravel(), valid.ravel(), eps=eps).reshape(valid.shape)


@compares_group
@in_float32
def max_rl(rewards: Array, valid: Array) -> Array:
    """MaxRL's advantage: each reward less its group's mean, over that mean.

    "Maximum Likelihood Reinforcement Learning", arXiv:2602.02710.

    Args:
      rewards: [..., G], from 0 up.
      valid: [..., G].

    Returns:
      [..., G] float32; zero in a group whose mean is not above 0.

    Example:
      >>> print(max_rl(jnp.array([1.0, 0.0, 0.0, 0.0]), jnp.ones(4, bool)))
      [3. -1. -1. -1.]
    """
    mean = masked_mean(rewards, valid, -1, keepdims=True)
    return jnp.where(mean > 0, group_relative(rewards, valid, scale=False) / mean, 0.0)


@compares_group
@in_float32
def asymre(rewards: Array, valid: Array, *, delta: float = -0.1) -> Array:
    """AsymRE's advantage: each reward less a baseline of its group's mean plus `delta`.

    "Asymmetric REINFORCE for off-Policy Reinforcement Learning".

    Args:
      rewards: [..., G].
      valid: [..., G].
      delta: below 0, it makes the policy imitate even a tied group.

    Returns:
      [..., G] float32.

    Example:
      >>> print(asymre(jnp.array([1.0, 0.0]), jnp.ones(2, bool)))
      [0.6 -0.4]
    """
    return group_relative(rewards, valid, scale=False) - delta


@compares_group
@in_float32
def vcpo(
    rewards: Array, valid: Array, logprobs: Array, sampler_logprobs: Array, mask: Array, grad_norms: Array
) -> Array:
    """VCPO's advantage, `(R - b) / std(R)`, with the baseline `b` of least variance for off-policy samples.

    Huang et al. 2026, "Stable Asynchrony: Variance-Controlled Off-Policy RL for LLMs". `b` is the group's mean reward,
    with each response weighted by the square of its importance weight times its gradient's norm.

    Args:
      rewards: [..., G].
      valid: [..., G].
      logprobs: [..., G, T], under the policy.
      sampler_logprobs: [..., G, T], under the weights that sampled.
      mask: [..., G, T].
      grad_norms: [..., G], of each response's summed log-probabilities.

    Returns:
      [..., G] float32.

    Example:
      >>> same = jnp.zeros((2, 1))
      >>> mask = jnp.ones((2, 1), bool)
      >>> print(vcpo(jnp.array([1.0, 0.0]), mask[:, 0], same, same, mask, jnp.array([1.0, 2.0])))  # b is 1/5
      [1.6 -0.4]
    """
    chex.assert_equal_shape([logprobs, sampler_logprobs, mask])
    log_importance = jnp.where(mask, logprobs - sampler_logprobs, 0.0).sum(-1)
    log_weights = 2 * (log_importance + jnp.log(jnp.maximum(grad_norms, 1e-30)))
    centred = group_relative(rewards, valid, scale=False)  # so that a tied group is exactly zero
    baseline = (jax.nn.softmax(log_weights, where=valid) * centred).sum(-1, keepdims=True)
    std = jnp.sqrt(masked_mean(jnp.square(centred), valid, -1, keepdims=True))
    return jnp.where(valid, centred - baseline, 0.0) / jnp.where(std > 1e-8, std, 1.0)
