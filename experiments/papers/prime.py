"""Process Reinforcement through Implicit Rewards, arXiv:2502.01456."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums

SETTINGS = {"optimizer.learning_rate": 3e-4}

CLAIM = Claim(
    paper="PRIME",
    statement="Token rewards from an implicit process reward model that learns online give a higher accuracy than "
    "the outcome alone, from the same number of samples.",
    task="Sums of five digits, one step a line. A wrong answer is caused by one or two tokens out of about thirteen.",
    arms=[
        sums.arm("PRIME", sums.config("prime", SETTINGS)),
        sums.arm("Outcome only", sums.config("prime", SETTINGS | {"recipe.derive.advantages.process": 0.0})),
    ],
    figure="Held-out accuracy",
    rule=Beats(0.03),
    methods=["prime"],
    versions=2,
    note=(
        "The baseline is the paper's: RLOO on the outcome, with the same prompt filter. The implicit rewards do harm: "
        "accuracy falls at learning rates at which the outcome alone still improves."
    ),
)
