"""ReST-MCTS*: LLM Self-Training via Process Reward Guided Tree Search, arXiv:2406.03816."""

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums

TOKENS = 15_000
SETTINGS = sums.HARDER | sums.UNTIL_SPENT
TREES = sums.config(
    "rest_mcts", SETTINGS | {"rollout.prompts": 16, "recipe.collect.budget": 6, "recipe.collect.width": 4}
)

# The paper's value model also learns from labelled steps before it learns from trees.
VALUES = sums.arm(
    "sums tree values",
    rljax.config.override(TREES.recipe.models.verifier.fn(TREES, steps=10, learning_rate=3e-4), {"eval.tasks": 16}),
    {"init_from": sums.VERIFIER, "recipe.models.solver.path": sums.START},
)
REST_EM = rljax.recipes.online(derive={}, losses=TREES.recipe.losses)

CLAIM = Claim(
    paper="ReST-MCTS*",
    statement=(
        "Imitating the correct solutions that a value-guided tree search finds gives a higher accuracy than imitating "
        "those that plain sampling finds, as ReST-EM does."
    ),
    task="The harder sums of five digits, on which few plain samples are right.",
    arms=[
        sums.arm("ReST-MCTS*", TREES, {"recipe.models.verifier.path": VALUES}, TOKENS),
        sums.arm("ReST-EM", sums.config("rest_mcts", SETTINGS, REST_EM), tokens=TOKENS),
    ],
    figure="Held-out accuracy, without search",
    rule=Beats(0.05),
    methods=["rest_mcts"],
    note=(
        "This is a single one of the paper's iterations. The value model is initialised from a verifier trained on "
        "steps that a script labelled, and its training samples are not counted."
    ),
)
