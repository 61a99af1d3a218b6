"""Losses that imitate written responses, or a teacher's distribution."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.precision import in_float32
from rljax.losses._log_ratios import log_ratio, sequence_log_ratio, summed_logprobs


@in_float32
def negative_log_likelihood(logprobs: Array) -> Array:
    """The cross-entropy loss of supervised fine-tuning, `-logprobs`. The input and the result are [..., T].

    Example:
      >>> print(negative_log_likelihood(jnp.array([-1.0, -2.0])))
      [1. 2.]
    """
    return -logprobs


@in_float32
def chord_imitation(logprobs: Array, *, phi: bool = False) -> Array:
    """CHORD's loss on an expert's tokens: the negative log-likelihood, with the token weight of CHORD-phi if wanted.

    "On-Policy RL Meets Off-Policy Experts".

    Args:
      logprobs: [..., T].
      phi: multiplies by `p (1 - p)` as a constant, so that neither certain nor very unlikely tokens count for much.

    Returns:
      [..., T].

    Example:
      >>> print(chord_imitation(jnp.log(jnp.array([0.5, 0.1])), phi=True))  # 0.25 log 2, and 0.09 log 10
      [0.173 0.207]
    """
    if not phi:
        return -logprobs
    probability = jax.lax.stop_gradient(jnp.exp(logprobs))
    return -logprobs * (probability * (1 - probability))


def chord_schedule(step: Array, *, peak: float = 0.1, valley: float = 0.1, warmup: int = 0, decay: int = 200) -> Array:
    """CHORD's `mu`, the share of the loss that is imitation: a linear rise to `peak`, then a cosine to `valley`.

    "On-Policy RL Meets Off-Policy Experts". CHORD-mu has a peak of 0.9 and a valley of 0.05.

    Args:
      step: [...], the training step, from 1.
      peak: the share after the warm-up.
      valley: the share after the decay.
      warmup: the steps of the rise.
      decay: the steps of the cosine.

    Returns:
      [...].

    Example:
      >>> print(chord_schedule(jnp.array([1, 11, 99]), peak=0.9, valley=0.1, decay=20))
      [0.9 0.5 0.1]
    """
    rising = peak * (step - 1) / max(warmup, 1)
    decayed = jnp.clip((step - 1 - warmup) / max(decay, 1), 0, 1)
    falling = valley + (peak - valley) * (1 + jnp.cos(jnp.pi * decayed)) / 2
    return jnp.where(step - 1 < warmup, rising, falling)


@in_float32
def a_lol(logprobs: Array, ref_logprobs: Array, mask: Array, rewards: Array, *, clip: float = 0.9) -> Array:
    """A-LoL's loss: a response's negative log-likelihood, times its advantage and its clipped ratio to the reference.

    "Advantage-based Offline Policy Gradients", arXiv:2305.14718. The ratio gets no gradient.

    Args:
      logprobs: [..., T].
      ref_logprobs: [..., T].
      mask: [..., T].
      rewards: [...], the responses' advantages.
      clip: how far from 1 the ratio may go.

    Returns:
      [...] float32.

    Example:
      >>> print(a_lol(jnp.array([-1.0]), jnp.array([-5.0]), jnp.array([True]), 2.0))  # the ratio is clipped to 1.9
      3.8
    """
    ratio = jnp.exp(sequence_log_ratio(logprobs, ref_logprobs, mask))
    weight = jax.lax.stop_gradient(jnp.clip(ratio, 1 - clip, 1 + clip))
    return -rewards * weight * summed_logprobs(logprobs, mask)


@in_float32
def reverse_kl(logprobs: Array, sampler_logprobs: Array, teacher_logprobs: Array) -> Array:
    """On-policy distillation's loss, whose expected gradient is that of KL(policy || teacher) at each visited prefix.

    "On-Policy Distillation" (Thinking Machines, 2025). It is the policy gradient with `teacher_logprobs - logprobs` as
    each token's advantage.

    Args:
      logprobs: [..., T].
      sampler_logprobs: [..., T], under the policy that sampled.
      teacher_logprobs: [..., T], of the same tokens.

    Returns:
      [..., T] float32.

    Example:
      >>> logprobs = jnp.array([-1.0, -1.0])
      >>> print(reverse_kl(logprobs, logprobs, jnp.array([-1.0, -3.0])))
      [0. 2.]
    """
    chex.assert_equal_shape([logprobs, teacher_logprobs])
    return jax.lax.stop_gradient(logprobs - teacher_logprobs) * jnp.exp(log_ratio(logprobs, sampler_logprobs))


@in_float32
def align_distil(logprobs: Array, dpo: Array, reverse_dpo: Array, *, beta: float = 0.1, reach: float = 15.0) -> Array:
    """AlignDistil's loss: the KL to a teacher that extrapolates from a reverse DPO model, through a DPO model.

    "AlignDistil", arXiv:2503.02832. It reads the whole vocabulary, so a recipe uses it as a readout.

    Args:
      logprobs: [..., V], under the policy.
      dpo: [..., V], log-probabilities under a model trained by DPO.
      reverse_dpo: [..., V], under one trained on the swapped preferences.
      beta: the KL is multiplied by this, and divided by the extrapolation's strength.
      reach: that strength is this times the L1 distance of the two models' distributions, plus 0.001.

    Returns:
      [...].

    Example:
      >>> agreed = jnp.log(jnp.array([0.5, 0.5]))  # the strength is 0.001, and the KL is log 2
      >>> print(align_distil(jnp.array([0.0, -50.0]), agreed, agreed, beta=0.001))
      0.693
    """
    chex.assert_equal_shape_suffix([logprobs, dpo, reverse_dpo], 1)
    strength = reach * jnp.abs(jnp.exp(dpo) - jnp.exp(reverse_dpo)).sum(-1) + 1e-3
    teacher = jax.nn.log_softmax(dpo + strength[..., None] * (dpo - reverse_dpo))
    return beta / strength * (jnp.exp(logprobs) * (logprobs - teacher)).sum(-1)
