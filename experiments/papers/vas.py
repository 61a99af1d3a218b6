"""Value Augmented Sampling for Language Model Alignment and Personalization, arXiv:2405.06639."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums

SETTINGS = sums.EVEN | {
    "steps": 20,
    "optimizer.learning_rate": 3e-3,
    "recipe.minibatches": 4,  # as PPO has
    "search.methods": "vas",
    "search.budget": 4,
    "search.strength": 10.0,
    "search.top_k": 4,
}

CLAIM = Claim(
    paper="VAS",
    statement=(
        "Steering a frozen model with a value model trained on its samples gets more reward than training the model "
        "with PPO."
    ),
    task="Sums of five even digits. A single token decides whether a solution can still be right.",
    arms=[sums.arm("VAS", sums.config("vas", SETTINGS)), sums.PPO],
    figure="Held-out accuracy",
    rule=Beats(0.03),
    methods=["vas"],
    note=(
        "Both arms have equally many samples and updates. The paper compares curves of reward against KL, and this is "
        "one point on each curve."
    ),
)
