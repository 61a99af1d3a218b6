"""SPA-RL: Reinforcing LLM Agents via Stepwise Progress Attribution, arXiv:2505.20732."""

from ml_collections import ConfigDict

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import rooms


def estimator(config: ConfigDict) -> ConfigDict:
    """The recipe's estimator, with enough passes over its few batches to fit them."""
    return rljax.config.override(rljax.recipes.spa().trainers.second.fn(config), {"recipe.epochs": 16})


# A larger bonus for legal actions would pay more for staying indoors than for leaving.
ESTIMATOR = {"recipe.estimator.steps": 7, "recipe.estimator.rate_scale": 1.0, "recipe.estimator.grounding": 0.02}
SPA = rooms.arm("SPA", "spa", rooms.DISCOUNTED | ESTIMATOR)
assert SPA.config
SPA.config.recipe.trainers.second = rljax.bind(estimator)

CLAIM = Claim(
    paper="SPA-RL",
    statement=(
        "PPO solves more tasks when a learned estimator distributes the final reward over the steps that contributed "
        "to it."
    ),
    task=f"{rooms.TASK} The reward arrives several moves after the moves that led to it.",
    arms=[SPA, rooms.PPO],
    figure=rooms.FIGURE,
    metric=rooms.SUCCESS,
    rule=Beats(0.025),
    versions=2,
    methods=["spa"],
    note="The estimator learns from the first third of the episodes, which count towards SPA's budget. The bonus for "
    "legal actions is 0.02, in place of 0.5.",
)
