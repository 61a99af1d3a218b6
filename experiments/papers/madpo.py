"""Margin Adaptive DPO: Leveraging Reward Model for Granular Control in Preference Optimization."""

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import traits

_USES = {"init_from": traits.START, "recipe.models.margins.path": traits.REWARD_MODEL}

CLAIM = Claim(
    paper="MADPO",
    statement=(
        "Giving close pairs more weight and clear pairs less, by a reward model's margins, trains a better policy than "
        "DPO."
    ),
    task=(
        "`traits`: both arms train on the same 1,024 pairs, from near ties to clear wins. The reward model is fitted "
        "to those pairs too."
    ),
    arms=[Arm("MADPO", traits.config("madpo"), uses=_USES), traits.DPO],
    figure=traits.REWARD,
    rule=Beats(0.02),
    methods=["madpo"],
    versions=2,
    note="A script ranks the responses, in place of people.",
)
