"""Policy Filtration in RLHF to Fine-Tune LLM for Code Generation."""

import random
from typing import Any

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs


def unreliable(prompts: list[str], completions: list[str], solution: list[str], **_: Any) -> list[float]:
    """1 if every instruction is right, 0 if none is, and otherwise any score between, the same each time."""
    scores = []
    for prompt, reply, right in zip(prompts, completions, solution, strict=True):
        if reply == right:
            scores.append(1.0)
        elif any(written == wanted for written, wanted in zip(reply, right, strict=False)):
            scores.append(random.Random(prompt + reply).random())
        else:
            scores.append(0.0)
    return scores


_REWARDS = {"unreliable": unreliable}

CLAIM = Claim(
    paper="PF-PPO",
    statement=(
        "A reward model is least accurate on middling responses, so PPO learns better from each group's best response "
        "and one random other than from all of them."
    ),
    task="`programs`, with a reward that is noisy for responses that are partly right.",
    arms=[
        programs.arm("pf_ppo", rewards=_REWARDS),
        programs.arm("ppo", rewards=_REWARDS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["pf_ppo"],
    versions=3,
    note="A script stands in for the reward model.",
)
