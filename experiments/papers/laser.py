"""Learn to Reason Efficiently with Adaptive Length-based Reward Shaping."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="LASER",
    statement="A bonus for a correct response within a target length cuts tokens without costing accuracy.",
    task="`programs`, on easy problems, where responses have up to ten extra tokens that seldom help.",
    arms=[
        programs.arm("laser", programs.EASY, rambling=True),
        programs.arm("grpo", programs.EASY, rambling=True),
    ],
    figure="Correct answers per 100 generated tokens",
    metric=programs.right_per_100_tokens,
    rule=Beats(2.0),
    methods=["laser"],
    versions=5,
    shows=["eval/score", "eval/length/mean"],
    note=(
        "Accuracy falls from 0.94 to 0.70, because a quarter of these problems need the long responses. So only the "
        "saving of tokens is shown."
    ),
)
