"""Terms that keep a policy near another, or keep it varied."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.errors import unknown
from rljax.losses.ratio import log_ratio


def kl(logprobs: ArrayLike, ref_logprobs: ArrayLike, *, estimator: str = "k3") -> jax.Array:
    """An estimate of KL(policy || reference) at each of the policy's own tokens, from `d = logprobs - ref_logprobs`.

    Schulman 2020, "Approximating KL Divergence". `d` is held within +-20.

    | Estimator | Value | Its gradient, as a loss |
    |---|---|---|
    | k1 | `d`; unbiased | Zero on average. It belongs in the reward. |
    | k2 | `d^2 / 2`; biased | That of KL(policy || reference) at each visited prefix |
    | k3 | `exp(-d) + d - 1`; unbiased | That of KL(reference || policy) there. GRPO uses it. |
    | k3+ | k3's | k2's |

    Args:
      logprobs: [..., T], the only input that gets a gradient.
      ref_logprobs: [..., T].
      estimator: from the table.

    Returns:
      [..., T] float32.
    """
    d = log_ratio(logprobs, jax.lax.stop_gradient(ref_logprobs))
    k2 = d**2 / 2
    k3 = jnp.expm1(-d) + d
    estimates = {"k1": d, "k2": k2, "k3": k3, "k3+": k2 + jax.lax.stop_gradient(k3 - k2)}
    if estimator not in estimates:
        raise unknown("KL estimator", estimator, estimates)
    return estimates[estimator]


def entropy_bonus(entropy: ArrayLike) -> jax.Array:
    """`-entropy`, the loss that keeps each token's distribution wide. It and the float32 result are [..., T].

    Mnih et al. 2016, "Asynchronous Methods for Deep Reinforcement Learning", arXiv:1602.01783.
    """
    return -jnp.asarray(entropy, jnp.float32)
