"""Learning Latent Plans from Play, arXiv:1903.01973."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import goals, routes

CLAIM = Claim(
    paper="Goal-conditioned cloning",
    statement=(
        "Cloning each action as if a later state had been its goal turns undirected play data into a goal-reaching "
        "policy, which plain cloning does not."
    ),
    task=goals.SHORT_TASK,
    arms=[goals.GCBC, goals.SHORT.arm("BC", "bc", {})],
    figure=routes.SUCCESS,
    rule=Beats(0.1),
    methods=["control:gcbc"],
    note="Plain cloning sees the goal that the maze sampled, which the script ignored.",
)
