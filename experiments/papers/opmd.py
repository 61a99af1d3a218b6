"""Kimi k1.5, arXiv:2501.12599: its policy optimisation."""

from rljax.claims import Claim, Matches
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="Kimi k1.5",
    statement=(
        "Mirror descent on whole responses, with the group's mean as baseline, needs no value function to do as well "
        "as PPO."
    ),
    task="`programs`, with four updates on each batch, so that the penalty on the policy's change matters.",
    arms=[
        programs.arm("opmd", programs.STEADY),
        programs.arm("ppo", programs.STEADY),
    ],
    figure="Held-out problems solved",
    rule=Matches(0.03, learns=0.35),
    methods=["opmd"],
    versions=4,
    note=(
        "The report gives no comparison with PPO, and its benchmark scores are not reproduced. Both arms learn, and "
        "vary by more than the margin from seed to seed."
    ),
)
