"""Soft Adaptive Policy Optimization, arXiv:2511.20347."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="SAPO",
    statement="A smooth gate keeps more of the signal than a hard clip does, and beats GRPO at the same budget.",
    task="`programs`, with 16 updates on each batch, so that the clip is often active.",
    arms=[
        programs.arm("sapo", programs.MUCH_REUSE),
        programs.arm("grpo", programs.MUCH_REUSE),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["sapo"],
    versions=3,
)
