"""GDPO, arXiv:2601.05242."""

from typing import Any

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs


def brief(completions: list[str], **_: Any) -> list[float]:
    return [float(completion.count(programs.CHECK) <= 2) for completion in completions]


def both(**columns: Any) -> list[float]:
    scores = zip(programs.passes_if_checked(**columns), brief(**columns), strict=True)
    return [right * short for right, short in scores]


_REWARDS = {"right": programs.passes_if_checked, "brief": brief, "both": rljax.rewards.weighted(both, 0.0)}

CLAIM = Claim(
    paper="GDPO",
    statement="With several rewards, normalising each separately satisfies them all better than normalising their sum.",
    task="`programs`, where responses are needlessly long, with one reward for being right and one for being brief.",
    arms=[
        programs.arm("gdpo", rewards=_REWARDS, rambling=True),
        programs.arm("grpo", rewards=_REWARDS, rambling=True),
    ],
    figure="Held-out responses that are both right and brief",
    metric="eval/rewards/both",
    rule=Beats(0.03),
    methods=["gdpo"],
    versions=3,
    shows=["eval/score", "eval/rewards/brief"],
)
