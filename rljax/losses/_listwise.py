"""Losses on a whole ranking of responses, which use their scores and not only their order."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages.precision import in_float32
from rljax.losses._group_losses import pairwise_differences
from rljax.losses._log_ratios import mean_logprobs, summed_logprobs
from rljax.losses._preference import logistic


@in_float32
def pro(logprobs: Array, mask: Array, rewards: Array, *, sft: float = 0.05, by_gap: bool = True) -> Array:
    """PRO's loss: each response against all that rank below it, plus the negative log-likelihood of the best.

    "Preference Ranking Optimization", arXiv:2306.17492. A response's logit is its mean log-probability.

    Args:
      logprobs: [..., G, T].
      mask: [..., G, T].
      rewards: [..., G], which rank the responses.
      sft: the likelihood's weight, which is multiplied by the square of the number of responses less one.
      by_gap: multiplies each logit by the gap in reward, the paper's dynamic temperature. Without it, the ranking
        term is the Plackett-Luce loss.

    Returns:
      [...] float32, the loss of each group.

    Example:
      >>> logprobs = jnp.log(jnp.array([[0.2], [0.6]]))  # the better one has 3/4 of their probability
      >>> print(pro(logprobs, jnp.ones((2, 1), bool), jnp.array([0.0, 1.0]), sft=0.0))
      0.288
    """
    chex.assert_shape(rewards, mask.shape[:-1])
    order = jnp.argsort(jnp.where(mask.any(-1), -rewards, jnp.inf), axis=-1)

    def best_first(x: Array) -> Array:
        return jnp.take_along_axis(x, order, -1)

    valid = best_first(mask.any(-1))
    rewards = best_first(rewards)
    means = best_first(mean_logprobs(logprobs, mask))
    sums = best_first(summed_logprobs(logprobs, mask))

    # Row i of each [G, G] array is the contest of response i against those below it.
    ranks = jnp.arange(valid.shape[-1])
    itself = ranks[:, None] == ranks
    below = (ranks[:, None] < ranks) & valid[..., None, :]
    if by_gap:
        gaps = jnp.where(below, pairwise_differences(rewards), 0.0)
    else:
        below &= rewards[..., None] > rewards[..., None, :]  # a tie is no preference
        gaps = jnp.where(below, 1.0, 0.0)
    logits = jnp.where(itself, gaps.max(-1, keepdims=True), gaps) * means[..., None, :]
    contests = jax.nn.logsumexp(logits, -1, where=itself | below) - logits.sum(-1, where=itself)
    return contests.sum(-1) - sft * (valid.sum(-1) - 1) ** 2 * sums[..., 0]


@in_float32
def tpo(
    logprobs: Array,
    ref_logprobs: Array,
    hidden: Array,
    mask: Array,
    step_ids: Array,
    rewards: Array,
    *,
    beta: float = 0.5,
    steps: int = 16,
) -> Array:
    """TPO's loss: DPO on every pair, with LambdaRank's weights, in which steps that are alike count for more.

    "Multi-branch & Multi-step Preference Trees", from its description only; the released code computes something else.
    Our own choices: rewards are scaled to [0, 1] within a prompt, and the similarities get no gradient.

    Args:
      logprobs: [P, G, T].
      ref_logprobs: [P, G, T].
      hidden: [P, G, T, W]. Two steps' similarity is the cosine of their summed hidden states.
      mask: [P, G, T].
      step_ids: [P, G, T], each token's step of reasoning, from 0.
      rewards: [P, G].
      beta: as for `dpo`.
      steps: the most steps that are told apart. Any further ones count as part of the last.

    Returns:
      [P].

    Example:
      >>> same = jnp.zeros((1, 2, 1))  # so the loss is log 2, times (2 - 1) * (1 / log 2 - 1 / log 3)
      >>> print(tpo(same, same, jnp.ones((1, 2, 1, 1)), same == 0, same.astype(int), jnp.array([[1.0, 0.0]])))
      [0.369]
    """
    chex.assert_equal_shape([logprobs, ref_logprobs, mask, step_ids])
    in_step = jax.nn.one_hot(jnp.minimum(step_ids, steps - 1), steps) * mask[..., None]
    step_rewards = beta * jnp.einsum("pgt,pgtk->pgk", logprobs - ref_logprobs, in_step)
    embeddings = jnp.einsum("pgtw,pgtk->pgkw", jax.lax.stop_gradient(hidden), in_step)
    embeddings /= jnp.maximum(jnp.linalg.norm(embeddings, axis=-1, keepdims=True), 1e-8)
    similarities = jnp.einsum("pikw,pjkw->pijk", embeddings, embeddings)
    margins = ((1 + similarities) * (step_rewards[:, :, None] - step_rewards[:, None])).sum(-1)

    valid = mask.any(-1)
    above_worst = jnp.where(valid, rewards - rewards.min(-1, keepdims=True, where=valid, initial=jnp.inf), 0.0)
    gains = 2 ** (above_worst / jnp.maximum(above_worst.max(-1, keepdims=True), 1e-8))
    ranks = 1 + jnp.where(valid, -step_rewards.sum(-1), jnp.inf).argsort(-1).argsort(-1)
    discounts = 1 / jnp.log1p(ranks)
    both_valid = valid[:, :, None] & valid[:, None]
    weights = jax.nn.relu(pairwise_differences(gains)) * jnp.abs(pairwise_differences(discounts)) * both_valid
    return (weights * logistic(margins)).sum((1, 2))
