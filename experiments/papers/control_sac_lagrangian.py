"""SAC-Lagrangian, as in OmniSafe, arXiv:2305.09304."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import control, hazards

CLAIM = Claim(
    paper="Lagrangian SAC",
    statement=(
        "With a Lagrange multiplier, SAC still reaches its goal and ends at its cost limit, which plain SAC exceeds."
    ),
    task=hazards.TASK,
    arms=[
        hazards.arm("Lagrangian SAC", "sac_lagrangian", hazards.SAC | control.agent(**hazards.SAC_MULTIPLIER)),
        hazards.arm("SAC", "sac", hazards.SAC),
    ],
    figure=hazards.FIGURE,
    metric=hazards.at_limit,
    rule=Beats(0.3),
    methods=["control:sac_lagrangian"],
    versions=7,
    shows=hazards.SHOWS,
    note="The multiplier has a PID controller, whose gains were tuned for this task on other seeds.",
)
