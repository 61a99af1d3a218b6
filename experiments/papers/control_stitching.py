"""Closing the Gap between TD Learning and Supervised Learning, arXiv:2401.11237."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import goals, routes

CLAIM = Claim(
    paper="Temporal stitching augmentation",
    statement=(
        "Taking goals from other episodes that pass nearby lets goal-conditioned cloning connect starts and goals that "
        "it has never seen together."
    ),
    task=goals.SHORT_TASK,
    arms=[goals.SHORT.arm("Stitched GCBC", "stitched_gcbc", {}), goals.GCBC],
    figure=routes.SUCCESS,
    rule=Beats(0.05),
    methods=["control:stitched_gcbc"],
    note="The paper also augments a decision transformer, which is not run here.",
)
