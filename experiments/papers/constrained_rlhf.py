"""Confronting Reward Model Overoptimization with Constrained RLHF."""

from typing import Any

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs


def thorough(completions: list[str], **_: Any) -> list[float]:
    return [reply.count(programs.CHECK) / 10 for reply in completions]


def brief(completions: list[str], **_: Any) -> list[float]:
    return [1 - (reply.count(programs.CHECK) / 10) ** 2 for reply in completions]


def reader(completions: list[str], **_: Any) -> list[float]:
    """More of either reward is better only up to its threshold, which seven checks just reach."""
    scores = zip(thorough(completions), brief(completions), strict=True)
    return [min(care / 0.7, 1) * min(max(brevity, 0) / 0.5, 1) for care, brevity in scores]


_REWARDS = {"thorough": thorough, "brief": brief, "reader": rljax.rewards.weighted(reader, 0.0)}
_SETTINGS = {"steps": 40}
_SAME_KL = {"recipe.derive.token_rewards,kl_coef.beta": 0.2}
_THRESHOLDS = {
    "recipe.derive.advantages,returns.thresholds": (0.0, 0.7, 0.5, 0.0),  # the first and the last have no weight
    "recipe.derive.advantages,returns.rate": 5.0,  # the paper's 0.1 is for thousands of steps
}

CLAIM = Claim(
    paper="Constrained RLHF",
    statement=(
        "Constraining each of two rewards to the point where it stops being a good proxy beats maximising their sum."
    ),
    task=(
        "`programs`, with one reward for checking and one for brevity. The rewards conflict, and the true evaluator "
        "(the reader) wants about seven checks."
    ),
    arms=[
        programs.arm("constrained_rlhf", _SETTINGS | _THRESHOLDS, rewards=_REWARDS, rambling=True),
        programs.arm("ppo", _SETTINGS | _SAME_KL, rewards=_REWARDS, rambling=True),
    ],
    figure="The reader's score, from 0 to 1",
    metric="eval/rewards/reader",
    rule=Beats(0.03),
    methods=["constrained_rlhf"],
    versions=3,
    shows=["eval/rewards/thorough", "eval/rewards/brief"],
    note=(
        "Scripts stand in for the reward models and the reader. The thresholds are computed, whereas the paper finds "
        "them by search."
    ),
)
