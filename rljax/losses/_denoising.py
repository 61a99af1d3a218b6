"""Losses for denoisers, whose T tokens are the steps of a path, or noisy copies of a clean sample."""

import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.precision import in_float32
from rljax.errors import require
from rljax.losses._clipping import ppo_clip
from rljax.losses._preference import logistic, preference_margin
from rljax.marks import compares_group


@in_float32
def step_kl(means: Array, ref_means: Array, deviations: Array, number_weights: Array) -> Array:
    """The exact KL of each step to the reference's, `(mean - ref_mean)^2 / (2 deviation^2)` over a sample's numbers.

    Args:
      means: [..., T, *shape], the only input that gets a gradient.
      ref_means: the same.
      deviations: [..., T]. A step without noise has a KL of 0 here.
      number_weights: [..., T], what each of the D numbers counts for: 1 for their sum, and 1 / D for their mean.

    Returns:
      [..., T].

    Example:
      >>> print(step_kl(jnp.array([[1.0, 3.0]]), jnp.zeros((1, 2)), jnp.array([0.5]), jnp.array([1.0])))
      [20.]
    """
    squares = jax.lax.collapse(jnp.square(means - jax.lax.stop_gradient(ref_means)), deviations.ndim).sum(-1)
    return number_weights * squares / (2 * jnp.square(jnp.where(deviations > 0, deviations, jnp.inf)))


@in_float32
def flow_grpo_kl(
    means: Array, ref_means: Array, deviations: Array, number_weights: Array, times: Array, next_times: Array
) -> Array:
    """Flow-GRPO's penalty as its authors compute it, which is `step_kl` times the step's length in time.

    Liu et al. 2025, "Flow-GRPO", arXiv:2505.05470. `times` and `next_times` are [..., T], as is the result.

    Example:
      >>> ones = jnp.ones(1)
      >>> print(flow_grpo_kl(jnp.array([[1.0, 3.0]]), jnp.zeros((1, 2)), ones / 2, ones, ones, 0.9 * ones))
      [2.]
    """
    return (times - next_times) * step_kl(means, ref_means, deviations, number_weights)


@in_float32
def clip_by_reward(
    logprobs: Array, old_logprobs: Array, advantages_by_reward: Array, *, low: float = 1e-4, high: float = 1e-4
) -> Array:
    """DanceGRPO's loss: the sum of a `ppo_clip` for each reward function.

    Xue et al. 2025, "DanceGRPO", arXiv:2505.07818.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      advantages_by_reward: [..., T, F], each times its reward's weight.
      low: how far below 1 the ratio may go.
      high: how far above 1 the ratio may go.

    Returns:
      [..., T].

    Example:
      >>> print(clip_by_reward(jnp.log(jnp.array([2.0])), jnp.zeros(1), jnp.array([[1.0, -1.0]]), high=0.5))
      [0.5]
    """
    return ppo_clip(logprobs[..., None], old_logprobs[..., None], advantages_by_reward, low=low, high=high).sum(-1)


