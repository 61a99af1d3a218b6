"""DRPO: Efficient Reasoning via Decoupled Reward Policy Optimization."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="DRPO",
    statement=(
        "Weighting correct responses by length only relative to each other trades less accuracy for brevity than a "
        "length penalty in GRPO."
    ),
    task="`programs`, on easy problems, where responses have up to ten extra tokens that seldom help.",
    arms=[
        programs.arm("drpo", programs.EASY, rambling=True),
        programs.arm("kimi_length", programs.EASY | programs.FOUR_UPDATES, rambling=True),
    ],
    figure="Correct answers per 100 generated tokens",
    metric=programs.right_per_100_tokens,
    rule=Beats(2.0),
    methods=["drpo"],
    versions=5,
    shows=["eval/score", "eval/length/mean"],
    note=(
        "The baseline uses Kimi's length penalty, and both arms take four updates a batch. DRPO keeps more accuracy, "
        "0.75 against 0.70, with responses of 6 tokens against 4."
    ),
)
