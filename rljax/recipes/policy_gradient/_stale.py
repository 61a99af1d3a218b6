"""Recipes that correct for samples from older weights, as `config.staleness` gives, or from a sampler that rounds."""

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.marks import compares_group, zero_without
from rljax.recipes._arrays import mean_where
from rljax.recipes._online import like_grpo, online, policy_terms


def tis() -> ConfigDict:
    """GRPO with each token's loss times a truncated importance weight from the sampler to the policy before the update.

    Yao et al. 2025, "Your Efficient RL Framework Secretly Brings You Off-Policy RL Training". The cap of 2 and the
    option `per_sequence` are verl's.
    """
    return like_grpo(losses=policy_terms(weighted_clip, losses.sequence_mean))


def decoupled_ppo() -> ConfigDict:
    """PPO's clip around the policy before the update, with an importance weight from the sampler to that policy.

    Fu et al. 2025, "AReaL", arXiv:2505.24298. As in its code, a token whose weight is above the cap is dropped, and
    still counts in the token mean. Departures: the advantages are GRPO's, not whitened over the batch; a response comes
    from one version of the weights; and a batch has one update until `recipe.minibatches` is set (the paper has 4).
    """
    return like_grpo(losses=policy_terms(weighted_clip, losses.token_mean, cap=5.0, drop=True))


def vcpo() -> ConfigDict:
    """REINFORCE with truncated sequence weights, the baseline of least variance, and a rate that follows the ESS.

    Huang et al. 2026, "Stable Asynchrony: Variance-Controlled Off-Policy RL for LLMs". Departures: the gradient norms
    take a pass of their own, where the authors reuse the update's; and with several updates a batch, the baseline uses
    the weights from before the first.
    """
    return online(
        derive=dict(advantages=least_variance_advantages),
        losses=policy_terms(weighted_reinforce, losses.sequence_mean),
        before_update=dict(rate_scale=root_of_sample_size),
    )


@zero_without("advantages")
def weighted_clip(
    logprobs: Array,
    old_logprobs: Array,
    sampler_logprobs: Array,
    advantages: Array,
    mask: Array,
    *,
    cap: float = 2.0,
    per_sequence: bool = False,
    drop: bool = False,
    low: float = 0.2,
    high: float = 0.2,
) -> Array:
    weights = losses.importance_weights(
        old_logprobs, sampler_logprobs, mask, cap=cap, per_sequence=per_sequence, drop=drop
    )
    return weights * losses.ppo_clip(logprobs, old_logprobs, advantages, low=low, high=high)


@zero_without("advantages")
def weighted_reinforce(
    logprobs: Array, sampler_logprobs: Array, advantages: Array, mask: Array, *, cap: float = 8.0
) -> Array:
    weights = losses.importance_weights(logprobs, sampler_logprobs, mask, cap=cap, per_sequence=True)
    return -weights * advantages * logprobs


@compares_group
def least_variance_advantages(
    rewards: Array, valid: Array, logprobs: Array, sampler_logprobs: Array, mask: Array, grad_norms: Array
) -> Array:
    """`(R - b) / std(R)`, where `b` weighs each reward by (importance weight * gradient norm) squared."""
    logs = 2 * (jnp.where(mask, logprobs - sampler_logprobs, 0.0).sum(-1) + jnp.log(jnp.maximum(grad_norms, 1e-30)))
    centred = advantages.group_relative(rewards, valid, scale=False)  # so that a tied group is exactly zero
    baseline = (jax.nn.softmax(logs, where=valid) * centred).sum(-1, keepdims=True)
    spread = jnp.sqrt(mean_where(jnp.square(centred), valid, -1, keepdims=True))
    return jnp.where(valid, centred - baseline, 0.0) / jnp.where(spread > 1e-8, spread, 1.0)


def root_of_sample_size(logprobs: Array, sampler_logprobs: Array, mask: Array, *, on_policy: float = 1.0) -> Array:
    """`on_policy` is the effective sample size that a synchronous run has."""
    return jnp.sqrt(jnp.minimum(losses.effective_sample_size(logprobs, sampler_logprobs, mask) / on_policy, 1.0))
