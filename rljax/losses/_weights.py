"""Loss aggregation, as weights.

A step's loss is `sum(weights * loss)`. The weights are made once for the whole step, so the loss does not depend on how
the step is cut into micro-batches.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def token_mean(mask: ArrayLike) -> jax.Array:
    """Weights under which every token counts the same.

    Yu et al. 2025, "DAPO", arXiv:2503.14476. `mask` and the float32 weights are [..., T]. An empty mask gives zeros.

    Example:
      >>> print(token_mean([[True, True], [True, False]]))
      [[0.333 0.333] [0.333 0.]]
    """
    mask = jnp.asarray(mask, jnp.float32)
    return mask / jnp.maximum(mask.sum(), 1)


def sequence_mean(mask: ArrayLike) -> jax.Array:
    """Weights for a mean over each response's tokens, and then over the responses that have any.

    Shao et al. 2024, "DeepSeekMath", arXiv:2402.03300. `mask` and the float32 weights are [..., T].

    Example:
      >>> print(sequence_mean([[True, True], [True, False]]))
      [[0.25 0.25] [0.5 0.]]
    """
    mask = jnp.asarray(mask, jnp.float32)
    lengths = mask.sum(-1, keepdims=True)
    return mask / jnp.maximum(lengths, 1) / jnp.maximum((lengths > 0).sum(), 1)


def sequence_sum(mask: ArrayLike) -> jax.Array:
    """Weights for a sum over each response's tokens, and a mean over the responses that have any.

    This is the textbook policy gradient. `mask` and the float32 weights are [..., T].

    Example:
      >>> print(sequence_sum([[True, True], [True, False]]))
      [[0.5 0.5] [0.5 0.]]
    """
    mask = jnp.asarray(mask, jnp.float32)
    return mask / jnp.maximum(mask.any(-1).sum(), 1)


def constant_length(mask: ArrayLike, max_length: ArrayLike | None = None) -> jax.Array:
    """Dr. GRPO's weights: `sequence_sum`, divided by a constant length limit, so that no length is favoured.

    Liu et al. 2025, "Understanding R1-Zero-Like Training", arXiv:2503.20783. `mask` and the float32 weights are
    [..., T], and `max_length` is one number, by default T.

    Example:
      >>> print(constant_length([[True, True], [True, False]], 5))
      [[0.1 0.1] [0.1 0.]]
    """
    return sequence_sum(mask) / (jnp.shape(mask)[-1] if max_length is None else max_length)


def prompt_mean(mask: ArrayLike) -> jax.Array:
    """Weights under which every group that has a token counts the same. They suit a loss with one value a prompt.

    `mask` and the float32 weights are [..., G, T].

    Example:
      >>> print(prompt_mean([[[True], [True]], [[True], [False]]]))
      [[[0.25] [0.25]] [[0.5] [0.]]]
    """
    mask = jnp.asarray(mask, jnp.float32)
    tokens = mask.sum((-2, -1), keepdims=True)
    return mask / jnp.maximum(tokens, 1) / jnp.maximum((tokens > 0).sum(), 1)


def pair_mean(mask: ArrayLike, beats: ArrayLike) -> jax.Array:
    """`prompt_mean` over the groups that hold a preference, however many pairs each has.

    `mask` and the float32 weights are [..., G, T], and `beats` is [..., G, G].

    Example:
      >>> beats = jnp.array([[[False, True], [False, False]], [[False, False], [False, False]]])  # the second is tied
      >>> print(pair_mean(jnp.ones((2, 2, 1), bool), beats))
      [[[0.5] [0.5]] [[0.] [0.]]]
    """
    return prompt_mean(jnp.asarray(mask, bool) & jnp.asarray(beats, bool).any((-2, -1), keepdims=True))
