"""Estimators of the KL divergence from a reference policy."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.losses._ratio import log_ratio


def kl_k3(logprobs: ArrayLike, ref_logprobs: ArrayLike) -> jax.Array:
    """GRPO's KL term, `exp(-d) + d - 1` with `d = logprobs - ref_logprobs`.

    Schulman 2020, "Approximating KL Divergence". On the policy's own samples its mean is KL(policy || reference), while
    its gradient is that of KL(reference || policy) at each visited prefix. `d` is held within +-20.

    Args:
      logprobs: [..., T], the only input that gets a gradient.
      ref_logprobs: [..., T].

    Returns:
      [..., T] float32.
    """
    difference = log_ratio(logprobs, jax.lax.stop_gradient(ref_logprobs))
    return jnp.expm1(-difference) + difference
