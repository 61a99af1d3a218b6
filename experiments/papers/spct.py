"""Inference-Time Scaling for Generalist Reward Modeling, arXiv:2504.02495."""

import functools
import random

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import grading
from rljax.learners import Reader
from rljax.types import Metrics

_FORM = grading.grades(grading.WITHOUT_RUBRIC)
# What the preferences go by, for each first letter of a prompt.
_TASTES = {"y": "PQR", "z": "STU"}


def preferences(split: str, *, validation: bool = False) -> list[Row]:
    """Lists with one best response. As in the paper, a verdict is right if it scores that one above the others."""
    rng = random.Random(f"spct {split} {validation and split != 'train'}")
    rows: list[Row] = []
    while len(rows) < (1024 if split == "train" else 256):
        tag = rng.choice(list(_TASTES))
        row = {"prompt": tag + rng.choice(grading.TAGS)} | grading.ranking(rng, _TASTES[tag], 3, split, validation)
        best = max(row["scores"])
        if row["scores"].count(best) == 1:
            rows.append(row | {"scores": [float(score == best) for score in row["scores"]]})
    return rows


def accuracy(trial: Trial, votes: int) -> Metrics:
    judge = Reader(*trial.run.model()) if trial.run else rljax.runtime.load_reader(trial.paths["start"])
    rows = preferences("test", validation=trial.searching)[: 8 if trial.smoke else None]
    return {"eval/accuracy": grading.pair_accuracy(judge, _FORM, rows, trial.seed, votes)}


def _spct() -> ConfigDict:
    def phase(method: str, settings: dict[str, object]) -> ConfigDict:
        settings = grading.SETTINGS | grading.RL | settings
        return rljax.recipes.judge_config(method, form=_FORM, source=preferences, settings=settings)

    return rljax.runtime.in_phases(
        rejective=phase("expert_iteration", {"steps": 10}),
        rl=phase("grpo", {"steps": 20, "recipe.losses.kl.coef": 0.08}),
    )


CLAIM = Claim(
    paper="SPCT (DeepSeek-GRM)",
    statement="A judge that is trained to write its own principles improves when several of its samples vote.",
    task=(
        "`grading`, where a preference depends on three prompt-specific principles, and each response of the judge "
        "grades by only one. The judge imitates its own correct responses, and GRPO then rewards correct ones."
    ),
    arms=[
        grading.arm("SPCT, 8 votes", _spct(), functools.partial(accuracy, votes=8)),
        grading.arm("SPCT, its likeliest reply", _spct(), functools.partial(accuracy, votes=1)),
    ],
    beside=[Arm("untuned, 8 votes", uses={"start": grading.START}, measure=functools.partial(accuracy, votes=8))],
    figure=grading.ACCURACY,
    metric="eval/accuracy",
    rule=Beats(0.03),
    versions=2,
    note=(
        "The gain comes from voting alone: with 8 votes, the untuned judge does as well as the tuned one. The judge "
        "writes a principle and grades, but no critique. It gets no hints, and there is no meta reward model."
    ),
)
