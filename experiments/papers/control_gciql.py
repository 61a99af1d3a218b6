"""OGBench: Benchmarking Offline Goal-Conditioned RL, arXiv:2410.20092."""

import dataclasses

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import goals, routes

# Here the way to a far goal often leads away from it, so what short episodes show does not carry over.
SPIRAL = dataclasses.replace(goals.SHORT, layout="...../####./...#./.###./.....")

CLAIM = Claim(
    paper="Goal-conditioned IQL",
    statement=(
        "Value learning stitches short episodes into long paths, so GCIQL reaches goals that goal-conditioned cloning "
        "does not."
    ),
    task=goals.SHORT_TASK.replace("winding", "spiral"),
    arms=[SPIRAL.arm("GCIQL", "gciql", goals.VALUES), SPIRAL.arm("GCBC", "gcbc", {})],
    figure=routes.SUCCESS,
    rule=Beats(0.1),
    methods=["control:gciql"],
    versions=2,
    note=(
        "The task follows OGBench's stitch datasets. The corridor is a spiral because, in one that zigzags, cloning "
        "guesses most long paths from the short ones."
    ),
)
