"""ORPO: Monolithic Preference Optimization without Reference Model, arXiv:2403.07691."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import traits

CLAIM = Claim(
    paper="ORPO",
    statement="A penalty on the odds of the rejected response aligns a model during SFT, with no reference model.",
    task=(
        "`traits`: both arms train on the same 1,024 pairs. A preferred response is often poor, so the rejected one is "
        "informative."
    ),
    arms=[traits.arm("ORPO", traits.config("orpo", {"recipe.losses.odds.coef": 1.0})), traits.SFT],
    figure=traits.REWARD,
    rule=Beats(0.02),
    methods=["orpo"],
    versions=2,
    note=(
        "A script ranks the responses, in place of people. The odds term has a weight of 1, and the recipe's default "
        "is 0.1."
    ),
)
