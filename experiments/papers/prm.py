"""Let's Verify Step by Step, arXiv:2305.20050."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums

SETTINGS = {"steps": 30, "rollout.prompts": 10}
OUTCOMES = {"data.source.outcomes_only": True, "recipe.summary": "last"}

CLAIM = Claim(
    paper="Let's Verify Step by Step",
    statement=(
        "A reward model that learns from labelled steps selects correct solutions more often than one that learns from "
        "outcomes."
    ),
    task=(
        "Sums of five even digits, one step a line. Most samples contain an error, and the outcome does not say where."
    ),
    arms=[
        sums.verifier_arm("Step labels", "prm", SETTINGS),
        sums.verifier_arm("Outcome labels", "prm", SETTINGS | OUTCOMES),
    ],
    figure="Held-out accuracy of the best of 8 samples",
    metric="best_of_8",
    rule=Beats(0.05),
    methods=["prm"],
    versions=4,
    note="A script labels the steps, in place of people. Both models read the same 300 solutions.",
)
