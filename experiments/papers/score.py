"""Training Language Models to Self-Correct via Reinforcement Learning, arXiv:2409.12917."""

from ml_collections import ConfigDict

from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import guesses

_STAGE = 25  # steps of each of SCoRe's two stages
_SETTINGS = {"steps": _STAGE, "recipe.collect.request": guesses.RETRY}


def _without_stage_one_or_bonus() -> ConfigDict:
    config = guesses.config("score", _SETTINGS | {"steps": 2 * _STAGE, "recipe.derive.advantages.bonus": 0.0})
    del config.recipe.models.start_stage_one
    return config


CLAIM = Claim(
    paper="SCoRe",
    statement="A first stage that trains only the second attempt, and then a bonus for improving, give better second "
    "attempts than plain RL on both attempts does.",
    task=(
        "`guesses`, where checking is easier than guessing. The starting model checks its first attempt, and then "
        "mostly repeats it, right or wrong."
    ),
    arms=[
        Arm("SCoRe", guesses.config("score", _SETTINGS), uses={"init_from": guesses.START}),
        Arm("RL on both attempts", _without_stage_one_or_bonus(), uses={"init_from": guesses.START}),
    ],
    figure="Held-out accuracy of the second attempt",
    rule=Beats(0.03),
    methods=["score"],
    versions=4,
    shows=["eval/attempt_1/solved", "eval/attempts/wrong_to_right", "eval/attempts/right_to_wrong"],
    note=(
        "The baseline takes as many steps as both stages together. SCoRe's count of sampled tokens covers only its "
        "second stage. Plain RL learns to use the check by itself, so this task lacks the collapse that the first "
        "stage is meant to prevent."
    ),
)
