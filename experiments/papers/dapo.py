"""DAPO, arXiv:2503.14476."""

from rljax.claims import Beats, Claim
from rljax.experiments.papers.tasks import programs

_NO_PENALTY = {"recipe.derive.rewards.factor": 0.0}  # every right reply is as long as the limit

CLAIM = Claim(
    paper="DAPO",
    statement="A higher upper clip, a token mean and dynamic sampling together beat GRPO.",
    task="`programs`, where many groups are all wrong early in training, and all right later.",
    arms=[
        programs.arm("dapo", _NO_PENALTY, tokens=programs.TOKENS),
        programs.arm("grpo", programs.FOUR_UPDATES, tokens=programs.TOKENS),
    ],
    figure="Held-out problems solved",
    rule=Beats(0.03),
    methods=["dapo"],
    versions=3,
    note=(
        "Discarded groups count against the token budget, so DAPO takes fewer steps than GRPO here. The paper compares "
        "at equal steps."
    ),
)
