"""On-Policy RL Meets Off-Policy Experts."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

CLAIM = Claim(
    paper="CHORD",
    statement=(
        "Imitating an expert during RL, with the most weight on the tokens that the policy is unsure of, beats RL "
        "alone."
    ),
    task="`programs`, on problems of three hard words, where the policy alone is right about once in 4,000 tries.",
    arms=[
        programs.arm("chord", programs.HARD, tokens=programs.HARD_TOKENS),
        programs.arm("grpo", programs.HARD, tokens=programs.HARD_TOKENS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.1),
    methods=["chord"],
    versions=3,
    note=(
        "CHORD also gets worked solutions, which the budget does not count. The paper's other baseline, SFT followed "
        "by RL, is not run."
    ),
)
