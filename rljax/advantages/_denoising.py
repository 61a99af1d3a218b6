"""The advantages of the papers on denoisers. Every step of a path has its path's."""

import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages._group import group_relative
from rljax.advantages._masked import masked_mean
from rljax.advantages.precision import in_float32
from rljax.errors import require
from rljax.marks import compares_group, with_memory

_RECENT = 16  # rewards of each prompt that DDPO keeps


def no_recent_rewards(num_tasks: int) -> dict[str, Array]:
    """The first memory of `per_prompt`. There are no more prompts than tasks."""
    return {"rewards": jnp.zeros((num_tasks, _RECENT)), "seen": jnp.zeros(num_tasks, jnp.int32)}


@with_memory(no_recent_rewards)
@in_float32
def per_prompt(
    rewards: Array, valid: Array, prompt_ids: Array, memory: dict[str, Array], *, clip: float = 5.0
) -> tuple[Array, dict[str, Array]]:
    """DDPO's advantage: each reward standardised by its prompt's last 16, among which are this batch's.

    Black et al. 2023, "Training Diffusion Models with Reinforcement Learning", arXiv:2305.13301. Until a prompt has
    16, the whole batch's rewards serve.

    Args:
      rewards: [P, G].
      valid: [P, G]. Rows that are false take no part.
      prompt_ids: [P], equal for equal prompts.
      memory: each prompt's recent rewards.
      clip: the bound on an advantage.

    Returns:
      The advantages [P, G], and the next memory.

    Example:
      >>> rewards = jnp.array([[1.0], [3.0]])
      >>> print(per_prompt(rewards, rewards > 0, jnp.array([0, 1]), no_recent_rewards(2))[0])
      [[-1.] [1.]]
    """

    def remember(memory: dict[str, Array], row: tuple[Array, Array, Array]) -> tuple[dict[str, Array], None]:
        prompt, reward, counts = row
        place = memory["seen"][prompt] % _RECENT
        kept = jnp.where(counts, reward, memory["rewards"][prompt, place])
        seen = memory["seen"].at[prompt].add(counts.astype(jnp.int32))
        return {"rewards": memory["rewards"].at[prompt, place].set(kept), "seen": seen}, None

    rows = (jnp.repeat(prompt_ids, rewards.shape[1]), rewards.ravel(), valid.ravel())
    memory, _ = jax.lax.scan(remember, memory, rows)
    recent = memory["rewards"][prompt_ids]
    is_full = memory["seen"][prompt_ids, None] >= _RECENT
    mean = jnp.where(is_full, recent.mean(1, keepdims=True), masked_mean(rewards, valid))
    deviation = jnp.where(is_full, recent.std(1, keepdims=True), _deviation(rewards, valid))
    return jnp.where(valid, jnp.clip((rewards - mean) / (deviation + 1e-6), -clip, clip), 0.0), memory


@compares_group
@in_float32
def flow_grpo(rewards: Array, valid: Array, *, whole_batch: bool = True, clip: float = 5.0) -> Array:
    """Flow-GRPO's advantage: each reward less its group's mean, over the whole batch's standard deviation.

    Liu et al. 2025, "Flow-GRPO", arXiv:2505.05470.

    Args:
      rewards: [P, G].
      valid: [P, G]. Rows that are false take no part.
      whole_batch: False takes each group's own deviation.
      clip: the bound on an advantage.

    Returns:
      [P, G].

    Example:
      >>> print(flow_grpo(jnp.array([[0.0, 2.0], [0.0, 2.0]]), jnp.ones((2, 2), bool)))
      [[-1. 1.] [-1. 1.]]
    """
    deviation = _deviation(rewards, valid) if whole_batch else jax.vmap(_deviation)(rewards, valid)[:, None]
    return jnp.clip(group_relative(rewards, valid, scale=False) / (deviation + 1e-4), -clip, clip)


@compares_group
@in_float32
def dance_grpo(reward_parts: Array, reward_weights: Array, mask: Array, *, clip: float = 5.0) -> tuple[Array, Array]:
    """DanceGRPO's advantages: each reward function's scores are standardised in their group, clipped and weighted.

    Xue et al. 2025, "DanceGRPO", arXiv:2505.07818.

    Args:
      reward_parts: [P, G, F], with NaN for no score.
      reward_weights: [P, G, F].
      mask: [P, G, T].
      clip: the bound on each, before its weight.

    Returns:
      Each function's on every step, [P, G, T, F]; and their sum [P, G].

    Example:
      >>> parts = jnp.array([[[0.0, 10.0], [2.0, 0.0], [4.0, 20.0]]])
      >>> print(dance_grpo(parts, jnp.ones((1, 3, 2)), jnp.ones((1, 3, 1), bool))[1])
      [[-1. -1. 2.]]
    """
    standardised = group_relative(reward_parts.swapaxes(1, 2), eps=1e-8).swapaxes(1, 2)
    weighted = reward_weights * jnp.clip(standardised, -clip, clip)
    return jnp.where(mask[..., None], weighted[:, :, None], 0.0), weighted.sum(-1)


@in_float32
def extremes(advantages: Array, valid: Array, *, keep: int = 0) -> Array:
    """DanceGRPO's best-of-N: keeps the `keep / 2` best and worst rows of each group.

    Args:
      advantages: [..., G].
      valid: [..., G].
      keep: an even number; 0 keeps all.

    Returns:
      The new `valid`.

    Example:
      >>> print(extremes(jnp.array([0.0, 2.0, -1.0, 1.0]), jnp.ones(4, bool), keep=2))
      [False True True False]
    """
    require(keep >= 0 and keep % 2 == 0, f"keep must be an even number, half from each end of a group, not {keep}.")
    if not keep:
        return valid
    ranks = jnp.where(valid, advantages, jnp.inf).argsort(-1).argsort(-1)
    return valid & ((ranks < keep // 2) | (ranks >= valid.sum(-1, keepdims=True) - keep // 2))


def _deviation(rewards: Array, valid: Array) -> Array:
    """That of the population, as NumPy gives the authors."""
    return jnp.sqrt(masked_mean(jnp.square(rewards - masked_mean(rewards, valid)), valid))
