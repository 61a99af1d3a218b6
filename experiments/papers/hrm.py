"""Towards Hierarchical Multi-Step Reward Models for Enhanced Reasoning in Large Language Models, arXiv:2503.13551."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums

MERGED = sums.REUSING | sums.COMPLETING | {"recipe.collect.merged": True}

CLAIM = Claim(
    paper="HRM",
    statement=(
        "A process reward model that also trains on merged pairs of steps selects correct solutions more often than "
        "one that trains only on single steps."
    ),
    task=(
        "Sums of five even digits, one step a line. The step labels come from sampled completions, and are few and "
        "noisy."
    ),
    arms=[
        sums.verifier_arm("With merged steps", "math_shepherd", MERGED),
        sums.MATH_SHEPHERD,
    ],
    figure="Held-out accuracy of the best of 8 samples",
    metric="best_of_8",
    rule=Beats(0.03),
    note=(
        "Labels come from completions of each prefix, whereas the paper uses a search tree. The solver never corrects "
        "an error, so this tests merging as extra data, and not as a way to credit self-correction."
    ),
)
