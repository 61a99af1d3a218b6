"""Aligning Language Models Using Follow-up Likelihood as Reward Signal, arXiv:2409.13948."""

import random
from collections.abc import Sequence

import rljax
from rljax.claims import Claim, Matches, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import judging, traits
from rljax.learners import Reader
from rljax.types import Metrics

_PRINCIPLES = ("E+",)  # one that a reward model can learn well


def conversations(split: str, *, validation: bool = False) -> list[Row]:
    """Each reply of the pairs by itself, and what a user says next: "Yes" with a chance that is the reply's merit."""
    rng = random.Random(split)
    rows = []
    for row in traits.rankings(split, validation=validation, principles=_PRINCIPLES):
        for text, merit in zip(row["responses"], row["scores"], strict=True):
            # This chat template shows no roles, so the follow-up can be trained on as if it were a reply.
            chat = [{"role": "user", "content": row["prompt"]}, {"role": "user", "content": text}]
            rows.append({"prompt": chat, "completion": "Yes" if rng.random() < merit else "No"})
    return rows


def accuracy(trial: Trial) -> Metrics:
    assert trial.run
    models = {"judge": Reader(*trial.run.model())}

    def scores(rows: list[Row], texts: list[str]) -> Sequence[object]:
        prompts = [row["prompt"] for row in rows]
        return rljax.rewards.follow_up_likelihood(prompts, texts, models, pleased=("Yes",), displeased=("No",))

    held_out = traits.rankings("test", validation=trial.searching, principles=_PRINCIPLES)
    return {"eval/accuracy": judging.pair_accuracy(held_out, scores)}


_CONFIG = traits.config("sft", traits.SCORING | {"rollout.prompts": 64, "eval.tasks": 8})
_CONFIG.data.source = rljax.bind(conversations)
_BRADLEY_TERRY = traits.config("bradley_terry", traits.SCORING, principles=_PRINCIPLES)

CLAIM = Claim(
    paper="FLR",
    statement=(
        "The likelihood that a language model gives to a pleased follow-up message ranks responses as well as a "
        "trained reward model does."
    ),
    task=(
        "`traits`: the language model is trained on conversations, with no preference labels. The reward model is "
        "trained on the same responses in pairs."
    ),
    arms=[traits.arm("follow-up likelihood", _CONFIG, measure=accuracy), traits.arm("Bradley-Terry", _BRADLEY_TERRY)],
    figure=traits.ACCURACY,
    metric="eval/accuracy",
    rule=Matches(0.05, learns=0.7),
    versions=3,
    note=(
        "A script plays the user. A small model trained on those conversations stands in for a chat model. The "
        "follow-up likelihood is well above chance, but one noisy verdict for each response teaches less than an exact "
        "comparison."
    ),
)
