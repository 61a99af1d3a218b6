"""Offline Reinforcement Learning with Implicit Q-Learning, arXiv:2110.06169."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import control

CLAIM = Claim(
    paper="IQL",
    statement=(
        "Fitting the value to an upper expectile of Q stitches together a better policy than one step of improvement "
        "on the behaviour policy."
    ),
    task=control.WANDERING_TASK,
    arms=[
        control.from_wandering("IQL", "iql", expectile=0.9),
        control.from_wandering("One step", "iql", expectile=0.5),
    ],
    figure=control.WANDERING_FIGURE,
    rule=Beats(1.0),
    methods=["control:iql"],
    versions=4,
    note=(
        "The one-step baseline is IQL with an expectile of 0.5, whose values are those of the behaviour policy. IQL "
        "leads on every seed, but the baseline already finds the prize nine times in ten."
    ),
)
