"""On-Policy RL with Optimal Reward Baseline, arXiv:2505.23585."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="OPO",
    statement="A length-weighted baseline has lower variance than the group's mean, and beats GRPO.",
    task="`programs`, where responses differ in length. At equal lengths, the two baselines would be the same.",
    arms=[
        programs.arm("opo", rambling=True),
        programs.arm("grpo", rambling=True),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["opo"],
    versions=3,
    note="Both arms are exactly on-policy, so only the paper's baseline formula is tested.",
)
