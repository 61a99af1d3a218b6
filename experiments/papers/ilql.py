"""LMRL Gym: Benchmarks for Multi-Turn Reinforcement Learning with Language Models, arXiv:2311.18232."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import rooms

# As in the experiment `maze`. A short run needs a target network that follows quickly.
SETTINGS = rooms.STEERING | {"recipe.delay_mix": 0.5, "recipe.losses.v.tau": 0.9}

CLAIM = Claim(
    paper="LMRL-Gym",
    statement=(
        "ILQL stitches together the good parts of poor episodes, and so plays better than cloning the best episodes."
    ),
    task=f"{rooms.TASK} The data are 960 random walks, few of which reach the exit from the furthest rooms.",
    arms=[rooms.arm("ILQL", "ilql", SETTINGS), rooms.FILTERED],
    figure=rooms.FIGURE,
    metric=rooms.SUCCESS,
    rule=Beats(0.05),
    versions=2,
    methods=["ilql"],
    note="The benchmark's own tasks and published scores are not reproduced.",
)
