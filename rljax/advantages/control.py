"""The targets and advantages of control methods. Pure array functions, each with a float32 result.

N counts transitions, C critics, A actions, T steps of time and E environments. A transition's `discounts` is the weight
of what follows it: `gamma ** steps`, or 0 where the episode terminated.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax import advantages

__all__ = [
    "advantage_weights",
    "chunk_gae",
    "chunk_members",
    "climbed_actions",
    "double_q_target",
    "dsac_t_targets",
    "n_step_reward",
    "recoil_target",
    "reference_returns",
    "soft_q_target",
    "td_target",
    "truncated_gae",
]


def td_target(rewards: ArrayLike, discounts: ArrayLike, next_values: ArrayLike) -> jax.Array:
    """The temporal-difference target, `rewards + discounts * next_values`.

    Sutton 1988, "Learning to Predict by the Methods of Temporal Differences".

    Args:
      rewards: [N].
      discounts: [N].
      next_values: [N], of the observations that the transitions led to.

    Returns:
      [N], without a gradient.

    >>> td_target([1.0, 1.0], [0.5, 0.0], [4.0, 4.0]).tolist()
    [3.0, 1.0]
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    discounts = jnp.asarray(discounts, jnp.float32)
    next_values = jnp.asarray(next_values, jnp.float32)
    chex.assert_equal_shape([rewards, discounts, next_values])
    return jax.lax.stop_gradient(rewards + discounts * next_values)


