"""Pairwise Proximal Policy Optimization, arXiv:2310.00212."""

import random
from typing import Any

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs


def shifted(prompts: list[str], **columns: Any) -> list[float]:
    """It prefers just what the true reward does."""
    scores = programs.passes(**columns)
    return [score + random.Random(prompt).gauss(0, 1) for prompt, score in zip(prompts, scores, strict=True)]


_REWARDS = {"shifted": shifted}

CLAIM = Claim(
    paper="P3O",
    statement=(
        "Preferences determine a reward only up to a constant for each prompt. That constant harms PPO, but does not "
        "affect a pairwise update."
    ),
    task="`programs`, with a different constant added to each prompt's rewards.",
    arms=[
        programs.arm("p3o", rewards=_REWARDS),
        programs.arm("ppo", rewards=_REWARDS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["p3o"],
    versions=3,
    note="A script stands in for the reward model.",
)
