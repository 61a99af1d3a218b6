"""Free Process Rewards without Process Labels, arXiv:2412.01981."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums

# As many solutions and updates as Math-Shepherd has, and none of its completions.
SETTINGS = sums.REUSING | {"rollout.prompts": 64, "data.source.outcomes_only": True, "optimizer.learning_rate": 1e-3}

CLAIM = Claim(
    paper="Implicit PRM",
    statement=(
        "A log-ratio trained on outcomes alone selects correct solutions more often than Math-Shepherd's process "
        "reward model, whose labels cost far more samples."
    ),
    task=(
        "Sums of five even digits, one step a line. Most samples contain an error, and the outcome does not say where."
    ),
    arms=[sums.verifier_arm("Implicit PRM", "implicit_prm", SETTINGS), sums.MATH_SHEPHERD],
    figure="Held-out accuracy of the best of 8 samples",
    metric="best_of_8",
    rule=Beats(0.03),
    methods=["implicit_prm"],
    versions=2,
    note=(
        "The implicit model trains on solutions from the scripted solver that the policy imitates. Math-Shepherd "
        "trains on equally many of the policy's own. Only Math-Shepherd samples completions, as in the paper."
    ),
)
