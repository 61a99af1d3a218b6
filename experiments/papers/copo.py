"""COPO: Consistency-Aware Policy Optimization, arXiv:2508.04138."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="COPO",
    statement=(
        "Comparing a group whose answers agree with the batch's other groups gives that group a gradient, and beats "
        "GRPO."
    ),
    task="`programs`, where about half of the groups start out all wrong, so GRPO learns nothing from them.",
    arms=[
        programs.arm("copo"),
        programs.arm("grpo", programs.FOUR_UPDATES),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["copo"],
    versions=3,
)