@compares_group
@in_float32
def prdp(
    logprobs: Array,
    old_logprobs: Array,
    ref_logprobs: Array,
    rewards: Array,
    mask: Array,
    *,
    beta: float = 3e-5,
    clip: float = 1e-4,
) -> Array:
    """PRDP's loss: two paths' difference in log-ratio to the reference should be their difference in reward over beta.

    Deng et al. 2024, "Proximal Reward Difference Prediction", arXiv:2402.08714. A pair's loss is the larger of that
    squared error and the same with each step's log-probability held within `clip` of the old one.

    Args:
      logprobs: [..., G, T], the only input that gets a gradient.
      old_logprobs: [..., G, T], under the policy that sampled.
      ref_logprobs: [..., G, T].
      rewards: [..., G].
      mask: [..., G, T].
      beta: the weight of the KL penalty whose optimum is sought.
      clip: how far a step's log-probability may move.

    Returns:
      [...], the mean over a group's pairs.

    Example:
      >>> logprobs = jnp.array([[1.0], [0.0]])
      >>> print(prdp(logprobs, logprobs, 0 * logprobs, jnp.array([3.0, 0.0]), jnp.ones((2, 1), bool), beta=1.0))
      4.0
    """
    require(beta > 0 and clip >= 0, f"PRDP needs a beta above 0 and a clip from 0 up, not {beta} and {clip}.")
    old_logprobs, ref_logprobs = jax.lax.stop_gradient((old_logprobs, ref_logprobs))
    change = logprobs - old_logprobs
    held = jnp.where(jnp.abs(change) > clip, old_logprobs + clip * jnp.sign(change), logprobs)

    def differences(x: Array) -> Array:
        return x[..., :, None] - x[..., None, :]

    plain = differences((logprobs - ref_logprobs).sum(-1, where=mask))
    clipped = differences((held - ref_logprobs).sum(-1, where=mask))
    wanted = differences(rewards) / beta
    # The difference of the two squared errors. With a small beta they are huge, and float32 cannot tell them apart.
    plain_is_worse = (plain - clipped) * (plain + clipped - 2 * wanted) >= 0
    worse = jnp.square(jnp.where(plain_is_worse, plain, clipped) - wanted)
    valid = mask.any(-1)
    pairs = valid[..., :, None] & valid[..., None, :] & ~jnp.eye(valid.shape[-1], dtype=bool)
    return worse.sum((-2, -1), where=pairs) / jnp.maximum(pairs.sum((-2, -1)), 1)


@in_float32
def diffusion_dpo(logprobs: Array, ref_logprobs: Array, *, beta: float = 5000.0) -> Array:
    """Diffusion-DPO's loss, `-log sigmoid(-beta / 2 (d_w - d_l))`, where d is the denoising error less the reference's.

    Wallace et al. 2023, "Diffusion Model Alignment Using Direct Preference Optimization", arXiv:2311.12908.

    Args:
      logprobs: [..., 2, T], minus the errors, with the preferred sample first. The two share each time and noise.
      ref_logprobs: [..., 2, T].
      beta: the weight of the KL penalty. The errors are means over a sample's numbers, so it grows with their count.

    Returns:
      [...], the mean over the T noisings.

    Example:
      >>> print(diffusion_dpo(jnp.zeros((2, 1)), jnp.zeros((2, 1))))
      0.693
    """
    gains = jnp.swapaxes(logprobs - jax.lax.stop_gradient(ref_logprobs), -1, -2)
    return logistic(beta / 2 * preference_margin(gains)).mean(-1)


@in_float32
def seppo(logprobs: Array, ref_logprobs: Array, *, beta: float = 2000.0, flips: bool = True) -> Array:
    """SePPO's loss: `diffusion_dpo`, but the reference's own sample is pushed down only once the policy leads it.

    Zhang et al. 2024, "Semi-Policy Preference Optimization", arXiv:2410.05255. The policy leads if it denoises the
    preferred sample better than the reference does. Otherwise, as in a tie, both samples are learned.

    Args:
      logprobs: [..., 2, T], minus the errors of the preferred sample and then of the reference's.
      ref_logprobs: [..., 2, T].
      beta: as for `diffusion_dpo`.
      flips: False always pushes the second down.

    Returns:
      [...], the mean over the T noisings.

    Example:
      >>> print(seppo(jnp.array([[-1.0], [1.0]]), jnp.zeros((2, 1)), beta=2.0))  # the two gains are added
      0.693
    """
    preferred, generated = jnp.unstack(logprobs - jax.lax.stop_gradient(ref_logprobs), axis=-2)
    sign = jnp.where(preferred > 0, 1.0, -1.0) if flips else 1.0
    return logistic(beta / 2 * (preferred - sign * generated)).mean(-1)
