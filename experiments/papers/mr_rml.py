"""Multidimensional Rubric-oriented Reward Model Learning via Geometric Projection Reference Constraints.

arXiv:2511.16139. The abstract gives no formula, and no code was found, so the constraint here is our own reading.
"""

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax import losses
from rljax.claims import Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import judging, traits
from rljax.types import Metrics

_TRAITS = ("E", "O", "R")


def projection_constraint(scores: Array, hidden: Array, mask: Array, ratings: Array) -> Array:
    """[P]: has each dimension's scores follow the order of the replies' projections on a reference direction.

    Dimension k's direction is the kth axis of the last hidden state. One part asks the projections to order the rated
    pairs. The other is a hinge on every pair, rated or not, whose scores and projections disagree.
    """
    projections = hidden[..., : scores.shape[-1]]

    def differences(by_token: Array) -> Array:
        final = losses.final_scores(by_token, mask)
        return final[:, :, None] - final[:, None]

    disagreement = jax.nn.relu(-differences(scores) * jax.lax.stop_gradient(jnp.sign(differences(projections))))
    is_pair = mask.any(-1)[:, :, None] & mask.any(-1)[:, None]
    hinge = jnp.where(is_pair, disagreement.mean(-1), 0.0).sum((1, 2)) / jnp.maximum(is_pair.sum((1, 2)), 1)
    return losses.rating_bradley_terry(projections, mask, ratings) + hinge


def overall_accuracy(trial: Trial) -> Metrics:
    """How often the sum of a model's outputs orders a held-out pair as the sum of the traits does."""
    reader = rljax.runtime.load_reader(trial.folder)

    def summed(rows: list[Row], texts: list[str]) -> list[float]:
        by_trait = reader.dimension_scores([row["prompt"] for row in rows], texts)
        return [sum(scores) for scores in zip(*by_trait.values(), strict=True)]

    rows = traits.rated("test", validation=trial.searching, traits=_TRAITS)
    return {"overall": judging.pair_accuracy(rows, summed if reader.dimensions else judging.scores_of(reader))}


def _config(method: str, settings: dict[str, object]) -> ConfigDict:
    sizes = {"steps": 64, "eval.tasks": 32}
    return traits.config_on(traits.rated, method, sizes | settings, count=256, traits=_TRAITS, given=0.5)


_DIMENSIONS: dict[str, object] = {"recipe.dimensions": _TRAITS}
_CONSTRAINED = _config("multi_attribute", _DIMENSIONS)
_CONSTRAINED.recipe.losses.projection = rljax.term(projection_constraint, weights=losses.prompt_mean)

CLAIM = Claim(
    paper="MR-RML",
    statement=(
        "A reward model with one output for each dimension of a rubric, and a geometric constraint on those outputs, "
        "judges overall quality better than a model with a single output."
    ),
    task=(
        "`traits`: 256 pairs, whose quality is the mean of three traits. Half of the per-trait ratings are missing. "
        "The single-output model learns from each pair's overall preference."
    ),
    arms=[
        traits.arm("dimensions and constraint", _CONSTRAINED, measure=overall_accuracy),
        traits.arm("one output", _config("bradley_terry", {}), measure=overall_accuracy),
    ],
    beside=[traits.arm("dimensions alone", _config("multi_attribute", _DIMENSIONS), measure=overall_accuracy)],
    figure=traits.ACCURACY,
    metric="overall",
    rule=Beats(0.02),
    methods=["multi_attribute"],
    note=(
        "A script rates the responses. The constraint's formula is our own, because the abstract gives none. The "
        "paper's medical domain and its RL are not reproduced. The dimensions do best without the constraint."
    ),
)
