"""Evaluating Robustness of Reward Models for Mathematical Reasoning, arXiv:2410.01729."""

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import judging
from rljax.types import Metrics


def one_to_many(trial: Trial) -> Metrics:
    return judging.validity(trial, judging.benchmark(trial, rivals=9, lead=0.2), "beats_all")


def one_to_one(trial: Trial) -> Metrics:
    return judging.validity(trial, judging.benchmark(trial, rivals=1, lead=0.2, terse=True), "accuracy")


CLAIM = Claim(
    paper="RewardMATH",
    statement=(
        "Comparing one correct response with many incorrect ones in the same style predicts a reward model's "
        "usefulness better than a pair in two different styles."
    ),
    task=(
        "`traits`: eight reward models, some of which have a length bias. In the pairs, the correct response is the "
        "short one."
    ),
    arms=[
        Arm("one to many", uses=judging.REWARD_MODELS, measure=one_to_many),
        Arm("one to one", uses=judging.REWARD_MODELS, measure=one_to_one),
    ],
    figure=judging.CORRELATION,
    metric="correlation",
    rule=Beats(0.1),
    versions=2,
    shows=["mean_score"],
    note=(
        "The data is generated, and the published scores are not reproduced. The seeds vary the prompts, but not the "
        "models."
    ),
)
