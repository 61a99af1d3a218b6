"""Kimi k1.5, arXiv:2501.12599: its length penalty."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="Kimi k1.5",
    statement=(
        "A reward for being among a group's shorter responses stops overthinking, and raises accuracy for each token."
    ),
    task="`programs`, on easy problems, where responses have up to ten extra tokens that seldom help.",
    arms=[
        programs.arm("kimi_length", programs.EASY, rambling=True),
        programs.arm("grpo", programs.EASY, rambling=True),
    ],
    figure="Correct answers per 100 generated tokens",
    metric=programs.right_per_100_tokens,
    rule=Beats(2.0),
    methods=["kimi_length"],
    versions=5,
    shows=["eval/score", "eval/length/mean"],
    note="Accuracy falls from 0.94 to 0.70, because a quarter of these problems need the long responses.",
)
