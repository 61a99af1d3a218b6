"""Group Sequence Policy Optimization, arXiv:2507.18071."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="GSPO",
    statement=(
        "One clipped importance ratio for a whole response trains more efficiently than GRPO's ratio for each token."
    ),
    task="`programs`, with four updates on each batch, so that ratios differ from 1.",
    arms=[
        programs.arm("gspo"),
        programs.arm("grpo", programs.FOUR_UPDATES),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["gspo"],
    versions=3,
    note="Responses here have 4 tokens. The paper's argument is about long responses and mixture-of-experts models.",
)
