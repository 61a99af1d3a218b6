"""RoRecomp: Enhancing Reasoning Efficiency via Rollout Response Recomposition."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_LONGER = programs.EASY | {"steps": 96, "optimizer.schedule": "linear"}  # its pressure on length is slight

CLAIM = Claim(
    paper="RoRecomp",
    statement=(
        "Training first on short correct and long incorrect responses shortens reasoning, with no change to the reward."
    ),
    task="`programs`, on easy problems, where responses have up to ten extra tokens that seldom help.",
    arms=[
        programs.arm("rorecomp", _LONGER, rambling=True),
        programs.arm("grpo", _LONGER, rambling=True),
    ],
    figure="Correct answers per 100 generated tokens",
    metric=programs.right_per_100_tokens,
    rule=Beats(2.0),
    methods=["rorecomp"],
    versions=6,
    shows=["eval/score", "eval/length/mean"],
)
