"""The plain policy gradient, and PPO's clip, which limits how far one batch can move the policy."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.errors import require
from rljax.losses._log_ratios import log_ratio
from rljax.marks import zero_without


@zero_without("advantages")
def ppo_clip(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    *,
    low: float = 0.2,
    high: float = 0.2,
    dual: float = math.inf,
) -> jax.Array:
    """PPO's clipped surrogate, `max(-A r, -A clip(r, 1 - low, 1 + high))` with `r = exp(logprobs - old_logprobs)`.

    Schulman et al. 2017, "Proximal Policy Optimization Algorithms", arXiv:1707.06347. The log-ratio is held within
    +-20, which the paper does not do.

    Args:
      logprobs: [..., T], the only input that gets a gradient.
      old_logprobs: [..., T], under the policy before the update.
      advantages: broadcastable to [..., T].
      low: how far below 1 the ratio may go.
      high: how far above 1 the ratio may go.
      dual: the most that the ratio counts for where the advantage is negative (Ye et al. 2020, arXiv:1912.09729).
        It must be above 1.

    Returns:
      [..., T] float32, the loss of each token.

    Example:
      >>> logprobs = jnp.log(jnp.array([1.1, 2.0, 2.0]))
      >>> print(ppo_clip(logprobs, jnp.zeros(3), [1.0, 1.0, -1.0]))  # only the second is clipped
      [-1.1 -1.2 2.]
    """
    # Each of these would clip at a ratio of 1, and so silently drop every advantage of one sign.
    for name, width in (("low", low), ("high", high)):
        require(
            not isinstance(width, int | float) or width >= 0,
            f"{name} is the clip's distance from 1, so it must be 0 or more, not {width}.",
        )
    require(not isinstance(dual, int | float) or dual > 1, f"dual must be above 1, or inf for none, not {dual}.")
    ratio = jnp.exp(log_ratio(logprobs, jax.lax.stop_gradient(old_logprobs)))
    advantages = jax.lax.stop_gradient(jnp.asarray(advantages, jnp.float32))
    # Not `maximum`, which halves the gradient of a ratio that sits exactly on a bound.
    clipped = jnp.where(advantages > 0, ratio > 1 + high, ratio < 1 - low)
    dual_cap = jnp.where(advantages < 0, dual, math.inf)
    return -advantages * jnp.where(clipped, jnp.clip(ratio, 1 - low, 1 + high), jnp.minimum(ratio, dual_cap))


@zero_without("advantages")
def reinforce(logprobs: ArrayLike, advantages: ArrayLike) -> jax.Array:
    """The plain policy gradient's loss, `-advantages * logprobs`, with no ratio and no clip.

    Williams 1992, "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning".

    Args:
      logprobs: [..., T], the only input that gets a gradient.
      advantages: broadcastable to [..., T].

    Returns:
      [..., T] float32.

    Example:
      >>> print(reinforce([-1.0, -2.0], 0.5))
      [0.5 1.]
    """
    return -jax.lax.stop_gradient(jnp.asarray(advantages, jnp.float32)) * jnp.asarray(logprobs, jnp.float32)
