"""Beyond Correctness: Harmonizing Process and Outcome Rewards through RL Training, arXiv:2509.03403."""

from typing import Any

from ml_collections import ConfigDict

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums


def right_parity(completions: list[str], terms: list[list[int]], **_: Any) -> list[float]:
    """1 if the answer is rightly odd or even, as it also is after two slips."""
    answers = [[f"={digit}" for digit in range(sum(row) % 2, 10, 2)] for row in terms]
    return [float(text.split("\n")[-1] in right) for text, right in zip(completions, answers, strict=True)]


def config(method: str) -> ConfigDict:
    made = sums.config(method, {"eval.reward": "sound"})
    made.rewards = {
        "parity": rljax.rewards.weighted(right_parity),
        "sound": rljax.rewards.weighted(sums.sound_steps, 0.0),
    }
    return made


CLAIM = Claim(
    paper="PROF",
    statement="Training only on the responses whose step scores agree with their outcome gives sounder reasoning "
    "than training on all of them.",
    task="Sums of five digits, where the reward checks only whether the answer is odd or even. So many rewarded "
    "solutions have wrong steps.",
    arms=[sums.arm("PROF", config("prof"), sums.WITH_VERIFIER), sums.arm("GRPO", config("grpo"))],
    figure="Fraction of held-out solutions in which every step is right",
    rule=Beats(0.05),
    methods=["prof"],
    shows=["eval/rewards/parity"],
    note="The verifier learns from steps that a script has labelled. GRPO trains on all 8 samples of a group, and "
    "PROF on 4 of them. The paper's comparison with blended rewards is not reproduced.",
)
