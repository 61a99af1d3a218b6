"""Asymmetric REINFORCE for off-Policy Reinforcement Learning, arXiv:2506.20520."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_AT_THE_MEAN = {"recipe.derive.advantages.delta": 0.0}

CLAIM = Claim(
    paper="AsymRE",
    statement=(
        "On off-policy samples, a baseline slightly below the mean reward learns better than a baseline at the mean."
    ),
    task="`programs`, with samples that are 16 steps old in a run of 64 steps.",
    arms=[
        programs.arm("asymre", programs.STALE),
        programs.arm("asymre", programs.STALE | _AT_THE_MEAN, name="at the mean"),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["asymre"],
    versions=3,
)
