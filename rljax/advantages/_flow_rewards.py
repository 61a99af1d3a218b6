"""Credit for tokens, from how far their hidden states stray from those of good solutions."""

import chex
import jax.numpy as jnp
from jax import Array

from rljax.advantages._group import group_relative
from rljax.advantages.precision import in_float32
from rljax.marks import compares_group


@compares_group
@in_float32
def rlfr(
    rewards: Array,
    flow_errors: Array,
    mask: Array,
    valid: Array,
    *,
    coef: float = 0.01,
    threshold: float = 0.6,
    top: int = 15,
) -> Array:
    """RLFR's advantage: GRPO's, less the penalties of this token and of those after it.

    "Extending Reinforcement Learning for LLMs with Flow Environment", arXiv:2510.10201, as in the authors' code. Each
    response's errors are stretched to run from 0 to 1. A token's penalty is `coef` times that, if it is above the
    `threshold` and among the response's `top` largest. No token gets a bonus.

    Args:
      rewards: [..., G].
      flow_errors: [..., G, T], a flow's squared error on each token's hidden state; 0 where it was not measured.
      mask: [..., G, T].
      valid: [..., G].
      coef: the penalty of a response's worst token.
      threshold: from 0 to 1.
      top: the most tokens of a response that are penalised; 0 for no limit.

    Returns:
      [..., G, T] float32, zero outside the mask.

    Example:
      >>> errors = jnp.array([[2.0, 6.0, 5.0, 3.0]])  # stretched, they are 0, 1, 0.75 and 0.25
      >>> print(rlfr(jnp.ones(1), errors, jnp.ones((1, 4), bool), jnp.ones(1, bool), coef=1.0))
      [[-1.75 -1.75 -0.75 0.]]
    """
    chex.assert_equal_shape([flow_errors, mask])
    mask = mask & valid[..., None]
    measured = mask & (flow_errors > 0)
    least = flow_errors.min(-1, keepdims=True, where=measured, initial=jnp.inf)
    excess = jnp.where(measured, flow_errors - least, 0.0)
    largest = excess.max(-1, keepdims=True)
    stretched = excess / jnp.where(largest > 0, largest, 1.0)
    penalised = stretched > threshold
    if top:
        penalised &= stretched.argsort(descending=True).argsort() < top
    penalties = jnp.where(penalised, coef * stretched, 0.0)
    still_to_come = jnp.cumsum(penalties[..., ::-1], -1)[..., ::-1]
    return jnp.where(mask, group_relative(rewards, valid)[..., None] - still_to_come, 0.0)
