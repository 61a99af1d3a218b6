"""Datarus-R1: An Adaptive Multi-Step Reasoning LLM for Automated Data Analysis, arXiv:2508.13382."""

import re
from collections.abc import Mapping

from ml_collections import ConfigDict

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import graded_sums, staged, sums
from rljax.learners import Reader
from rljax.rewards import weighted


def structure(completions: list[str]) -> list[float]:
    """1 for a line for each term and then a marked answer, with no filler."""
    return [float(bool(re.fullmatch(r"(\d\n){5}=\d", reply))) for reply in completions]


def steps_and_whole(prompts: list[str], completions: list[str], models: Mapping[str, Reader]) -> list[float]:
    """Half is the verifier's mean score of a step, and half its score of the whole, which is that of the worst."""
    by_step = models["verifier"].step_scores(prompts, [reply.split("\n") for reply in completions])
    return [float(scores.mean() + scores.min()) / 2 for scores in by_step]


def right_and_well_formed(completions: list[str], terms: list[list[int]]) -> list[float]:
    rows = zip(sums.right_answer(completions, terms), structure(completions), strict=True)
    return [right * formed for right, formed in rows]


def _arm(name: str, **rewards: ConfigDict) -> Arm:
    return graded_sums.arm(name, "all", {"solved": staged.unpaid(right_and_well_formed), **rewards})


CLAIM = Claim(
    paper="Datarus-R1",
    statement=(
        "Shifting the weight on a cosine schedule, from a format reward to a learned reward for steps and whole "
        "solutions, gives more correct, well-formed solutions than fixed weights."
    ),
    task="Sums of five even digits, one step a line. One in five of the starting model's solutions contains filler.",
    arms=[
        _arm(
            "Cosine schedule",
            structure=weighted(structure, 1.0, final_weight=0.0, weight_schedule="cosine"),
            verifier=weighted(steps_and_whole, 0.0, final_weight=1.0, weight_schedule="cosine"),
        ),
        _arm("Fixed weights", structure=weighted(structure, 0.5), verifier=weighted(steps_and_whole, 0.5)),
    ],
    figure="Held-out solutions that are right and well formed",
    rule=Beats(0.03),
    shows=["start/score", "eval/rewards/structure"],
    note=(
        "The paper's notebooks and tools are not reproduced, and lines replace its tags. One verifier, trained on "
        "steps that a script has labelled, stands in for its hierarchical reward model. The abstract does not give the "
        "schedule's end points, so 1 and 0 are our choice. Both arms rise from 0.21 to about 0.5 and keep their format "
        "equally well, so there is no format collapse for a schedule to prevent."
    ),
)
