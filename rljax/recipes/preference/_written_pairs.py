"""Offline methods that learn from written pairs of responses, and KTO, which learns from single ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rljax import losses
from rljax.config import bind
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.learners import Reader, term
from rljax.marks import adds
from rljax.recipes._offline import offline, pairwise_term
from rljax.recipes.reward_models._scorers import trained_reward_model
from rljax.types import Rollouts


def ipo() -> ConfigDict:
    """IPO: regresses a pair's margin in log-ratio on `1 / (2 beta)`.

    As in TRL, log-ratios are per token; the paper prints sums.
    """
    return offline(losses=dict(policy=pairwise_term(losses.ipo)), score=bind(losses.sequence_log_ratio, per_token=True))


def slic() -> ConfigDict:
    """SLiC-HF: a hinge on a pair's margin in log-probability, beside the likelihood of the preferred response.

    It needs no reference. The paper can also take that likelihood on an SFT target. Its weight here is TRL's.
    """
    terms = dict(policy=pairwise_term(losses.slic), likelihood=_likelihood_of_preferred())
    return offline(losses=terms, score=losses.summed_logprobs)


def orpo() -> ConfigDict:
    """ORPO: the likelihood of the preferred response, and a logistic loss on a pair's margin in log-odds.

    It needs no reference. The authors count the prompt's tokens too.
    """
    terms = dict(likelihood=_likelihood_of_preferred(), odds=pairwise_term(losses.orpo, coef=0.1))
    return offline(losses=terms, score=losses.mean_logprobs)


def _likelihood_of_preferred() -> ConfigDict:
    return term(losses.negative_log_likelihood, weights=losses.preferred_token_mean, rowwise=True)


def simpo() -> ConfigDict:
    """SimPO: a logistic loss on a pair's margin in mean log-probability, less a target. It needs no reference."""
    return offline(losses=dict(policy=pairwise_term(losses.simpo)), score=losses.mean_logprobs)


def madpo() -> ConfigDict:
    """MADPO: DPO with more weight on the pairs that a reward model finds close.

    That model comes from `recipe.models.margins.path`. Without a path, one is trained first on the same pairs.
    """
    return offline(
        collect=with_model_scores,
        losses=dict(policy=pairwise_term(losses.madpo)),
        score=losses.sequence_log_ratio,
        models=dict(margins=trained_reward_model),
    )


@adds(model_scores=2)
def with_model_scores(batch_of: Callable[..., Rollouts], examples: Sequence[Example], margins: Reader) -> Rollouts:
    """Adds the reward model's `model_scores` [P, G] to the batch, and drops the responses that it cannot score."""
    batch = batch_of(examples)
    rows = [example.row for example in examples for _ in example.row["responses"]]
    responses = [response for example in examples for response in example.row["responses"]]
    scores = np.zeros_like(batch.rewards)
    scores[batch.valid] = margins.scores([row["prompt"] for row in rows], responses, rows)
    return batch.replace(valid=batch.valid & ~np.isnan(scores)).adding(model_scores=np.nan_to_num(scores))


def kto() -> ConfigDict:
    """KTO: learns from single responses marked good or bad, against a KL that is estimated from mismatched ones.

    Each prompt's mismatched response is drawn once, from all the rows. The authors take the next one in the batch.
    """
    return offline(
        kind="labels",
        arrange=with_mismatched,
        collect=with_mismatched_logprobs,
        derive={"reference_point,valid": losses.kto_reference_point},
        losses=dict(policy=term(losses.kto, weights=losses.sequence_mean, rowwise=True)),
        score=losses.sequence_log_ratio,
    )


def with_mismatched(rows: list[Row], split: str, rng: np.random.Generator) -> list[Row]:
    """Gives each training row a second response, which was written for another row's prompt."""
    if split != "train":
        return rows
    result = []
    for form in (str, list):  # a plain text cannot borrow a chat's reply, nor a chat a plain one
        shuffled = [rows[i] for i in rng.permutation(len(rows)) if isinstance(rows[i]["prompt"], form)]
        for i, row in enumerate(shuffled):
            mismatched = shuffled[i - 1]["completion"]
            result.append(row | {"responses": [row["completion"], mismatched], "scores": row["scores"] * 2})
    return result


@adds(mismatched_logprobs=3)
def with_mismatched_logprobs(batch_of: Callable[..., Rollouts], examples: Sequence[Example], outputs: Any) -> Rollouts:
    """Adds `mismatched_logprobs` [P, 2, T], for which the policy reads only each prompt's second response."""
    batch = batch_of(examples)
    only_mismatched = batch.replace(valid=batch.valid & [False, True])
    return batch.adding(mismatched_logprobs=outputs(only_mismatched, ())["logprobs"])
