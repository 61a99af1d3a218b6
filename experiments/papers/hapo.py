"""HAPO: Training Language Models to Reason Concisely via History-Aware Policy Optimization."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_RETURNING = programs.EASY | {"data.source.count": 64}

CLAIM = Claim(
    paper="HAPO",
    statement=(
        "A reward for beating a problem's shortest correct response so far makes responses much shorter, at little "
        "cost in accuracy."
    ),
    task="`programs`, where responses are needlessly long, with 64 easy training problems that each appear six times.",
    arms=[
        programs.arm("hapo", _RETURNING, rambling=True),
        programs.arm("grpo", _RETURNING, rambling=True),
    ],
    figure="Correct answers per 100 generated tokens",
    metric=programs.right_per_100_tokens,
    rule=Beats(2.0),
    methods=["hapo"],
    versions=5,
    shows=["eval/score", "eval/length/mean"],
    note=(
        "Accuracy falls from 0.93 to 0.69, because a quarter of these problems need the long responses. So only the "
        "saving of tokens is shown."
    ),
)