def n_step_reward(
    rewards: ArrayLike, terminated: ArrayLike, valid: ArrayLike, *, gamma: float = 0.99
) -> tuple[jax.Array, jax.Array]:
    """Merges each window of consecutive transitions into the reward and the discount of one.

    Sutton and Barto 2018, "Reinforcement Learning: An Introduction", section 7.1.

    Args:
      rewards: [N, T].
      terminated: [N, T], true where nothing follows a step.
      valid: [N, T], true from the start of a window until its episode, or the data, ends.
      gamma: the discount of one step.

    Returns:
      The discounted sum of the valid rewards [N], and the discount [N] of the value after the last valid step.

    >>> reward, discount = n_step_reward([[1.0, 2.0, 9.0]], [[False] * 3], [[True, True, False]], gamma=0.5)
    >>> reward.tolist(), discount.tolist()
    ([2.0], [0.25])
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    terminated = jnp.asarray(terminated, bool)
    valid = jnp.asarray(valid, bool)
    chex.assert_rank(rewards, 2)
    chex.assert_equal_shape([rewards, terminated, valid])
    total = (rewards * gamma ** jnp.arange(rewards.shape[1])).sum(1, where=valid)
    return total, jnp.where((terminated & valid).any(1), 0.0, gamma ** valid.sum(1))


def double_q_target(
    rewards: ArrayLike, discounts: ArrayLike, next_q: ArrayLike, next_q_selector: ArrayLike
) -> jax.Array:
    """Double Q-learning's target: one network chooses the next action, and another values it.

    van Hasselt et al. 2016, "Deep Reinforcement Learning with Double Q-learning", arXiv:1509.06461.

    Args:
      rewards: [N].
      discounts: [N].
      next_q: [N, A], from the target network.
      next_q_selector: [N, A], from the trained network. With `next_q` here too, this is plain Q-learning's target.

    Returns:
      [N], without a gradient.

    >>> double_q_target([1.0], [0.5], [[2.0, 6.0]], [[1.0, 0.0]]).tolist()
    [2.0]
    """
    next_q = jnp.asarray(next_q, jnp.float32)
    next_q_selector = jnp.asarray(next_q_selector, jnp.float32)
    chex.assert_equal_shape([next_q, next_q_selector])
    chosen = jax.nn.one_hot(next_q_selector.argmax(-1), next_q.shape[-1])
    return td_target(rewards, discounts, (next_q * chosen).sum(-1))


def soft_q_target(
    rewards: ArrayLike, discounts: ArrayLike, next_q: ArrayLike, next_logprobs: ArrayLike, alpha: ArrayLike
) -> jax.Array:
    """Soft actor-critic's target, `rewards + discounts * (next_q - alpha * next_logprobs)`.

    Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", arXiv:1812.05905.

    Args:
      rewards: [N].
      discounts: [N].
      next_q: [N], the least of the target critics' values of a next action that was drawn from the policy.
      next_logprobs: [N], of that action.
      alpha: the temperature, which is the weight of the entropy.

    Returns:
      [N], without a gradient.

    >>> soft_q_target([1.0], [0.5], [2.0], [-4.0], 0.5).tolist()
    [3.0]
    """
    next_q = jnp.asarray(next_q, jnp.float32)
    next_logprobs = jnp.asarray(next_logprobs, jnp.float32)
    chex.assert_equal_shape([next_q, next_logprobs])
    return td_target(rewards, discounts, next_q - alpha * next_logprobs)


def dsac_t_targets(
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_q: ArrayLike,
    next_deviations: ArrayLike,
    next_logprobs: ArrayLike,
    alpha: ArrayLike,
    noise: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """DSAC-T's two targets, both from the target critic with the least mean.

    Duan et al. 2023, "Distributional Soft Actor-Critic with Three Refinements", arXiv:2310.05858.

    Args:
      rewards: [N].
      discounts: [N].
      next_q: [C, N], each target critic's mean return for a next action that was drawn from the target policy.
      next_deviations: [C, N], the standard deviations of those returns.
      next_logprobs: [N], of that action.
      alpha: the temperature.
      noise: [N], standard normal. It is clipped to three deviations, as in the authors' code.

    Returns:
      The expected return [N], and a drawn one [N], without gradients.

    >>> expected, drawn = dsac_t_targets([1.0], [0.5], [[4.0], [2.0]], [[9.0], [2.0]], [-4.0], 0.5, [1.0])
    >>> expected.tolist(), drawn.tolist()
    ([3.0], [4.0])
    """
    next_q = jnp.asarray(next_q, jnp.float32)
    next_deviations = jnp.asarray(next_deviations, jnp.float32)
    chex.assert_equal_shape([next_q, next_deviations])
    expected = soft_q_target(rewards, discounts, next_q.min(0), next_logprobs, alpha)
    deviation = jnp.take_along_axis(next_deviations, next_q.argmin(0)[None], 0)[0]
    return expected, td_target(expected, discounts, deviation * jnp.clip(jnp.asarray(noise), -3, 3))


def recoil_target(
    is_expert: ArrayLike, terminated: ArrayLike, next_values: ArrayLike, *, gamma: float = 0.99, bound: float = 2.0
) -> jax.Array:
    """The target of ReCOIL's critics, which needs no reward.

    Sikchi et al. 2023, "Dual RL", arXiv:2302.08560, with the bounds of Al-Hafez et al. 2023, "LS-IQ", arXiv:2303.00599.
    An expert's step is worth `bound` for ever. Any other step earns `-bound`, and does so for ever if it terminates.

    Args:
      is_expert: [N].
      terminated: [N].
      next_values: [N].
      gamma: the discount, below 1.
      bound: the size of the implied rewards.

    Returns:
      [N], without a gradient.

    >>> recoil_target([True, False, False], [False, False, True], [1.0, 1.0, 1.0], gamma=0.5).tolist()
    [4.0, -1.5, -4.0]
    """
    is_expert = jnp.asarray(is_expert, bool)
    terminated = jnp.asarray(terminated, bool)
    next_values = jnp.asarray(next_values, jnp.float32)
    chex.assert_equal_shape([is_expert, terminated, next_values])
    highest = bound / (1 - gamma)
    others = -bound + gamma * jnp.where(terminated, -highest, next_values)
    return jax.lax.stop_gradient(jnp.where(is_expert, highest, others))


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


def truncated_gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    valid: ArrayLike,
    *,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[jax.Array, jax.Array]:
    """Generalised advantage estimation over a rollout in which episodes end and begin.

    Schulman et al. 2016, arXiv:1506.02438. Where a time limit or the rollout's end cuts an episode off, the next value
    stands for the rest (Pardo et al. 2018, "Time Limits in Reinforcement Learning", arXiv:1712.00378).

    Args:
      rewards: [T, E].
      values: [T, E], of the observations that were acted on.
      next_values: [T, E], of the observations that the actions led to, before any reset.
      terminated: [T, E], true where nothing follows a step.
      truncated: [T, E], true where a limit cut the episode off.
      valid: [T, E], false for a step that only resets the environment.
      gamma: the discount.
      lam: from 0, which trusts the next value, to 1, which trusts the rewards.

    Returns:
      The advantages [T, E] and the returns [T, E]. They are zero on steps that are not valid, and have no gradient.

    >>> never = [[False], [False]]
    >>> found, _ = truncated_gae([[1.0], [1.0]], [[0.0], [0.0]], [[0.0], [4.0]], never, never, [[True], [True]],
    ...                          gamma=0.5, lam=1.0)
    >>> found.tolist()
    [[2.5], [3.0]]
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    values = jnp.asarray(values, jnp.float32)
    next_values = jnp.asarray(next_values, jnp.float32)
    terminated = jnp.asarray(terminated, bool)
    truncated = jnp.asarray(truncated, bool)
    valid = jnp.asarray(valid, bool)
    chex.assert_rank(rewards, 2)
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated, valid])
    is_last = (terminated | truncated).at[-1].set(True)
    rewards += jnp.where(is_last & ~terminated, gamma * next_values, 0)
    discounts = jnp.where(is_last, 0.0, gamma)
    estimates, returns = advantages.gae(rewards.T, values.T, valid.T, gamma=discounts.T, lam=lam)  # type: ignore[arg-type]
    return estimates.T, returns.T


