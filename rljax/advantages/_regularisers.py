"""Reward shaping that keeps a policy near its reference, keeps it varied, or limits reward hacking."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages import _tokens
from rljax.advantages.precision import in_float32
from rljax.marks import with_memory


@with_memory(lambda: jnp.float32(1))
@in_float32
def token_kl_penalty(
    memory: Array,
    rewards: Array,
    logprobs: Array,
    ref_logprobs: Array,
    mask: Array,
    turn_rewards: Array | None = None,
    turn_ids: Array | None = None,
    *,
    beta: float = 0.001,
    target: float = 0.0,
    horizon: float = 10000.0,
) -> tuple[tuple[Array, Array], Array]:
    """RLHF's reward for each token: the task's reward on the last, less a KL penalty on every one.

    Ziegler et al. 2019, "Fine-Tuning Language Models from Human Preferences", arXiv:1909.08593, with their adaptive KL
    controller.

    Args:
      memory: the controller's factor on `beta`, which starts at 1.
      rewards: [...].
      logprobs: [..., T].
      ref_logprobs: [..., T].
      mask: [..., T].
      turn_rewards: [..., K], as for `token_rewards`.
      turn_ids: [..., T], as for `token_rewards`.
      beta: the penalty's first coefficient.
      target: the summed KL of a response that the controller aims for. With 0, the coefficient is fixed.
      horizon: the coefficient changes by at most a fifth over this many responses.

    Returns:
      `((token rewards [..., T], the coefficient that was used), the next memory)`.

    Example:
      >>> logprobs = jnp.array([-1.0, -1.0])
      >>> (rewards, coef), _ = token_kl_penalty(1.0, 5.0, logprobs, jnp.array([-2.0, -3.0]), logprobs < 0, beta=0.1)
      >>> print(rewards, coef)
      [-0.1 4.8] 0.1
    """
    chex.assert_equal_shape([logprobs, ref_logprobs, mask])
    kl = jnp.where(mask, logprobs - ref_logprobs, 0.0)
    responses = mask.any(-1).sum()
    coef = beta * memory
    error = jnp.clip(kl.sum() / jnp.maximum(responses, 1) / target - 1, -0.2, 0.2) if target else 0.0
    penalised = _tokens.token_rewards(rewards, mask, turn_rewards, turn_ids) - coef * kl
    return (penalised, coef), memory * (1 + error * responses / horizon)


@in_float32
def sequence_kl_penalty(
    rewards: Array, logprobs: Array, ref_logprobs: Array, mask: Array, *, beta: float = 0.001
) -> Array:
    """Each reward less `beta` times its whole response's log-ratio to the reference, as in RLOO.

    Ahmadian et al. 2024, "Back to Basics", arXiv:2402.14740.

    Args:
      rewards: [...].
      logprobs: [..., T].
      ref_logprobs: [..., T].
      mask: [..., T].
      beta: the penalty's coefficient.

    Returns:
      [...].

    Example:
      >>> logprobs = jnp.array([-1.0, -1.0])
      >>> print(sequence_kl_penalty(5.0, logprobs, jnp.array([-2.0, -3.0]), jnp.ones(2, bool), beta=0.1))
      4.7
    """
    chex.assert_equal_shape([logprobs, ref_logprobs, mask])
    return rewards - beta * (logprobs - ref_logprobs).sum(-1, where=mask)


@in_float32
def preference_as_reward(rewards: Array, reference_rewards: Array) -> Array:
    """PAR's bounded reward: the mean of `sigmoid(reward - reference reward)` over the reference's responses.

    "Reward Shaping to Mitigate Reward Hacking in RLHF".

    Args:
      rewards: [P, G].
      reference_rewards: [P, N], of the reference model's responses to each prompt. NaN counts as unscored.

    Returns:
      [P, G], from 0 to 1.

    Example:
      >>> print(preference_as_reward(jnp.log(jnp.array([[1.0, 3.0]])), jnp.zeros((1, 1))))
      [[0.5 0.75]]
    """
    chex.assert_rank(reference_rewards, 2)
    win_chances = jax.nn.sigmoid(rewards[..., None] - reference_rewards[:, None])
    return jnp.nan_to_num(jnp.nanmean(win_chances, -1))


@in_float32
def self_bleu_penalty(rewards: Array, self_bleu: Array, *, weight: float = 1.0) -> Array:
    """A novelty reward: each reward less `weight` times its response's BLEU against earlier responses.

    "Curiosity-driven Red-teaming for Large Language Models". `rewards`, `self_bleu` and the result are [...].

    Example:
      >>> print(self_bleu_penalty(jnp.ones(2), jnp.array([0.0, 0.75])))
      [1. 0.25]
    """
    chex.assert_equal_shape([rewards, self_bleu])
    return rewards - weight * self_bleu


@in_float32
def entropy_reward(token_rewards: Array, logprobs: Array, *, weight: float = 0.01) -> Array:
    """An entropy bonus in the reward: adds `-weight * logprobs` to each token's reward.

    "Curiosity-driven Red-teaming for Large Language Models". `token_rewards`, `logprobs` and the result are [..., T].

    Example:
      >>> print(entropy_reward(jnp.array([0.0, 1.0]), jnp.array([-2.0, -1.0]), weight=0.1))
      [0.2 1.1]
    """
    chex.assert_equal_shape([token_rewards, logprobs])
    return token_rewards - weight * logprobs
