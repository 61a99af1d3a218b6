"""The plain policy gradient, and PPO's losses, which limit how far one batch can move a network."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.errors import require
from rljax.losses.ratio import log_ratio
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
    """
    # Each of these would clip at a ratio of 1, and so silently drop every advantage of one sign.
    for name, width in (("low", low), ("high", high)):
        require(not isinstance(width, int | float) or width >= 0, f"{name} is a distance from 1, so not {width}.")
    require(not isinstance(dual, int | float) or dual > 1, f"dual must be above 1, or inf for none, not {dual}.")
    ratio = jnp.exp(log_ratio(logprobs, jax.lax.stop_gradient(old_logprobs)))
    advantages = jax.lax.stop_gradient(jnp.asarray(advantages, jnp.float32))
    # Not `maximum`, which halves the gradient of a ratio that sits exactly on a bound.
    clipped = jnp.where(advantages > 0, ratio > 1 + high, ratio < 1 - low)
    most = jnp.where(advantages < 0, dual, math.inf)
    return -advantages * jnp.where(clipped, jnp.clip(ratio, 1 - low, 1 + high), jnp.minimum(ratio, most))


@zero_without("advantages")
def reinforce(logprobs: ArrayLike, advantages: ArrayLike) -> jax.Array:
    """`-advantages * logprobs`, with no ratio and no clip.

    Williams 1992, "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning".
    `logprobs` and the float32 result are [..., T]. `advantages` broadcast to that, and get no gradient.
    """
    return -jax.lax.stop_gradient(jnp.asarray(advantages, jnp.float32)) * jnp.asarray(logprobs, jnp.float32)


def value_clip(values: ArrayLike, old_values: ArrayLike, returns: ArrayLike, *, clip: float = 0.5) -> jax.Array:
    """Half the squared error of `values`, or that of `values` held within `clip` of the old ones if larger.

    Engstrom et al. 2020, "Implementation Matters in Deep Policy Gradients", arXiv:2005.12729, describe it. The inputs
    and the float32 result are [..., T], and only `values` gets a gradient. `math.inf` turns the clip off.
    """
    values, old, returns = (
        jnp.asarray(x, jnp.float32) for x in (values, *jax.lax.stop_gradient((old_values, returns)))
    )
    error = values - returns
    held = jnp.clip(values, old - clip, old + clip) - returns
    return 0.5 * jnp.where(jnp.abs(held) > jnp.abs(error), held, error) ** 2
