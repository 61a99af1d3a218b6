"""Policy losses with no clip, which hold the step by a penalty or by regression."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages import gae
from rljax.advantages.precision import in_float32
from rljax.losses._clipping import reinforce
from rljax.losses._kl import kl
from rljax.losses._log_ratios import log_ratio


@in_float32
def opmd(logprobs: Array, old_logprobs: Array, advantages: Array, mask: Array, *, tau: float = 0.1) -> Array:
    """Online policy mirror descent: REINFORCE on a whole response, plus `tau / 2` times its squared log-ratio.

    "Kimi k1.5", arXiv:2501.12599, from the report's description only. The default `tau` is our own choice.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      advantages: broadcastable to [..., T].
      mask: [..., T].
      tau: the penalty's weight.

    Returns:
      [...] float32, the loss of each response.

    Example:
      >>> print(opmd(jnp.array([-1.0, -2.0]), jnp.array([-2.0, -3.0]), 1.0, jnp.ones(2, bool)))  # 3 + 0.05 * 2**2
      3.2
    """
    chex.assert_equal_shape([logprobs, old_logprobs, mask])
    moved = (logprobs - old_logprobs).sum(-1, where=mask)
    return reinforce(logprobs, advantages).sum(-1, where=mask) + tau / 2 * moved**2


@in_float32
def mdpo(logprobs: Array, old_logprobs: Array, advantages: Array, progress: Array) -> Array:
    """MDPO's loss: the unclipped surrogate, plus the KL to the old policy over a step size of `1 - progress`.

    "Mirror Descent Policy Optimization", arXiv:2005.09814. The paper takes the KL exactly. Here it is estimated from
    the sampled tokens, with the same gradient on average.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      advantages: broadcastable to [..., T].
      progress: the share of the run that is over, from 0 to below 1.

    Returns:
      [..., T] float32.

    Example:
      >>> print(mdpo(jnp.array([0.0, 1.0]), jnp.zeros(2), jnp.array([3.0, 0.0]), 0.5))  # the second is e * (1/e) / 0.5
      [-3. 2.]
    """
    ratio = jnp.exp(log_ratio(logprobs, old_logprobs))
    return ratio * (kl(logprobs, old_logprobs) / (1 - progress) - advantages)


@in_float32
def rover(
    logprobs: Array, old_logprobs: Array, mean_logprob: Array, old_mean_logprob: Array, advantages: Array, mask: Array
) -> Array:
    """ROVER's loss: the squared Bellman error of the uniform policy, with `logprobs - old_logprobs` as a token's Q.

    "Random Policy Valuation is Enough for LLM Reasoning". The target is the advantage plus the mean Q over the
    vocabulary at the policy's next token, and gets no gradient.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      mean_logprob: [..., T], the mean log-probability over the vocabulary at each token.
      old_mean_logprob: [..., T], the same before the update.
      advantages: broadcastable to [..., T].
      mask: [..., T].

    Returns:
      [..., T].

    Example:
      >>> zeros = jnp.zeros(2)
      >>> print(rover(jnp.array([0.5, 0.5]), zeros, jnp.array([9.0, 0.5]), zeros, 1.0, jnp.ones(2, bool)))
      [1. 0.25]
    """
    chex.assert_equal_shape([logprobs, mean_logprob, mask])
    mean_q = jnp.where(mask, mean_logprob - old_mean_logprob, 0.0)
    _, next_mean_q = gae(jnp.zeros_like(mean_q), mean_q, mask, lam=0.0)  # which steps over observations
    return jnp.square(logprobs - old_logprobs - jax.lax.stop_gradient(advantages + next_mean_q))
