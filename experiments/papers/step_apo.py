"""CPL: Critical Plan Step Learning Boosts LLM Generalization in Reasoning Tasks, arXiv:2409.08642."""

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums

TOKENS = 50_000
SETTINGS = sums.UNTIL_SPENT | {"rollout.prompts": 16, "recipe.collect.budget": 4, "recipe.epochs": 4}

STEP_DPO = rljax.recipes.step_apo()
STEP_DPO.losses.policy = rljax.recipes.pairwise_term(rljax.losses.dpo, beta=STEP_DPO.losses.policy.beta)

CLAIM = Claim(
    paper="CPL (Step-APO)",
    statement=(
        "Preferences between sibling steps of a search tree teach more with the difference of their values as the "
        "margin than under plain DPO."
    ),
    task=(
        "Sums of five digits, one step a line. The worse of two sibling steps may ruin the solution, or may only be "
        "useless."
    ),
    arms=[
        sums.arm("Step-APO", sums.config("step_apo", SETTINGS), tokens=TOKENS),
        sums.arm("Step-DPO", sums.config("step_apo", SETTINGS, STEP_DPO), tokens=TOKENS),
    ],
    figure="Held-out accuracy",
    rule=Beats(0.03),
    methods=["step_apo"],
    shows=["start/score"],
    note="Additions stand in for plan steps. The paper's transfer to other domains is not reproduced.",
)
