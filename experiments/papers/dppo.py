"""Rethinking the Trust Region, arXiv:2602.04879."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="DPPO",
    statement=(
        "Bounding the change in probability restricts rare tokens less than bounding the ratio does, and beats GRPO."
    ),
    task="`programs`, with 16 updates on each batch. The correct instructions for the hard words are rare tokens.",
    arms=[
        programs.arm("dppo", programs.MUCH_REUSE),
        programs.arm("grpo", programs.MUCH_REUSE),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["dppo"],
    versions=3,
)
