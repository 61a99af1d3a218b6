"""GHPO: Adaptive Guidance for Stable and Efficient LLM Reinforcement Learning."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_HINT = {"recipe.collect.hint": "{}="}  # the form that the policy has learned to copy

CLAIM = Claim(
    paper="GHPO",
    statement="Giving part of the solution as a hint, only where a whole group fails, learns what GRPO cannot.",
    task="`programs`, on problems of three hard words, where the policy alone is right about once in 4,000 tries.",
    arms=[
        programs.arm("ghpo", programs.HARD | _HINT, tokens=programs.HARD_TOKENS),
        programs.arm("grpo", programs.HARD, tokens=programs.HARD_TOKENS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.1),
    methods=["ghpo"],
    versions=3,
    note=(
        "Evaluation gives no hints. GHPO reaches 0.93 on the search seed, but at an unstable learning rate. At the "
        "next lower rate, it does not begin to learn within the budget."
    ),
)
