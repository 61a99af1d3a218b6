"""Rewards, returns and advantages for each token."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rljax.advantages._masked import whiten
from rljax.advantages._turns import by_turn, to_tokens, turn_ends, turn_starts
from rljax.advantages.precision import in_float32


def token_rewards(
    rewards: ArrayLike, mask: ArrayLike, turn_rewards: ArrayLike | None = None, turn_ids: ArrayLike | None = None
) -> Array:
    """Puts each response's reward on its last masked token.

    Args:
      rewards: [...], of whole responses.
      mask: [..., T].
      turn_rewards: [..., K]. If given, each turn's reward goes on that turn's last token, and the last token of all
        gets only what is left of `rewards`.
      turn_ids: [..., T], needed with `turn_rewards`.

    Returns:
      [..., T] float32, zero on all other tokens.

    Example:
      >>> print(token_rewards(3.0, [True, True, False]))
      [0. 3. 0.]
    """
    mask = jnp.asarray(mask, bool)
    last = mask & (mask.cumsum(-1) == mask.sum(-1, keepdims=True))
    placed = jnp.zeros(mask.shape)
    if turn_rewards is not None and turn_ids is not None:
        placed = jnp.where(turn_ends(mask, turn_ids) & ~last, to_tokens(turn_rewards, turn_ids), 0.0)
    remainder = jnp.asarray(rewards, jnp.float32) - placed.sum(-1)
    return jnp.where(last, remainder[..., None], placed)


def gae(
    token_rewards: ArrayLike,
    values: ArrayLike,
    mask: ArrayLike,
    bootstrap: ArrayLike | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 1.0,
) -> tuple[Array, Array]:
    """Generalised advantage estimation. It steps over tokens outside the mask, such as observations.

    Schulman et al. 2016, "High-Dimensional Continuous Control Using Generalized Advantage Estimation",
    arXiv:1506.02438.

    Args:
      token_rewards: [..., T].
      values: [..., T], each of the text before its token.
      mask: [..., T].
      bootstrap: [..., T], true at the place where `values` holds the value of an episode that a limit cut off.
        In a row without such a place, nothing follows the last token.
      gamma: the discount. It may also be [..., T], the discount after each token, with 0 where an episode ends.
      lam: from 0, which trusts the next value, to 1, which trusts the rewards.

    Returns:
      Advantages, not whitened, and returns: each [..., T] float32, zero outside the mask, and without a gradient.

    Example:
      >>> advantages, returns = gae([0.0, 1.0], [0.25, 0.5], [True, True], lam=0.5)  # the TD errors are 0.25 and 0.5
      >>> print(advantages, returns)
      [0.5 0.5] [0.75 1.]
    """
    mask = jnp.asarray(mask, bool)
    final_value = 0.0 if bootstrap is None else jnp.where(jnp.asarray(bootstrap, bool), values, 0.0).sum(-1)
    rewards = jnp.where(mask, jnp.asarray(token_rewards, jnp.float32), 0.0)
    values = jnp.where(mask, jnp.asarray(values, jnp.float32), 0.0)
    chex.assert_equal_shape([rewards, values, mask])

    def step_back(later: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        next_value, next_advantage = later
        reward, value, counts, discount = now
        advantage = reward + discount * (next_value + lam * next_advantage) - value
        carry = (jnp.where(counts, value, next_value), jnp.where(counts, advantage, next_advantage))
        return carry, advantage

    discounts = jnp.broadcast_to(jnp.asarray(gamma, jnp.float32), mask.shape)
    zeros = 0 * (rewards + values).sum(-1)  # made from the inputs, so that the carry is split over devices as they are
    time_major = tuple(jnp.moveaxis(x, -1, 0) for x in (rewards, values, mask, discounts))
    _, advantages = jax.lax.scan(step_back, (zeros + final_value, zeros), time_major, reverse=True)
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
) -> tuple[Array, Array]:
    """`gae` with a whole turn as one action. All of a turn's tokens get its advantage.

    "RAGEN", arXiv:2504.20073.

    Args:
      token_rewards: [..., T]. A turn's reward is the sum over its tokens.
      values: [..., T]. A turn's value is the one before its first token.
      mask: [..., T].
      turn_ids: [..., T].
      bootstrap: [..., T], as for `gae`.
      gamma: the discount from one turn to the next.
      lam: as for `gae`, from one turn to the next.

    Returns:
      Advantages and returns, each [..., T] float32.

    Example:
      >>> mask = jnp.ones(3, bool)
      >>> advantages, _ = turn_gae([0.0, 0.0, 1.0], jnp.zeros(3), mask, jnp.array([0, 0, 1]), gamma=0.5, lam=1.0)
      >>> print(advantages)
      [0.5 0.5 1.]
    """
    starts = turn_starts(mask, turn_ids)
    rewards = to_tokens(by_turn(token_rewards, mask, turn_ids), turn_ids)
    advantages, returns = gae(rewards, values, starts, bootstrap, gamma=gamma, lam=lam)

    def spread_over_turn(on_starts: Array) -> Array:
        return jnp.where(jnp.asarray(mask, bool), to_tokens(by_turn(on_starts, starts, turn_ids), turn_ids), 0.0)

    return spread_over_turn(advantages), spread_over_turn(returns)


@in_float32
def discounted_returns(token_rewards: Array, mask: Array, *, gamma: float = 0.99) -> Array:
    """The Monte Carlo return from each token on. It steps over tokens outside the mask.

    Args:
      token_rewards: [..., T].
      mask: [..., T].
      gamma: the discount from one masked token to the next.

    Returns:
      [..., T] float32, zero outside the mask.

    Example:
      >>> print(discounted_returns(jnp.array([1.0, 9.0, 4.0]), jnp.array([True, False, True]), gamma=0.5))
      [3. 0. 4.]
    """
    _, returns = gae(token_rewards, jnp.zeros_like(token_rewards), mask, gamma=gamma)
    return returns


@in_float32
def td_targets(token_rewards: Array, v: Array, mask: Array, bootstrap: Array, *, gamma: float = 0.99) -> Array:
    """One-step temporal-difference targets: each token's reward plus the discounted value before the next token.

    They are the targets of Q in "Implicit Language Q-Learning", arXiv:2206.11871.

    Args:
      token_rewards: [..., T].
      v: [..., T], the value of the text before each token.
      mask: [..., T].
      bootstrap: [..., T], as for `gae`.
      gamma: the discount.

    Returns:
      [..., T] float32, zero outside the mask, and without a gradient.

    Example:
      >>> mask = jnp.array([True, True, False])
      >>> print(td_targets(jnp.array([1.0, 2.0, 0.0]), jnp.array([9.0, 4.0, 8.0]), mask, ~mask, gamma=0.5))
      [3. 6. 0.]
    """
    _, returns = gae(token_rewards, v, mask, bootstrap, gamma=gamma, lam=0.0)
    return returns


@in_float32
def reinforce_pp(token_rewards: Array, mask: Array, *, gamma: float = 1.0) -> Array:
    """The advantage of REINFORCE++: each token's return, whitened over the whole batch.

    "REINFORCE++", arXiv:2501.03262.

    Args:
      token_rewards: [..., T], with any KL penalty already in them.
      mask: [..., T].
      gamma: the discount.

    Returns:
      [..., T] float32, zero outside the mask.

    Example:
      >>> print(reinforce_pp(jnp.ones(3), jnp.ones(3, bool)))  # the returns are 3, 2 and 1
      [1. 0. -1.]
    """
    return whiten(discounted_returns(token_rewards, mask, gamma=gamma), mask)
