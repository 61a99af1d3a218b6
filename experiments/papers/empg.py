"""Harnessing Uncertainty: Entropy-Modulated Policy Gradients for Long-Horizon LLM Agents, arXiv:2509.09265."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import rooms

CLAIM = Claim(
    paper="EMPG",
    statement="Scaling each turn's advantage by the policy's confidence, with a bonus for a confident next turn, "
    "solves more tasks than GRPO.",
    task=f"{rooms.TASK} The policy becomes confident near the exit while it still guesses far from it.",
    arms=[rooms.arm("EMPG", "empg", rooms.SHORT), rooms.GRPO],
    figure=rooms.FIGURE,
    metric=rooms.SUCCESS,
    rule=Beats(0.03),
    versions=2,
    methods=["empg"],
)