def chunk_members(places: ArrayLike, valid: ArrayLike, *, length: int) -> jax.Array:
    """Finds the chunks of actions in a rollout, for `chunk_gae`.

    Args:
      places: [T, E], the place of each step's action in its chunk, from 0.
      valid: [T, E], false for a step that only resets the environment.
      length: of a whole chunk.

    Returns:
      [T, E, length] booleans: which actions of the chunk that begins at each step were carried out within the rollout.
      Where none begins, all are false.

    >>> chunk_members([[1], [0], [1], [0]], [[True]] * 4, length=2)[:, 0].tolist()
    [[False, False], [True, True], [False, False], [True, False]]
    """
    places = jnp.where(jnp.asarray(valid, bool), jnp.asarray(places), -1)
    chex.assert_rank(places, 2)
    return _ahead(places + 1, length) == jnp.arange(length) + 1


def chunk_gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    members: ArrayLike,
    *,
    gamma: float = 0.99,
    lam: float = 0.95,
) -> tuple[jax.Array, jax.Array]:
    """`truncated_gae` in which a chunk of actions is one step, whose reward is the plain sum of theirs.

    Ren et al. 2024, "Diffusion Policy Policy Optimization", arXiv:2409.00588.

    Args:
      rewards: [T, E].
      values: [T, E], of the observations that were acted on.
      next_values: [T, E], of the observations that the actions led to, before any reset.
      terminated: [T, E], true where nothing follows a step.
      truncated: [T, E], true where a limit cut the episode off.
      members: [T, E, length], from `chunk_members`.
      gamma: the discount of a chunk.
      lam: from 0, which trusts the next value, to 1, which trusts the rewards.

    Returns:
      The advantages [T, E] and the returns [T, E] of the chunks that begin at each step, and zero where none does.

    >>> never = [[False], [False]]
    >>> members = [[[True, True]], [[False, False]]]
    >>> found, _ = chunk_gae([[1.0], [2.0]], [[0.0], [0.0]], [[9.0], [4.0]], never, never, members, gamma=0.5)
    >>> found.tolist()
    [[5.0], [0.0]]
    """
    members = jnp.asarray(members, bool)
    chex.assert_rank(members, 3)
    totals = _ahead(jnp.asarray(rewards, jnp.float32), members.shape[-1]).sum(-1, where=members)
    last = jnp.arange(len(members))[:, None] + jnp.maximum(members.sum(-1) - 1, 0)

    def at_last(array: ArrayLike) -> jax.Array:
        return jnp.take_along_axis(jnp.asarray(array), last, 0)

    is_cut = at_last(truncated).astype(bool) | (last == len(members) - 1)
    flags = at_last(terminated), is_cut, members[..., 0]
    return truncated_gae(totals, values, at_last(next_values), *flags, gamma=gamma, lam=lam)


def _ahead(array: jax.Array, length: int) -> jax.Array:
    """[T, E, length]: each entry of `array` [T, E] and those that follow it, with zeros beyond the last."""
    padded = jnp.pad(array, ((0, length - 1), (0, 0)))
    return jnp.stack([padded[offset : offset + len(array)] for offset in range(length)], -1)


def reference_returns(rewards: ArrayLike, terminated: ArrayLike, valid: ArrayLike, *, gamma: float = 0.99) -> jax.Array:
    """The discounted return of each window of transitions, below which Cal-QL does not push a value.

    Nakamoto et al. 2023, "Cal-QL", arXiv:2303.05479. Where a window does not terminate, its last reward is taken to go
    on for ever, as the authors' code does for an episode of sparse rewards that fails.

    Args:
      rewards: [N, T].
      terminated: [N, T], true where nothing follows a step.
      valid: [N, T], true from the start of a window until its episode, or the data, ends.
      gamma: the discount, below 1.

    Returns:
      [N], without a gradient.

    >>> reference_returns([[-1.0, -1.0]] * 2, [[False, True], [False, False]], [[True, True]] * 2, gamma=0.5).tolist()
    [-1.5, -2.0]
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    total, discounts = n_step_reward(rewards, terminated, valid, gamma=gamma)
    last = rewards[jnp.arange(len(rewards)), jnp.asarray(valid, bool).sum(1) - 1]
    return td_target(total, discounts, last / (1 - gamma))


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
