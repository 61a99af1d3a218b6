"""Credit for each token."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.advantages._turns import by_turn, to_tokens, turn_ends, turn_starts


def token_rewards(
    rewards: ArrayLike, mask: ArrayLike, turn_rewards: ArrayLike | None = None, turn_ids: ArrayLike | None = None
) -> jax.Array:
    """Puts each of `rewards` [...] on the last token that `mask` [..., T] has. Float32 [..., T], zero elsewhere.

    With `turn_rewards` [..., K] and `turn_ids` [..., T], each turn's reward goes on its own last token, and only the
    rest of the reward on the last of all.
    """
    mask = jnp.asarray(mask, bool)
    last = mask & (mask.cumsum(-1) == mask.sum(-1, keepdims=True))
    placed = jnp.zeros(mask.shape)
    if turn_rewards is not None and turn_ids is not None:
        placed = jnp.where(turn_ends(mask, turn_ids) & ~last, to_tokens(turn_rewards, turn_ids), 0.0)
    return jnp.where(last, (jnp.asarray(rewards, jnp.float32) - placed.sum(-1))[..., None], placed)


def gae(
    token_rewards: ArrayLike,
    values: ArrayLike,
    mask: ArrayLike,
    bootstrap: ArrayLike | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """Generalised advantage estimation. It steps over masked tokens, such as observations.

    Schulman et al. 2016, "High-Dimensional Continuous Control Using Generalized Advantage Estimation",
    arXiv:1506.02438.

    Args:
      token_rewards: [..., T].
      values: [..., T], each of the text before its token.
      mask: [..., T].
      bootstrap: [..., T], true where `values` has the value at which a limit cut the episode off. Without one,
        nothing follows the last token.
      gamma: the discount; or [..., T], that after each token, which is 0 where one of several episodes ends.
      lam: from 0, which trusts the next value, to 1, which trusts the rewards.

    Returns:
      Advantages, not whitened, and returns: each [..., T] float32, zero outside the mask, and without a gradient.
    """
    mask = jnp.asarray(mask, bool)
    final = 0.0 if bootstrap is None else jnp.where(jnp.asarray(bootstrap, bool), values, 0.0).sum(-1)
    rewards, values = (jnp.where(mask, jnp.asarray(x, jnp.float32), 0.0) for x in (token_rewards, values))
    chex.assert_equal_shape([rewards, values, mask])

    def back(later: tuple[jax.Array, jax.Array], now: tuple[jax.Array, ...]) -> tuple[tuple[jax.Array, ...], jax.Array]:
        (next_value, next_advantage) = later
        (reward, value, real, discount) = now
        advantage = reward + discount * (next_value + lam * next_advantage) - value
        return (jnp.where(real, value, next_value), jnp.where(real, advantage, next_advantage)), advantage

    discounts = jnp.broadcast_to(jnp.asarray(gamma, jnp.float32), mask.shape)
    zeros = 0 * (rewards + values).sum(-1)
    steps = tuple(jnp.moveaxis(x, -1, 0) for x in (rewards, values, mask, discounts))
    _, advantages = jax.lax.scan(back, (zeros + final, zeros), steps, reverse=True)  # type: ignore[arg-type]
    advantages = jnp.where(mask, jnp.moveaxis(advantages, 0, -1), 0.0)
    return jax.lax.stop_gradient((advantages, advantages + values))


def turn_gae(
    token_rewards: ArrayLike,
    values: ArrayLike,
    mask: ArrayLike,
    turn_ids: ArrayLike,
    bootstrap: ArrayLike | None = None,
    *,
    gamma: float = 0.95,
    lam: float = 0.95,
) -> tuple[jax.Array, jax.Array]:
    """`gae` over turns. A turn's value is the one before its first token, and all its tokens get its advantage.

    The inputs, and the advantages and returns, are [..., T]. `gamma` and `lam` apply once for each turn.
    """
    starts = turn_starts(mask, turn_ids)
    rewards = to_tokens(by_turn(token_rewards, mask, turn_ids), turn_ids)
    advantages, returns = (
        jnp.where(jnp.asarray(mask, bool), to_tokens(by_turn(x, starts, turn_ids), turn_ids), 0.0)
        for x in gae(rewards, values, starts, bootstrap, gamma=gamma, lam=lam)
    )
    return advantages, returns


def whiten(x: ArrayLike, mask: ArrayLike, *, eps: float = 1e-8) -> jax.Array:
    """`(x - mean) / sqrt(variance + eps)`, by the mean and sample variance of all that `mask` has.

    `x`, `mask` and the float32 result are [...]. The statistics run over every axis, and the rest is zero.
    """
    mask = jnp.asarray(mask, bool)
    x = jnp.asarray(x, jnp.float32)
    chex.assert_equal_shape([x, mask])
    shifted = jnp.where(mask, x - x.max(where=mask, initial=-jnp.inf), 0.0)  # so that equal values give exact zeros
    centred = jnp.where(mask, shifted - shifted.sum() / jnp.maximum(mask.sum(), 1), 0.0)
    return centred * jax.lax.rsqrt(jnp.square(centred).sum() / jnp.maximum(mask.sum() - 1, 1) + eps)
