"""Improving on a policy's actions by a critic's values: weighting them, or moving them."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def advantage_weights(q: ArrayLike, values: ArrayLike, *, beta: float = 3.0, most: float = 100.0) -> jax.Array:
    """The weights with which advantage-weighted regression clones actions, `min(exp(beta * (q - values)), most)`.

    Peng et al. 2019, "Advantage-Weighted Regression", arXiv:1910.00177, as IQL uses it (arXiv:2110.06169).

    Args:
      q: [N], of the recorded actions.
      values: [N], of their observations.
      beta: the inverse temperature. At 0 this is behaviour cloning.
      most: the largest weight.

    Returns:
      [N], without a gradient.

    >>> advantage_weights([1.0, 9.0], [1.0, 1.0]).tolist()
    [1.0, 100.0]
    """
    q = jnp.asarray(q, jnp.float32)
    values = jnp.asarray(values, jnp.float32)
    chex.assert_equal_shape([q, values])
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(beta * (q - values)), most))


def climbed_actions(
    values_of: Callable[[jax.Array], jax.Array], actions: ArrayLike, *, steps: int = 10, step_size: float = 3e-4
) -> tuple[jax.Array, jax.Array]:
    """PA-RL's local search: moves actions up the gradient of their values, and keeps the best point that each passed.

    Mark et al. 2024, "Policy Agnostic RL", arXiv:2412.06685.

    Args:
      values_of: from actions to their values [...], each of which depends on its own action alone.
      actions: [..., numbers], or with further axes such as a chunk's. They stay within [-1, 1].
      steps: of gradient ascent.
      step_size: multiplies the gradient.

    Returns:
      The actions and their values, without gradients.

    >>> found, values = climbed_actions(lambda x: x.sum(-1), [[0.0, 0.75]], steps=2, step_size=0.25)
    >>> found.tolist(), values.tolist()
    ([[0.5, 1.0]], [1.5])
    """
    start = jnp.asarray(actions, jnp.float32)

    def climb(_: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        here, best, best_values = carry
        values, pull_back = jax.vjp(values_of, here)
        (slopes,) = pull_back(jnp.ones_like(values))
        is_better = jnp.expand_dims(values > best_values, range(values.ndim, here.ndim))
        moved = jnp.clip(here + step_size * slopes, -1, 1)
        return moved, jnp.where(is_better, here, best), jnp.maximum(values, best_values)

    lowest = jnp.full(jax.eval_shape(values_of, start).shape, -jnp.inf, jnp.float32)
    _, best, values = jax.lax.fori_loop(0, steps + 1, climb, (start, start, lowest))
    return jax.lax.stop_gradient((best, values))
