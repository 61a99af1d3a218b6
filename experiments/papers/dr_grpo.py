"""Understanding R1-Zero-Like Training, arXiv:2503.20783."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="Dr. GRPO",
    statement=(
        "Without GRPO's division by length, incorrect responses do not grow longer, so the same accuracy takes fewer "
        "tokens."
    ),
    task="`programs`, where responses are needlessly long, and most start out wrong.",
    arms=[
        programs.arm("dr_grpo", rambling=True),
        programs.arm("grpo", rambling=True),
    ],
    figure="Correct answers per 100 generated tokens",
    metric=programs.right_per_100_tokens,
    rule=Beats(2.0),
    methods=["dr_grpo"],
    versions=4,
    shows=["eval/score", "eval/length/mean"],
    note=(
        "GRPO's responses grow from 9 tokens to 11.7, and Dr. GRPO's to only 9.2. But GRPO, whose search chose a "
        "higher learning rate, is also more accurate: 0.40 against 0.28."
    ),
)
