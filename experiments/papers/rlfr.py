"""RLFR: Extending Reinforcement Learning for LLMs with Flow Environment, arXiv:2510.10201."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import sums
from rljax.learners import Task, Trainee
from rljax.types import Metrics, Rollouts


def worked_problems(split: str, *, even: bool = False, hard: int = 2, validation: bool = False) -> list[dict[str, Any]]:
    """The sums, each with a right solution."""
    rows = sums.problems(split, even=even, hard=hard, validation=validation)
    rng = random.Random(split)
    return [row | {"solution": "\n".join(sums.attempt(row["terms"], rng, slips=0.0, idle=0.2))} for row in rows]


def update_and_compare(policy: Trainee, batch: Rollouts, all_tasks: Sequence[Task]) -> Metrics:
    """The plain schedule. It logs the flow's mean error on first wrong totals, on those before, and on line ends."""
    totals = np.cumsum([all_tasks[task_id].row["terms"] for task_id in batch.extras["task_ids"]], -1) % 10
    places = 2 * np.arange(totals.shape[-1])  # a line is a digit and its end
    is_wrong = batch.tokens[..., places] != 1 + totals[:, None]  # the digits' tokens follow the stop token
    slips = is_wrong.cumsum(-1)
    errors = batch.extras["flow_errors"]
    kinds = {
        "wrong": errors[..., places][is_wrong & (slips == 1)],
        "sound": errors[..., places][slips == 0],
        "line_end": errors[..., places + 1][slips == 0],
    }
    means = {f"flow_error/{kind}": float(found[found > 0].mean()) for kind, found in kinds.items() if found.any()}
    return policy.update(batch) | means


def config(method: str, settings: sums.Settings) -> ConfigDict:
    made = sums.config(method)
    made.data.source = rljax.bind(worked_problems)
    if method == "rlfr":
        made.recipe.schedule = rljax.bind(update_and_compare)
    return rljax.config.override(made, settings)


# The flow is tiny, so it needs a higher rate and more passes than a real model's.
FLOW: sums.Settings = {"recipe.collect.learning_rate": 3e-3, "recipe.collect.passes": 32}

CLAIM = Claim(
    paper="RLFR",
    statement=(
        "Penalising tokens whose hidden states are poorly predicted by a flow model, fitted to good solutions, gives a "
        "higher accuracy than the outcome reward alone."
    ),
    task=(
        "Sums of five digits with at least two hard additions. Many groups have no correct answer, and a wrong answer "
        "is caused by one or two tokens out of about thirteen."
    ),
    arms=[sums.arm("RLFR", config("rlfr", FLOW)), sums.arm("GRPO", config("grpo", {}))],
    figure="Held-out accuracy",
    rule=Beats(0.03),
    methods=["rlfr"],
    shows=["train/flow_error/wrong", "train/flow_error/sound", "train/flow_error/line_end"],
    versions=7,
    note=(
        "Only RLFR gets worked solutions, 256 of them. The flow's error is 50% higher on wrong totals than on correct "
        "ones. But it is equally high at the ends of correct lines, so those are penalised too. The penalty has the "
        "paper's size. On the search seeds, there is no lead with 30 or 100 times that size, with harder sums, or with "
        "smaller groups."
    ),
)
