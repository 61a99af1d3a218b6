"""Cal-QL: Calibrated Offline RL Pre-Training for Efficient Online Fine-Tuning, arXiv:2303.05479."""

import numpy as np

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import control, routes
from rljax.types import Metrics

SETTINGS = {
    **routes.HURRIED,
    **routes.OFF_POLICY,
    **control.rollout(rounds=100, envs=2),
    **control.agent(finetune=True, max_backup=True, samples=4, reward_scale=10.0),
}


def success_in_training(metrics: Metrics) -> float:
    """It is 0 if no episode has ended, as in a smoke run."""
    return float(np.nan_to_num(metrics["train/reward/mean"]))


CLAIM = Claim(
    paper="Cal-QL",
    statement=(
        "Keeping Q-values from falling below the data's own returns makes online fine-tuning after offline RL faster "
        "than CQL's."
    ),
    task=f"{routes.HURRIED_TASK}: 1,000 offline updates, and then 2,000 online steps.",
    arms=[
        Arm("Cal-QL", routes.config("cal_ql", SETTINGS | control.agent(horizon=9)), uses=routes.SLOW),
        Arm("CQL", routes.config("cql", SETTINGS), uses=routes.SLOW),
    ],
    figure=routes.WHILE_LEARNING,
    metric=success_in_training,
    rule=Beats(0.05),
    methods=["control:cal_ql"],
    versions=5,
    shows=["eval/score", "train/q"],
    note=(
        "Each seed of each arm has its own offline run. On this task, CQL's values do not fall far below the true "
        "ones, which is the fault that Cal-QL fixes. The paper's episodes are hundreds of steps long."
    ),
)
