"""Online losses that compare a group's responses directly, with no advantages. Each must see whole groups."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from rljax.advantages import masked_mean
from rljax.advantages.precision import in_float32
from rljax.losses._log_ratios import LOG_RATIO_LIMIT
from rljax.marks import compares_group


@compares_group
@in_float32
def pacs(logprobs: Array, old_logprobs: Array, correct: Array, mask: Array, *, beta: float = 1.0) -> Array:
    """PACS's loss: a class-balanced cross-entropy that tells right responses from wrong ones.

    "Implicit Actor Critic Coupling via a Supervised Learning Framework". A response's logit is its log-ratio less the
    mean of the others' in its group. As in the authors' code, the ratio is to the policy before the update.

    Args:
      logprobs: [..., G, T].
      old_logprobs: [..., G, T].
      correct: [..., G] bool.
      mask: [..., G, T].
      beta: multiplies the log-ratios.

    Returns:
      [..., G]; zero in a group of one.

    Example:
      >>> same = jnp.zeros((4, 1))
      >>> correct = jnp.array([True, False, False, False])
      >>> print(pacs(same, same, correct, jnp.ones((4, 1), bool)) / jnp.log(2))  # each class has half of the weight
      [2. 0.667 0.667 0.667]
    """
    chex.assert_equal_shape([logprobs, old_logprobs, mask])
    valid = mask.any(-1)
    count = valid.sum(-1, keepdims=True)
    log_ratios = beta * (logprobs - old_logprobs).sum(-1, where=mask)
    logits = log_ratios - (log_ratios.sum(-1, keepdims=True) - log_ratios) / jnp.maximum(count - 1, 1)

    right = (valid & correct).sum(-1, keepdims=True)
    class_size = jnp.where(correct, right, count - right)
    class_weight = jnp.where(class_size == count, 1.0, count / jnp.maximum(2 * class_size, 1))
    return (count > 1) * class_weight * jax.nn.softplus(jnp.where(correct, -logits, logits))


@compares_group
@in_float32
def drpo(
    logprobs: Array, correct: Array, mask: Array, max_length: Array, *, lam: float = 0.1, tau: float = 10.0
) -> Array:
    """DRPO's loss: a soft maximum of the wrong responses' scores, less a mean of the right ones' that favours brevity.

    "DRPO: Efficient Reasoning via Decoupled Reward Policy Optimization". A score is a mean log-probability.

    Args:
      logprobs: [..., G, T].
      correct: [..., G] bool.
      mask: [..., G, T].
      max_length: the length limit, in tokens.
      lam: a right response's weight is in proportion to `exp(-length / max_length / lam)`.
      tau: the temperature of the soft maximum.

    Returns:
      [...], the loss of each group; zero unless it has both right and wrong responses.

    Example:
      >>> print(drpo(jnp.array([[-3.0], [-1.0]]), jnp.array([True, False]), jnp.ones((2, 1), bool), 4))
      2.0
    """
    chex.assert_equal_shape([logprobs, mask])
    lengths = mask.sum(-1)
    scores = masked_mean(logprobs, mask, -1)
    right = (lengths > 0) & correct
    wrong = (lengths > 0) & ~correct
    right_weights = jax.nn.softmax(jnp.where(right, -lengths / max_length / lam, -1e30))
    wrong_count = jnp.maximum(wrong.sum(-1), 1)
    log_mean_exp = jax.nn.logsumexp(jnp.where(wrong, scores / tau, -1e30), -1) - jnp.log(wrong_count)
    return jnp.where(right.any(-1) & wrong.any(-1), tau * log_mean_exp - (right_weights * scores).sum(-1), 0.0)


@in_float32
def drpo_excess_kl(logprobs: Array, old_logprobs: Array, mask: Array, *, delta: float = 1e-4) -> Array:
    """How far KL(old policy || policy), averaged over all tokens, exceeds DRPO's bound `delta`; or 0.

    The three inputs are [..., T], and the result is one number, for `drpo_kl_hinge`.

    Example:
      >>> print(drpo_excess_kl(jnp.array([-2.0, -1.0]), jnp.array([-1.0, -1.0]), jnp.ones(2, bool), delta=0.1))
      0.4
    """
    chex.assert_equal_shape([logprobs, old_logprobs, mask])
    return jnp.maximum(masked_mean(old_logprobs - logprobs, mask) - delta, 0.0)


@in_float32
def drpo_kl_hinge(logprobs: Array, old_logprobs: Array, excess_kl: Array) -> Array:
    """DRPO's squared hinge on the KL, in a form that micro-batches can add up.

    Its token mean has the gradient of `excess_kl ** 2 / 2`, though not its value.

    Args:
      logprobs: [..., T].
      old_logprobs: [..., T], under the policy before the update.
      excess_kl: one number, from `drpo_excess_kl` on the whole update, without a gradient.

    Returns:
      [..., T].

    Example:
      >>> print(drpo_kl_hinge(jnp.array([-2.0, -1.0]), jnp.array([-1.0, -1.0]), 0.4))
      [0.4 0.]
    """
    chex.assert_equal_shape([logprobs, old_logprobs])
    return excess_kl * (old_logprobs - logprobs)


@compares_group
@in_float32
def p3o(logprobs: Array, old_logprobs: Array, rewards: Array, mask: Array, *, clip: float = 0.2) -> Array:
    """P3O's loss (V2): a policy gradient on the difference of two responses' rewards, clipped jointly.

    "Pairwise Proximal Policy Optimization", arXiv:2310.00212, from its description only. The default `clip`, and the
    mean over all of a group's pairs, are our own choices.

    Args:
      logprobs: [..., G, T].
      old_logprobs: [..., G, T], under the policy before the update.
      rewards: [..., G].
      mask: [..., G, T].
      clip: the largest difference of two responses' log-ratios that still gets a gradient.

    Returns:
      [...], the loss of each group.

    Example:
      >>> logprobs = jnp.array([[0.5], [-0.5]])  # the better one leads by 1, which is clipped to 0.2
      >>> print(p3o(logprobs, jnp.zeros((2, 1)), jnp.array([1.0, 0.0]), jnp.ones((2, 1), bool)))
      -0.1
    """
    chex.assert_equal_shape([logprobs, old_logprobs, mask])
    log_ratios = jnp.clip((logprobs - old_logprobs).sum(-1, where=mask), -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    pair_ratios = jnp.exp(log_ratios[..., None] + log_ratios[..., None, :])
    weights = jax.lax.stop_gradient(pairwise_differences(rewards) * pair_ratios)
    margins = pairwise_differences(log_ratios)
    clipped = jnp.where(weights > 0, margins > clip, margins < -clip)
    return _mean_over_pairs(-0.5 * weights * jnp.where(clipped, jnp.clip(margins, -clip, clip), margins), mask)


@compares_group
@in_float32
def copg(logprobs: Array, ref_logprobs: Array, rewards: Array, mask: Array, *, beta: float = 0.001) -> Array:
    """CoPG's loss, which is least where two responses' log-ratios differ by their rewards' difference over `beta`.

    "Contrastive Policy Gradient", arXiv:2406.19185, from its description only. It is averaged over all of a group's
    pairs. The default `beta` is our own choice.

    Args:
      logprobs: [..., G, T].
      ref_logprobs: [..., G, T].
      rewards: [..., G].
      mask: [..., G, T].
      beta: the weight of the KL penalty whose optimum is sought.

    Returns:
      [...], the loss of each group.

    Example:
      >>> logprobs = jnp.array([[1.0], [-1.0]])  # -(1 - 0.5 * 2 / 2) * 2
      >>> print(copg(logprobs, jnp.zeros((2, 1)), jnp.array([1.0, 0.0]), jnp.ones((2, 1), bool), beta=0.5))
      -1.0
    """
    chex.assert_equal_shape([logprobs, ref_logprobs, mask])
    margins = pairwise_differences((logprobs - ref_logprobs).sum(-1, where=mask))
    return _mean_over_pairs(-(pairwise_differences(rewards) - beta * margins / 2) * margins, mask)


def pairwise_differences(x: Array) -> Array:
    """From [..., G] to [..., G, G], whose entry `i, j` is `x[i] - x[j]`."""
    return x[..., None] - x[..., None, :]


def _mean_over_pairs(x: Array, mask: Array) -> Array:
    """The mean of `x` [..., G, G] over the ordered pairs of two different responses that both have tokens."""
    valid = mask.any(-1)
    pairs = valid[..., None] & valid[..., None, :] & ~jnp.eye(valid.shape[-1], dtype=bool)
    return masked_mean(x, pairs, (-2, -1))
