"""BEPA: From Off-Policy to On-Policy, arXiv:2601.05787."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

# The first two of the three instructions, in the form of hint that the policy has learned to follow.
_PLAN = {"recipe.collect.hint": "{}=", "recipe.collect.share": 0.7}

CLAIM = Claim(
    paper="BEPA",
    statement=(
        "Giving a failed group a stored success, which the policy first found by following an expert's plan, beats "
        "GRPO."
    ),
    task="`programs`, on problems of three hard words, where the policy alone is right about once in 4,000 tries.",
    arms=[
        programs.arm("bepa", programs.HARD | _PLAN, tokens=programs.HARD_TOKENS),
        programs.arm("grpo", programs.HARD, tokens=programs.HARD_TOKENS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.1),
    methods=["bepa"],
    note=(
        "The plan is two thirds of the solution, and the budget counts the responses that follow it. The paper's GUI "
        "tasks are not reproduced, and an episode is one response. Its other baseline, which mixes in the expert's own "
        "episodes, is not run, because this expert writes in the same style as the policy."
    ),
)
