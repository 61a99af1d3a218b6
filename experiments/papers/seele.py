"""Staying in the Sweet Spot."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="SEELE",
    statement="Adapting each hint's length so that half of the responses are correct beats GRPO.",
    task="`programs`, on problems of three hard words, where the policy alone is right about once in 4,000 tries.",
    arms=[
        programs.arm("seele", programs.HARD, tokens=programs.HARD_TOKENS),
        programs.arm("grpo", programs.HARD, tokens=programs.HARD_TOKENS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.1),
    methods=["seele"],
    versions=3,
    note="Evaluation gives no hints.",
)
