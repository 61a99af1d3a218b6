"""RLBFF: Binary Flexible Feedback to bridge between Human Feedback & Verifiable Rewards, arXiv:2509.21319."""

from collections.abc import Sequence

from ml_collections import ConfigDict

import rljax
from rljax.claims import Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import judging, small, traits
from rljax.learners import Reader
from rljax.types import Metrics

_PRINCIPLES = ("E+", "O+", "M-")
_TEMPLATE = "{prompt}{principle}{response}"


def feedback(split: str, kind: str, *, validation: bool = False) -> list[Row]:
    """The same replies, each with a verdict on one principle; or as pairs, ranked by all the principles together."""
    rows = traits.rankings(split, validation=validation, principles=_PRINCIPLES, users=True)
    if kind == "chats":
        return [
            {"prompt": [{"role": "user", "content": _TEMPLATE.format(**row, response=text)}], "completion": verdict}
            for row in rows
            for text in row["responses"]
            for verdict in ["Yes" if traits.merit(text, row["principle"]) > 0.5 else "No"]
        ]
    if split == "train":
        for row in rows:
            row["scores"] = [sum(traits.merit(text, each) for each in _PRINCIPLES) for text in row["responses"]]
    return rows


def accuracy(trial: Trial) -> Metrics:
    assert trial.run
    models = {"judge": Reader(*trial.run.model())}

    def scores(rows: list[Row], texts: list[str]) -> Sequence[object]:
        prompts = [row["prompt"] for row in rows]
        principles = [row["principle"] for row in rows]
        return rljax.rewards.principle_judge(prompts, texts, models, principle=principles, template=_TEMPLATE)

    return {"eval/accuracy": judging.pair_accuracy(feedback("test", "rankings", validation=trial.searching), scores)}


def _config(method: str, settings: small.Settings) -> ConfigDict:
    config = traits.config(method, traits.SCORING | {"steps": 400} | settings)
    config.data.source = rljax.bind(feedback)
    return config


CLAIM = Claim(
    paper="RLBFF",
    statement=(
        "A judge that predicts whether a principle is met can follow whichever principle a user names, unlike a "
        "Bradley-Terry model."
    ),
    task=(
        "`traits`: both arms see the same responses, labelled either yes or no on one principle, or with an overall "
        "preference."
    ),
    arms=[
        traits.arm("principle judge", _config("sft", {"rollout.prompts": 64, "eval.tasks": 8}), measure=accuracy),
        traits.arm("Bradley-Terry", _config("bradley_terry", {})),
    ],
    figure="Fraction of held-out pairs that are ranked correctly under their user's principle",
    metric="eval/accuracy",
    rule=Beats(0.05),
    versions=3,
    note="A script gives the verdicts, whereas the paper extracts them from written feedback. No policy is trained.",
)
