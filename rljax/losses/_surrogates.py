"""Surrogate losses that replace PPO's clip with another limit on the step.

Throughout, `r` is the probability ratio `exp(logprobs - old_logprobs)`, and `A` is the advantage.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages import by_turn, masked_mean, to_tokens
from rljax.advantages.precision import in_float32
from rljax.losses._clipping import ppo_clip, reinforce
from rljax.losses._importance import importance_weights
from rljax.losses._log_ratios import log_ratio
from rljax.marks import zero_without


@zero_without("advantages")
@in_float32
def gspo(
    logprobs: Array, old_logprobs: Array, advantages: Array, mask: Array, *, low: float = 3e-4, high: float = 4e-4
) -> Array:
    """GSPO's loss: PPO's clip on one ratio for a whole response, the geometric mean of its tokens' ratios.

    "Group Sequence Policy Optimization", arXiv:2507.18071.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      advantages: [..., T], or [..., 1].
      mask: [..., T].
      low: how far below 1 the ratio may go.
      high: how far above 1 the ratio may go.

    Returns:
      Float32, in the shape of `advantages`. Its weights are `sequence_mean`.

    Example:
      >>> logprobs = jnp.log(jnp.array([4.0, 1.0]))  # whose geometric mean is 2
      >>> print(gspo(logprobs, jnp.zeros(2), jnp.array([-1.0, -1.0]), jnp.ones(2, bool)))
      [2. 2.]
    """
    chex.assert_equal_shape([logprobs, old_logprobs, mask])
    mean_log_ratio = masked_mean(logprobs - old_logprobs, mask, -1, keepdims=True)
    return ppo_clip(mean_log_ratio, jnp.zeros_like(mean_log_ratio), advantages, low=low, high=high)


@zero_without("advantages")
@in_float32
def turn_clip(
    logprobs: Array, old_logprobs: Array, advantages: Array, mask: Array, turn_ids: Array, *, clip: float = 0.2
) -> Array:
    """PPO's clip on one ratio for each turn, the product of its tokens' ratios.

    As in "Online Process Reward Learning (iStar)", arXiv:2509.19199.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      advantages: broadcastable to [..., T].
      mask: [..., T].
      turn_ids: [..., T].
      clip: how far from 1 the ratio may go.

    Returns:
      [..., T] float32. Its weights are `turn_mean`.

    Example:
      >>> logprobs = jnp.log(jnp.array([1.1, 1.1, 1.1]))  # the first turn's ratio is 1.21
      >>> print(turn_clip(logprobs, jnp.zeros(3), 1.0, jnp.ones(3, bool), jnp.array([0, 0, 1])))
      [-1.2 -1.2 -1.1]
    """
    chex.assert_equal_shape([logprobs, old_logprobs, mask, turn_ids])
    turn_log_ratios = to_tokens(by_turn(logprobs - old_logprobs, mask, turn_ids), turn_ids)
    return ppo_clip(turn_log_ratios, jnp.zeros_like(turn_log_ratios), advantages, low=clip, high=clip)


@zero_without("advantages")
@in_float32
def cispo(logprobs: Array, old_logprobs: Array, advantages: Array, mask: Array, *, cap: float = 1.2) -> Array:
    """CISPO's loss: REINFORCE with `min(r, cap)` as a constant weight, so that no token loses its gradient.

    "MiniMax-M1", arXiv:2506.13585.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      advantages: broadcastable to [..., T].
      mask: [..., T].
      cap: the largest weight. The default is verl's.

    Returns:
      [..., T] float32.

    Example:
      >>> print(cispo(jnp.array([-1.0, -1.0]), jnp.array([-1.0, -5.0]), 1.0, jnp.ones(2, bool)))
      [1. 1.2]
    """
    return importance_weights(logprobs, old_logprobs, mask, cap=cap) * reinforce(logprobs, advantages)


@zero_without("advantages")
@in_float32
def sapo(
    logprobs: Array, old_logprobs: Array, advantages: Array, *, positive: float = 1.0, negative: float = 1.05
) -> Array:
    """SAPO's loss, `-A * 4 / tau * sigmoid(tau (r - 1))`: a smooth gate in place of the clip.

    "Soft Adaptive Policy Optimization", arXiv:2511.20347.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      advantages: broadcastable to [..., T].
      positive: `tau` where the advantage is positive.
      negative: `tau` elsewhere. A higher one closes the gate sooner.

    Returns:
      [..., T] float32.

    Example:
      >>> print(sapo(jnp.zeros(2), jnp.zeros(2), jnp.array([1.0, -1.0]), negative=2.0))
      [-2. 1.]
    """
    tau = jnp.where(advantages > 0, positive, negative)
    return -advantages * 4 / tau * jax.nn.sigmoid(tau * jnp.expm1(log_ratio(logprobs, old_logprobs)))


@zero_without("advantages")
@in_float32
def dppo(logprobs: Array, sampler_logprobs: Array, advantages: Array, *, low: float = 0.2, high: float = 0.2) -> Array:
    """DPPO's loss: `-A r`, but 0 where a token's probability has already moved too far in the advantage's direction.

    "Rethinking the Trust Region", arXiv:2602.04879, in its binary total-variation form. The bounds are prime-rl's.

    Args:
      logprobs: [..., T].
      sampler_logprobs: [..., T], under the policy that sampled, to which the ratio is taken.
      advantages: broadcastable to [..., T].
      low: how far a probability may fall.
      high: how far a probability may rise.

    Returns:
      [..., T] float32.

    Example:
      >>> print(dppo(jnp.log(jnp.array([0.1, 0.8])), jnp.log(jnp.array([0.01, 0.5])), 1.0))  # rises of 0.09 and 0.3
      [-10. 0.]
    """
    change = jnp.exp(logprobs) - jnp.exp(sampler_logprobs)
    inside = jnp.where(advantages > 0, change <= high, change >= -low)
    return -advantages * inside * jnp.exp(log_ratio(logprobs, sampler_logprobs))


@zero_without("advantages")
@in_float32
def rec(
    logprobs: Array, old_logprobs: Array, advantages: Array, *, low: float = 0.2, high: float = 0.2, weigh: bool = False
) -> Array:
    """REINFORCE with clipping (REC-OneSide-NoIS): REINFORCE on the tokens that PPO would not clip.

    "Group-Relative REINFORCE Is Secretly an Off-Policy Algorithm".

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      advantages: broadcastable to [..., T].
      low: how far below 1 the ratio may go.
      high: how far above 1 the ratio may go.
      weigh: multiplies by the ratio as a constant, which gives the gradient of `ppo_clip`.

    Returns:
      [..., T] float32.

    Example:
      >>> print(rec(jnp.array([-1.0, -1.0]), jnp.array([-1.1, -2.0]), 1.0))  # only the second is out of range
      [1. 0.]
    """
    ratio = jax.lax.stop_gradient(jnp.exp(log_ratio(logprobs, old_logprobs)))
    inside = jnp.where(advantages > 0, ratio <= 1 + high, ratio >= 1 - low)
    weight = ratio if weigh else 1.0
    return inside * weight * reinforce(logprobs, advantages)


@zero_without("advantages")
@in_float32
def remix(
    logprobs: Array, old_logprobs: Array, sampler_logprobs: Array, advantages: Array, *, clip: float = 0.2
) -> Array:
    """ReMix's mixed-policy clip: the ratio is to the policy that sampled, and is clipped around its old value.

    "Squeeze the Soaked Sponge", from a description of it only.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      sampler_logprobs: [..., T], under the policy that sampled, which may be several batches old.
      advantages: broadcastable to [..., T].
      clip: how far the ratio may move from where it stood before the update.

    Returns:
      [..., T] float32.

    Example:
      >>> print(remix(jnp.log(jnp.array([2.1, 2.5])), jnp.log(jnp.array([2.0, 2.0])), jnp.zeros(2), 1.0))
      [-2.1 -2.2]
    """
    ratio = jnp.exp(log_ratio(logprobs, sampler_logprobs))
    old_ratio = jnp.exp(log_ratio(old_logprobs, sampler_logprobs))
    clipped = jnp.where(advantages > 0, ratio > old_ratio + clip, ratio < old_ratio - clip)
    return -advantages * jnp.where(clipped, jnp.clip(ratio, old_ratio - clip, old_ratio + clip), ratio)


@in_float32
def copo(
    logprobs: Array,
    old_logprobs: Array,
    advantages: Array,
    among_prompts: Array,
    own_share: Array,
    *,
    clip: float = 0.2,
    dual: float = 3.0,
) -> Array:
    """COPO's loss: a blend of PPO's clip under the within-group advantage, and under the prompt's own advantage.

    "COPO", arXiv:2508.04138. `advantages.copo_global` gives `among_prompts` and `own_share`.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      advantages: broadcastable to [..., T], within the group.
      among_prompts: [...], the advantage of each response's prompt among the batch's.
      own_share: [...], the weight of the within-group loss, from 0 to 1.
      clip: how far from 1 the ratio may go.
      dual: as for `ppo_clip`.

    Returns:
      [..., T] float32.

    Example:
      >>> print(copo(jnp.zeros(1), jnp.zeros(1), 1.0, jnp.array(-3.0), jnp.array(0.25)))
      [2.]
    """
    local_loss = ppo_clip(logprobs, old_logprobs, advantages, low=clip, high=clip, dual=dual)
    global_loss = ppo_clip(logprobs, old_logprobs, among_prompts[..., None], low=clip, high=clip, dual=dual)
    return own_share[..., None] * local_loss + (1 - own_share[..., None]) * global_loss
