"""Advantages that weigh a prompt or a response by its outcome."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

from rljax.advantages._group import group_relative
from rljax.advantages._masked import masked_mean
from rljax.advantages.precision import in_float32
from rljax.marks import compares_group


@compares_group
@in_float32
def mgpo(rewards: Array, correct: Array, valid: Array, *, lam: float = 1.0) -> Array:
    """MGPO's advantage: GRPO's, times `exp(-lam KL(p || 1/2))`, where `p` is the group's accuracy.

    "Tiny Model, Big Logic (VibeThinker-1.5B)". The default `lam` is our own choice.

    Args:
      rewards: [..., G].
      correct: [..., G] bool.
      valid: [..., G].
      lam: how fast the weight falls as the accuracy leaves one half. 0 gives GRPO.

    Returns:
      [..., G] float32.

    Example:
      >>> everyone = jnp.ones(3, bool)
      >>> print(mgpo(jnp.array([1.0, 2.0, 3.0]), everyone, everyone))  # all are right, so the KL is log 2
      [-0.5 0. 0.5]
    """
    chex.assert_equal_shape([rewards, correct])
    accuracy = masked_mean(correct, valid, -1, keepdims=True)
    kl_to_half = xlogy(accuracy, 2 * accuracy) + xlogy(1 - accuracy, 2 * (1 - accuracy))
    return jnp.exp(-lam * kl_to_half) * group_relative(rewards, valid)


def signed_outcome(correct: Array, *, right: float = 1.0, wrong: float = -1.0) -> Array:
    """A fixed advantage for right responses and another for wrong ones, with no baseline, as in PSR and NSR.

    "The Surprising Effectiveness of Negative Reinforcement".

    Args:
      correct: [...] bool.
      right: the advantage of a right response. W-REINFORCE has 0.1.
      wrong: the advantage of a wrong one.

    Returns:
      [...].

    Example:
      >>> print(signed_outcome(jnp.array([True, False]), right=0.1))
      [0.1 -1.]
    """
    return jnp.where(correct, right, wrong)


@in_float32
def copo_global(
    rewards: Array, correct: Array, valid: Array, answer_entropy: Array, *, sharpness: float = 5.0, bits: float = 1.0
) -> tuple[Array, Array]:
    """COPO's advantage of each prompt among the batch's prompts, and how far to prefer the within-group advantage.

    "COPO", arXiv:2508.04138. `losses.copo` takes both results.

    Args:
      rewards: [P, G].
      correct: [P, G] bool.
      valid: [P, G].
      answer_entropy: [P], the entropy of each group's final answers, in bits.
      sharpness: of the sigmoid that turns that entropy into a share.
      bits: the entropy at which the two advantages count equally.

    Returns:
      The groups' mean rewards, standardised over the batch [P]; and the share of the within-group advantage [P], which
      is 0 for a group with no right response.

    Example:
      >>> correct = jnp.array([[False, False], [True, False], [True, True]])
      >>> among_prompts, own_share = copo_global(1.0 * correct, correct, jnp.ones((3, 2), bool), jnp.ones(3))
      >>> print(among_prompts, own_share)
      [-1. 0. 1.] [0. 0.5 0.5]
    """
    mean_rewards = masked_mean(rewards, valid, -1)
    chex.assert_equal_shape([mean_rewards, answer_entropy])
    any_right = (correct & valid).any(-1)
    own_share = jax.nn.sigmoid(sharpness * (answer_entropy - bits)) * any_right
    return group_relative(mean_rewards, valid.any(-1)), own_share


@in_float32
def exponential_weights(rewards: Array, valid: Array, *, temperature: float = 0.4) -> Array:
    """The weights of reward-weighted regression: `exp(reward / temperature)`, scaled to a mean of 1 over the batch.

    As in "Recursive Introspection", arXiv:2407.18219.

    Args:
      rewards: [...].
      valid: [...].
      temperature: the lower it is, the more of the weight goes to the best rows.

    Returns:
      [...], zero on rows that are not valid.

    Example:
      >>> print(exponential_weights(jnp.log(jnp.array([1.0, 3.0])), jnp.ones(2, bool), temperature=1.0))
      [0.5 1.5]
    """
    chex.assert_equal_shape([rewards, valid])
    best = rewards.max(where=valid, initial=-jnp.inf)
    weights = jnp.where(valid, jnp.exp((rewards - best) / temperature), 0.0)
    return weights * valid.sum() / jnp.maximum(weights.sum(), 1)
