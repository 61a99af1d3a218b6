"""Segment Policy Optimization, arXiv:2505.23564."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums

TOKENS = 30_000
SETTINGS = sums.HARDER | sums.UNTIL_SPENT
# A solution has only a few unlikely tokens, so each ends a segment.
SEGMENTS = {"recipe.collect.interval": 1, "recipe.collect.completions": 4, "rollout.group_size": 4}

CLAIM = Claim(
    paper="SPO",
    statement=(
        "Segment-level advantages, estimated from completions of each prefix, give a higher accuracy than GRPO's "
        "single advantage for a whole response."
    ),
    task="The harder sums of five digits. A wrong answer is caused by one or two tokens out of about thirteen.",
    arms=[
        sums.arm("SPO-chain", sums.config("spo", SETTINGS | SEGMENTS), tokens=TOKENS),
        sums.arm("GRPO", sums.config("grpo", SETTINGS), tokens=TOKENS),
    ],
    figure="Held-out accuracy",
    rule=Beats(0.05),
    methods=["spo"],
    note="SPO's completions count against its budget of tokens, so it takes fewer steps than GRPO.",
)
