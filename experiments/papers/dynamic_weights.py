"""Learning to Optimize Multi-Objective Alignment Through Dynamic Reward Weighting."""

from typing import Any

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs
from rljax.types import Metrics


def brief(completions: list[str], **_: Any) -> list[float]:
    return [1 - reply.count(programs.CHECK) / 16 for reply in completions]


def hypervolume(metrics: Metrics) -> float:
    return metrics["eval/score"] * metrics["eval/rewards/brief"]


_REWARDS = {"right": programs.passes_if_checked, "brief": brief}
_EVERY = "recipe.derive.rewards,scale.every"  # the steps between changes of the scale

CLAIM = Claim(
    paper="Dynamic reward weighting",
    statement=(
        "Scaling the reward by how much the Pareto front has recently grown reaches better trade-offs than fixed "
        "weights."
    ),
    task="`programs`, where responses are needlessly long, with one reward for being right and one for being brief.",
    arms=[
        programs.arm("dynamic_weights", {_EVERY: 2}, rewards=_REWARDS, rambling=True),
        programs.arm("dynamic_weights", {_EVERY: 1000}, name="fixed weights", rewards=_REWARDS, rambling=True),
    ],
    figure="Held-out accuracy times brevity, the area that the policy dominates",
    metric=hypervolume,
    rule=Beats(0.03),
    methods=["dynamic_weights"],
    versions=3,
    shows=["eval/score", "eval/rewards/brief"],
    note=(
        "This is the first of the paper's methods, which uses the hypervolume. The baseline is the same recipe with a "
        "constant scale."
    ),
)
