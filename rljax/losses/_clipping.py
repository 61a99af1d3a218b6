"""Policy losses that limit how far one batch can move the policy."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.losses._ratio import log_ratio
from rljax.types import zero_without


@zero_without("advantages")
def ppo_clip(
    logprobs: ArrayLike, old_logprobs: ArrayLike, advantages: ArrayLike, *, low: float = 0.2, high: float = 0.2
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

    Returns:
      [..., T] float32, the loss of each token.
    """
    ratio = jnp.exp(log_ratio(logprobs, jax.lax.stop_gradient(old_logprobs)))
    advantages = jax.lax.stop_gradient(jnp.asarray(advantages, jnp.float32))
    # Not `maximum`, which halves the gradient of a ratio that sits exactly on a bound.
    clipped = jnp.where(advantages > 0, ratio > 1 + high, ratio < 1 - low)
    return -advantages * jnp.where(clipped, jnp.clip(ratio, 1 - low, 1 + high), ratio)
