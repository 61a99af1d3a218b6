"""RewardBench 2: Advancing Reward Model Evaluation, arXiv:2506.01937."""

from rljax.claims import Arm, Claim, Matches, Trial
from rljax.experiments.papers.tasks import judging
from rljax.types import Metrics


def best_of_four(trial: Trial) -> Metrics:
    return judging.validity(trial, judging.benchmark(trial, rivals=3, lead=0.2), "best_of_n")


def easy_pairs(trial: Trial) -> Metrics:
    return judging.validity(trial, judging.benchmark(trial, rivals=1, lead=0.5), "accuracy")


CLAIM = Claim(
    paper="RewardBench 2",
    statement=(
        "Selecting the correct response among four is a harder test of reward models than pairs, and still predicts "
        "best-of-N performance."
    ),
    task="`traits`: eight reward models, trained on labels with varying noise and bias, are scored by both tests.",
    arms=[
        Arm("best of four", uses=judging.REWARD_MODELS, measure=best_of_four),
        Arm("easy pairs", uses=judging.REWARD_MODELS, measure=easy_pairs),
    ],
    figure=judging.CORRELATION,
    metric="correlation",
    rule=Matches(0.05, learns=0.7),
    versions=2,
    shows=["mean_score"],
    note=(
        "The data is generated, and the published scores are not reproduced. The seeds vary the prompts, but not the "
        "models. The best-of-four test is harder, with a mean score of 0.39 against 0.68, and predicts better. The "
        "claim fails only because the rule also needs the pairs to predict well."
    ),
)
