"""Rewarding Progress: Scaling Automated Process Verifiers for LLM Reasoning, arXiv:2410.08146."""

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums

# The prover's chances are learnt from completions, by a model that can already check a step.
SOFT_LABELS = {"steps": 16, "recipe.collect.best_of": 1, "eval.tasks": 16, "optimizer.schedule": "linear"}
PROVER = sums.arm(
    "sums prover",
    sums.config("math_shepherd", sums.REUSING | sums.COMPLETING | SOFT_LABELS),
    {"init_from": sums.VERIFIER, "recipe.models.solver.path": sums.START},
)

OUTCOME_ONLY = rljax.recipes.online(
    derive=dict(advantages=rljax.bind(rljax.advantages.group_relative, scale=False)), losses=rljax.recipes.pav().losses
)

CLAIM = Claim(
    paper="PAV",
    statement="Rewarding each step by how much it raises a prover's chance of success gives a higher accuracy than "
    "the outcome alone, from the same number of RL samples.",
    task=(
        "The harder sums of five digits. Few answers are correct, but an incorrect solution may still get a hard step "
        "right."
    ),
    arms=[
        sums.arm("PAV", sums.config("pav", sums.HARDER), {"recipe.models.verifier.path": PROVER}),
        sums.arm("Outcome only", sums.config("pav", sums.HARDER, OUTCOME_ONLY)),
    ],
    figure="Held-out accuracy",
    rule=Beats(0.05),
    methods=["pav"],
    note=(
        "The baseline gets the true outcome as its reward, whereas the paper's uses an outcome reward model. The "
        "verifier is initialised from one trained on steps that a script labelled. As in the paper, its training "
        "samples are not counted. The verifier's rewards do harm: accuracy falls at learning rates at which the "
        "outcome alone still improves. The verifier has only 16 steps to learn the prover's success probabilities."
    ),
)
