"""Importance sampling, for responses that were sampled by another policy than the one being trained."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.advantages.precision import in_float32
from rljax.errors import require
from rljax.losses._clipping import ppo_clip
from rljax.losses._log_ratios import log_ratio
from rljax.marks import zero_without


def importance_weights(
    logprobs: ArrayLike,
    sampler_logprobs: ArrayLike,
    mask: ArrayLike,
    *,
    cap: float = 2.0,
    per_sequence: bool = False,
    drop: bool = False,
) -> jax.Array:
    """Truncated importance weights, `min(exp(logprobs - sampler_logprobs), cap)`, without a gradient.

    Ionides 2008, "Truncated Importance Sampling". The log-ratio is held within +-20.

    Args:
      logprobs: [..., T], under the policy that the samples should have come from.
      sampler_logprobs: [..., T], under the one that they did come from.
      mask: [..., T].
      cap: the largest weight. There is no smallest.
      per_sequence: gives every token the ratio of its whole row, in place of its own.
      drop: gives a weight above the cap the value 0, in place of the cap.

    Returns:
      [..., T] float32, zero outside the mask.

    Example:
      >>> print(importance_weights(jnp.log(jnp.array([0.5, 3.0])), jnp.zeros(2), [True, True]))
      [0.5 2.]
    """
    require(not isinstance(cap, int | float) or cap > 0, f"cap must be above 0, or inf for none, not {cap}.")
    weights = jnp.exp(_log_weights(logprobs, sampler_logprobs, mask, per_sequence))
    return jnp.where(jnp.asarray(mask, bool), jnp.where(weights > cap, 0.0 if drop else cap, weights), 0.0)


@zero_without("advantages")
@in_float32
def importance_weighted_clip(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    sampler_logprobs: jax.Array,
    advantages: jax.Array,
    mask: jax.Array,
    *,
    cap: float = 2.0,
    per_sequence: bool = False,
    drop: bool = False,
    low: float = 0.2,
    high: float = 0.2,
) -> jax.Array:
    """The loss of TIS and of decoupled PPO: `ppo_clip`, times an importance weight from the sampler to the old policy.

    Yao et al. 2025, "Your Efficient RL Framework Secretly Brings You Off-Policy RL Training"; and Fu et al. 2025,
    "AReaL", arXiv:2505.24298.

    Args:
      logprobs: [..., T], the only input that gets a gradient.
      old_logprobs: [..., T], under the policy before the update.
      sampler_logprobs: [..., T], under the policy that sampled.
      advantages: broadcastable to [..., T].
      mask: [..., T].
      cap, per_sequence, drop: as for `importance_weights`.
      low, high: as for `ppo_clip`.

    Returns:
      [..., T] float32.

    Example:
      >>> sampler, old, new = jnp.log(jnp.array([[0.2], [0.3], [0.33]]))  # a weight of 1.5, and a ratio of 1.1
      >>> print(importance_weighted_clip(new, old, sampler, 1.0, jnp.array([True])))
      [-1.65]
    """
    weights = importance_weights(old_logprobs, sampler_logprobs, mask, cap=cap, per_sequence=per_sequence, drop=drop)
    return weights * ppo_clip(logprobs, old_logprobs, advantages, low=low, high=high)


@zero_without("advantages")
@in_float32
def importance_weighted_reinforce(
    logprobs: jax.Array, sampler_logprobs: jax.Array, advantages: jax.Array, mask: jax.Array, *, cap: float = 8.0
) -> jax.Array:
    """VCPO's loss: REINFORCE, times the truncated importance weight of the whole response.

    Huang et al. 2026, "Stable Asynchrony: Variance-Controlled Off-Policy RL for LLMs".

    Args:
      logprobs: [..., T]. The weight passes no gradient to it.
      sampler_logprobs: [..., T], under the policy that sampled.
      advantages: broadcastable to [..., T].
      mask: [..., T].
      cap: the largest weight.

    Returns:
      [..., T] float32.

    Example:
      >>> logprobs = jnp.array([-1.0, -2.0])  # e times as likely as when sampled, which the cap makes 2
      >>> print(importance_weighted_reinforce(logprobs, logprobs - 0.5, 1.0, jnp.ones(2, bool), cap=2.0))
      [2. 4.]
    """
    weights = importance_weights(logprobs, sampler_logprobs, mask, cap=cap, per_sequence=True)
    return -weights * advantages * logprobs


def effective_sample_size(logprobs: ArrayLike, sampler_logprobs: ArrayLike, mask: ArrayLike) -> jax.Array:
    """The effective sample size as a share, `sum(w)^2 / (n sum(w^2))`, of n responses' untruncated weights `w`.

    Kong 1992, "A Note on Importance Sampling using Standardized Weights".

    Args:
      logprobs: [..., T], under the policy that the samples should have come from.
      sampler_logprobs: [..., T], under the one that they did come from.
      mask: [..., T]. Rows without a token do not count.

    Returns:
      One number, without a gradient: 1 for the policy's own samples or for none, and 1/n if one outweighs all others.

    Example:
      >>> print(effective_sample_size(jnp.log(jnp.array([[1.0], [3.0]])), jnp.zeros((2, 1)), [[True], [True]]))
      0.8
    """
    mask = jnp.asarray(mask, bool)
    difference = jnp.asarray(logprobs, jnp.float32) - jnp.asarray(sampler_logprobs, jnp.float32)
    log_weights = jnp.where(mask, jax.lax.stop_gradient(difference), 0.0).sum(-1)
    counted = mask.any(-1)
    shares = jax.nn.softmax(log_weights, axis=None, where=counted)
    return jnp.where(counted.any(), 1 / jnp.maximum(counted.sum() * jnp.square(shares).sum(), 1), 1.0)


@in_float32
def ess_rate_scale(
    logprobs: jax.Array, sampler_logprobs: jax.Array, mask: jax.Array, *, on_policy: float = 1.0
) -> jax.Array:
    """VCPO's factor on the learning rate: the square root of the effective sample size, at most 1.

    Huang et al. 2026, "Stable Asynchrony: Variance-Controlled Off-Policy RL for LLMs".

    Args:
      logprobs, sampler_logprobs, mask: [..., T], as for `effective_sample_size`.
      on_policy: the effective sample size that a synchronous run has, by which this one's is divided.

    Returns:
      One number.

    Example:
      >>> logprobs = jnp.array([[0.0], [-50.0], [-50.0], [-50.0]])  # one response of four has all the weight
      >>> print(ess_rate_scale(logprobs, jnp.zeros((4, 1)), jnp.ones((4, 1), bool)))
      0.5
    """
    return jnp.sqrt(jnp.minimum(effective_sample_size(logprobs, sampler_logprobs, mask) / on_policy, 1.0))


def _log_weights(logprobs: ArrayLike, sampler_logprobs: ArrayLike, mask: ArrayLike, per_sequence: bool) -> jax.Array:
    """The log importance weight of each token [..., T], or of each response [..., 1]."""
    mask = jnp.asarray(mask, bool)
    target = jnp.where(mask, jnp.asarray(logprobs, jnp.float32), 0.0)
    source = jnp.where(mask, jnp.asarray(sampler_logprobs, jnp.float32), 0.0)
    if per_sequence:
        target = (target - source).sum(-1, keepdims=True)
        source = jnp.zeros_like(target)
    return jax.lax.stop_gradient(log_ratio(target, source))
