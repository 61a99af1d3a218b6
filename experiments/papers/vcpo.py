"""Stable Asynchrony: Variance-Controlled Off-Policy RL for LLMs."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="VCPO",
    statement=(
        "On very stale samples, a learning rate that scales with the effective sample size, and a minimum-variance "
        "baseline, beat truncated importance weights."
    ),
    task="`programs`, with samples that are 16 steps old in a run of 64 steps.",
    arms=[
        programs.arm("vcpo", programs.STALE),
        programs.arm("tis", programs.STALE),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["vcpo"],
    versions=3,
)
