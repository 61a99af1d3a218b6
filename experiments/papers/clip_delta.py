"""On Designing Effective RL Reward at Training Time for LLM Reasoning, arXiv:2410.15115."""

from jax import Array

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums


def raw_rewards(step_scores: Array) -> Array:
    """Pays every step its score."""
    return step_scores


RAW = rljax.recipes.clip_delta()
RAW.derive.step_rewards = rljax.bind(raw_rewards)
SETTINGS = {"steps": 25, "optimizer.learning_rate": 3e-4}

CLAIM = Claim(
    paper="Clip and Delta",
    statement=(
        "PPO reaches a higher accuracy with clipped differences of step scores than with the raw scores, which it "
        "hacks by adding needless steps."
    ),
    task="Sums of five digits, one step a line. The policy can add useless steps, which the verifier scores as sound.",
    arms=[
        sums.arm("Clip and Delta", sums.config("clip_delta", SETTINGS), sums.WITH_VERIFIER),
        sums.arm("Raw scores", sums.config("clip_delta", SETTINGS, RAW), sums.WITH_VERIFIER),
    ],
    figure="Held-out accuracy",
    rule=Beats(0.1),
    methods=["clip_delta"],
    shows=["eval/length/mean", "eval/length/truncated"],
    note="The verifier learns from steps that a script has labelled. Both arms also get the outcome reward.",
)
