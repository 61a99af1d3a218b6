"""Offline losses on pairs of responses, and KTO's on single ones."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import bind
from rljax.data.examples import Example
from rljax.errors import require
from rljax.learners import Reader, term
from rljax.losses.preference import lead, log_ratios, logistic, total
from rljax.marks import adds
from rljax.recipes._offline import implicit_reward, mean_logprobs, negative_logprob, offline, on_pairs, summed_logprobs
from rljax.recipes.reward_models._scorers import trained_reward_model
from rljax.types import Rollouts


def ipo() -> ConfigDict:
    """Regresses the lead in log-ratio on `1 / (2 beta)`. As in TRL, log-ratios are per token; the paper prints sums."""
    return offline(losses=dict(policy=on_pairs(squared_lead)), score=bind(implicit_reward, per_token=True))


def squared_lead(
    logprobs: Array, ref_logprobs: Array, mask: Array, *, beta: float = 0.1, per_token: bool = True
) -> Array:
    return jnp.square(lead(log_ratios(logprobs, ref_logprobs, mask, per_token)) - 1 / (2 * beta))


def slic() -> ConfigDict:
    """A hinge on the lead in log-probability, with no reference, beside the likelihood of the preferred response.

    The paper can also take that likelihood on an SFT target. Its weight here is TRL's.
    """
    return offline(losses=dict(policy=on_pairs(hinge), likelihood=_likelihood()), score=summed_logprobs)


def hinge(logprobs: Array, mask: Array, *, beta: float = 0.1) -> Array:
    return jax.nn.relu(1 - beta * lead(total(logprobs, mask)))


def _likelihood() -> ConfigDict:
    return term(negative_logprob, weights=preferred_tokens, rowwise=True)


def preferred_tokens(mask: Array, beats: Array) -> Array:
    """A token mean over the responses that win and never lose."""
    return losses.token_mean(mask & (beats.any(-1) & ~beats.any(-2))[..., None])


def orpo() -> ConfigDict:
    """The likelihood of the preferred response, and the lead in log-odds. The authors count the prompt too."""
    return offline(losses=dict(likelihood=_likelihood(), odds=on_pairs(odds_ratio, coef=0.1)), score=mean_logprobs)


def odds_ratio(logprobs: Array, mask: Array) -> Array:
    mean = jnp.minimum(total(logprobs, mask, per_token=True), -1e-7)  # a certain response has infinite odds
    return logistic(lead(mean - jnp.log(-jnp.expm1(mean))))


def simpo() -> ConfigDict:
    """The lead in mean log-probability, less a margin, with no reference."""
    return offline(losses=dict(policy=on_pairs(lead_with_margin)), score=mean_logprobs)


def lead_with_margin(
    logprobs: Array, mask: Array, *, beta: float = 2.0, gamma: float = 0.5, label_smoothing: float = 0.0
) -> Array:
    return logistic(beta * lead(total(logprobs, mask, per_token=True)) - gamma, label_smoothing)


def madpo() -> ConfigDict:
    """DPO with more weight on pairs that a reward model finds close. Without a path, that is trained first."""
    return offline(
        collect=with_model_scores,
        losses=dict(policy=on_pairs(margin_weighted)),
        score=implicit_reward,
        models=dict(margins=trained_reward_model),
    )


@adds(model_scores=2)
def with_model_scores(batch_of: Callable[..., Rollouts], examples: Sequence[Example], margins: Reader) -> Rollouts:
    batch = batch_of(examples)
    rows = [x.row for x in examples for _ in x.row["responses"]]
    responses = [response for x in examples for response in x.row["responses"]]
    scores = np.zeros_like(batch.rewards)
    scores[batch.valid] = margins.scores([row["prompt"] for row in rows], responses, rows)
    return batch.replace(valid=batch.valid & ~np.isnan(scores)).adding(model_scores=np.nan_to_num(scores))


def margin_weighted(
    logprobs: Array,
    ref_logprobs: Array,
    mask: Array,
    model_scores: Array,
    *,
    beta: float = 0.1,
    least: float = 0.5,
    most: float = 2.0,
    sharpness: float = 1.0,
    threshold: float = 2.0,
) -> Array:
    require(least < 1 < most, f"MADPO needs least < 1 < most, not {least} and {most}.")
    d = lead(model_scores)
    c = least + (most - least) * jax.nn.sigmoid(sharpness * (threshold - jnp.abs(d)) - np.log((most - 1) / (1 - least)))
    weight = jnp.where(d > -threshold, jnp.exp(logistic(d) - logistic(c * d)), 1.0)
    return weight * losses.dpo(logprobs, ref_logprobs, mask, beta=beta)


def kto() -> ConfigDict:
    """Learns from single responses marked good or bad, against a KL that is estimated from mismatched ones.

    Each prompt's mismatched response is drawn once, from all the rows. The authors take the next one in the batch.
    """
    return offline(
        kind="labels",
        arrange=with_mismatched,
        collect=with_mismatched_logprobs,
        derive={"reference_point,valid": reference_point},
        losses=dict(policy=term(prospect, weights=losses.sequence_mean, rowwise=True)),
        score=implicit_reward,
    )


def with_mismatched(rows: list[dict[str, Any]], split: str, rng: np.random.Generator) -> list[dict[str, Any]]:
    if split != "train":
        return rows
    result = []
    for form in (str, list):
        alike = [rows[i] for i in rng.permutation(len(rows)) if isinstance(rows[i]["prompt"], form)]
        for row, other in zip(alike, alike[-1:] + alike[:-1], strict=True):
            result.append(row | {"responses": [row["completion"], other["completion"]], "scores": row["scores"] * 2})
    return result


@adds(mismatched_logprobs=3)
def with_mismatched_logprobs(batch_of: Callable[..., Rollouts], examples: Sequence[Example], outputs: Any) -> Rollouts:
    batch = batch_of(examples)
    return batch.adding(mismatched_logprobs=outputs(batch.replace(valid=batch.valid & [False, True]), ())["logprobs"])


def reference_point(mismatched_logprobs: Array, ref_logprobs: Array, mask: Array, valid: Array) -> tuple[Array, Array]:
    kl = log_ratios(mismatched_logprobs, ref_logprobs, mask)[:, 1].sum() / jnp.maximum(valid[:, 1].sum(), 1)
    return jnp.maximum(kl, 0), valid & jnp.array([True, False])


def prospect(
    logprobs: Array,
    ref_logprobs: Array,
    mask: Array,
    rewards: Array,
    reference_point: Array,
    *,
    beta: float = 0.1,
    desirable: float = 1.0,
    undesirable: float = 1.0,
) -> Array:
    gain = beta * (log_ratios(logprobs, ref_logprobs, mask) - reference_point)
    return jnp.where(rewards > 0, desirable * jax.nn.sigmoid(-gain), undesirable * jax.nn.sigmoid(gain))
