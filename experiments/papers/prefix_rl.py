"""Reuse your FLOPs: Scaling RL on Hard Problems by Conditioning on Very Off-Policy Prefixes."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="PrefixRL",
    statement=(
        "Completing the prefixes of correct responses teaches a policy to solve hard problems without a prefix, where "
        "GRPO stalls."
    ),
    task="`programs`, on problems of three hard words, where the policy alone is right about once in 4,000 tries.",
    arms=[
        programs.arm("prefix_rl", programs.HARD, tokens=programs.HARD_TOKENS),
        programs.arm("grpo", programs.HARD, tokens=programs.HARD_TOKENS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.1),
    methods=["prefix_rl"],
    versions=3,
    note=(
        "The correct responses come from the data, and their cost is not counted. Evaluation gives no prefix. PrefixRL "
        "reaches about 0.3 on every seed. GRPO stalls on two seeds, and does equally well on the third."
    ),
)
