"""Reward shaping over the turns of an episode."""

import chex
import jax.numpy as jnp
from jax import Array

from rljax.advantages._tokens import token_rewards
from rljax.advantages._turns import by_turn, played_turns, to_tokens, turn_ends
from rljax.advantages.precision import in_float32


@in_float32
def gated_rewards(rewards: Array, turn_rewards: Array, mask: Array, turn_ids: Array, *, gate: float = 1.0) -> Array:
    """Gated reward accumulation (G-RA): earlier turns' rewards count only if the outcome reaches the `gate`.

    "Gated Rewards", arXiv:2508.10548, with two levels of priority. The outcome is all of an episode's reward that its
    earlier turns did not earn.

    Args:
      rewards: [...], of whole episodes.
      turn_rewards: [..., K].
      mask: [..., T].
      turn_ids: [..., T].
      gate: the default suits outcomes of 0 and 1.

    Returns:
      [...], the episodes' new rewards.

    Example:
      >>> turn_rewards = jnp.array([[0.25, 1.0], [0.25, 0.0]])
      >>> turn_ids = jnp.array([[0, 1], [0, 1]])
      >>> print(gated_rewards(turn_rewards.sum(-1), turn_rewards, turn_ids >= 0, turn_ids))
      [1.25 0.]
    """
    played = played_turns(mask, turn_ids, turn_rewards.shape[-1])
    has_next = jnp.roll(played, -1, -1).at[..., -1].set(False)
    outcome = rewards - turn_rewards.sum(-1, where=has_next)
    return jnp.where(outcome >= gate - 1e-6, rewards, outcome)


@in_float32
def progress_rewards(scores: Array, legal: Array, mask: Array, turn_ids: Array, grounding: float) -> Array:
    """SPA's reward for each turn: its estimated progress, plus a bonus if its action was legal.

    "SPA-RL: Stepwise Progress Attribution", arXiv:2505.20732. The last turn always counts as legal.

    Args:
      scores: [..., T], the progress estimator's, which count on each turn's last token. See `losses.spa_progress`.
      legal: [..., K] bool.
      mask: [..., T].
      turn_ids: [..., T].
      grounding: the bonus.

    Returns:
      [..., K] float32.

    Example:
      >>> turn_ids = jnp.array([0, 1, 2])
      >>> legal = jnp.array([True, False, False])
      >>> print(progress_rewards(jnp.array([0.1, 0.2, 0.3]), legal, turn_ids >= 0, turn_ids, 0.5))
      [0.6 0.2 0.8]
    """
    chex.assert_equal_shape([scores, mask, turn_ids])
    last_token = token_rewards(1.0, mask) > 0
    grounded = to_tokens(legal, turn_ids) | last_token
    return by_turn(scores + grounding * grounded, turn_ends(mask, turn_ids), turn_ids, turns=legal.shape[-1])
