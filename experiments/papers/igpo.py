"""Information Gain-based Policy Optimization, arXiv:2510.14967."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import lookup

CLAIM = Claim(
    paper="IGPO",
    statement=(
        "Rewarding each turn for raising the policy's probability of the correct answer trains a more accurate search "
        "agent than the outcome reward alone."
    ),
    task=f"{lookup.TASK} On the longer questions, whole groups fail.",
    arms=[lookup.arm("IGPO", "igpo", {"recipe.collect.template": lookup.ANSWER}), lookup.GRPO],
    figure=lookup.FIGURE,
    metric=lookup.SUCCESS,
    rule=Beats(0.05),
    methods=["igpo"],
)
