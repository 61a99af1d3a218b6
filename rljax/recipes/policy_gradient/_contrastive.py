"""Methods whose loss compares a group's responses directly, and so sees whole groups.

Where they take four updates a batch, that is our own choice.
"""

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from rljax import losses
from rljax.learners import term
from rljax.marks import compares_group
from rljax.recipes._arrays import mean_where
from rljax.recipes._online import less_kl, online


def pacs() -> ConfigDict:
    """Classifies responses as right or wrong by how much more their log-probability has risen than the others'.

    The rise is from the policy before the batch, as in the authors' code.
    """
    return online(
        derive={}, losses=dict(policy=term(balanced_cross_entropy, weights=losses.sequence_mean)), minibatches=4
    )


@compares_group
def balanced_cross_entropy(
    logprobs: Array, old_logprobs: Array, correct: Array, mask: Array, *, beta: float = 1.0
) -> Array:
    rows = mask.any(-1)
    rises = beta * (logprobs - old_logprobs).sum(-1, where=mask)
    count = rows.sum(-1, keepdims=True)
    right = (rows & correct).sum(-1, keepdims=True)
    scores = rises - (rises.sum(-1, keepdims=True) - rises) / jnp.maximum(count - 1, 1)
    alike = jnp.where(correct, right, count - right)
    balance = jnp.where(alike == count, 1.0, count / jnp.maximum(2 * alike, 1))
    return (count > 1) * balance * jax.nn.softplus(jnp.where(correct, -scores, scores))


def drpo() -> ConfigDict:
    """Raises right responses, the short ones most, and lowers the likeliest wrong ones, under a hinge on the KL."""
    return online(
        derive={},
        before_update=dict(excess_kl=kl_beyond),
        losses=dict(
            policy=term(decoupled_scores, weights=losses.prompt_mean),
            kl=term(kl_hinge, coef=1000.0, weights=losses.token_mean),
        ),
        minibatches=4,
    )


@compares_group
def decoupled_scores(
    logprobs: Array, correct: Array, mask: Array, max_length: Array, *, lam: float = 0.1, tau: float = 10.0
) -> Array:
    lengths = mask.sum(-1)
    scores = mean_where(logprobs, mask, -1)
    right = (lengths > 0) & correct
    wrong = (lengths > 0) & ~correct
    shares = jax.nn.softmax(jnp.where(right, -lengths / max_length / lam, -1e30))
    worst = jax.nn.logsumexp(jnp.where(wrong, scores / tau, -1e30), -1) - jnp.log(jnp.maximum(wrong.sum(-1), 1))
    return jnp.where(right.any(-1) & wrong.any(-1), tau * worst - (shares * scores).sum(-1), 0.0)


def kl_beyond(logprobs: Array, old_logprobs: Array, mask: Array, *, delta: float = 1e-4) -> Array:
    return jnp.maximum(mean_where(old_logprobs - logprobs, mask) - delta, 0.0)


def kl_hinge(logprobs: Array, old_logprobs: Array, excess_kl: Array) -> Array:
    """Its token mean has the gradient of `excess_kl ** 2 / 2`, which micro-batches could not add up."""
    return excess_kl * (old_logprobs - logprobs)


def p3o() -> ConfigDict:
    """A policy gradient on the difference of two responses' rewards, clipped jointly (the paper's V2).

    It follows the paper's description only. The clip, `beta` and the mean over all of a group's pairs are our own.
    """
    return online(
        derive=dict(rewards=less_kl), losses=dict(policy=term(pairwise_clip, weights=losses.prompt_mean)), minibatches=4
    )


@compares_group
def pairwise_clip(logprobs: Array, old_logprobs: Array, rewards: Array, mask: Array, *, clip: float = 0.2) -> Array:
    rises = jnp.clip((logprobs - old_logprobs).sum(-1, where=mask), -20, 20)
    push = jax.lax.stop_gradient(_differences(rewards) * jnp.exp(rises[..., None] + rises[..., None, :]))
    lead = _differences(rises)
    clipped = jnp.where(push > 0, lead > clip, lead < -clip)
    return _pair_mean(-0.5 * push * jnp.where(clipped, jnp.clip(lead, -clip, clip), lead), mask)


def copg() -> ConfigDict:
    """Fits the difference of two responses' log-ratios to that of their rewards, over all of a group's pairs.

    It follows the paper's description only; `beta` is our own choice.
    """
    return online(derive={}, losses=dict(policy=term(contrastive, weights=losses.prompt_mean)))


@compares_group
def contrastive(logprobs: Array, ref_logprobs: Array, rewards: Array, mask: Array, *, beta: float = 0.001) -> Array:
    lead = _differences((logprobs - ref_logprobs).sum(-1, where=mask))
    return _pair_mean(-(_differences(rewards) - beta * lead / 2) * lead, mask)


def _differences(x: Array) -> Array:
    return x[..., None] - x[..., None, :]


def _pair_mean(x: Array, mask: Array) -> Array:
    rows = mask.any(-1)
    pairs = rows[..., None] & rows[..., None, :] & ~jnp.eye(rows.shape[-1], dtype=bool)
    return mean_where(x, pairs, (-2, -1))
