"""Option-aware Temporally Abstracted Value for Offline Goal-Conditioned RL, arXiv:2505.12737."""

import dataclasses

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import control, goals, routes

# HIQL already solves `goals.LONG`, so this has steps of half the length.
LONGER = dataclasses.replace(goals.LONG, stride=0.125, recorded_steps=32, test_steps=200)
SHARED = goals.HIERARCHY | control.agent(gamma=0.98, subgoal_steps=12)

CLAIM = Claim(
    paper="OTA",
    statement=(
        "With a high-level value function that counts several steps as one, OTA reaches more distant goals than HIQL."
    ),
    task=(
        "Reach any cell of a winding corridor from any other, up to 128 steps away. The data are 1,000 episodes of 32 "
        "steps, in which a script heads for unrelated places."
    ),
    arms=[LONGER.arm("OTA", "ota", SHARED | control.agent(option_steps=4)), LONGER.arm("HIQL", "hiql", SHARED)],
    figure=routes.SUCCESS,
    rule=Beats(0.1),
    methods=["control:ota"],
    versions=2,
    note=(
        "This follows the paper's description. OTA leads on two of three seeds, but HIQL already reaches most goals "
        "here, which leaves little room for a lead."
    ),
)
