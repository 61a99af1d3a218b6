"""Cooper: Co-Optimizing Policy and Reward Models in Reinforcement Learning for Large Language Models."""

import itertools
from collections.abc import Mapping

import scipy.special

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small
from rljax.learners import Reader

_LETTERS = "abcd"
_TEMPLATE = "{answer}="


def questions(split: str, kind: str, *, validation: bool = False) -> list[Row]:
    """Name a word's last letter. The reward model's labels cover only the questions whose answer is "a" or "b"."""
    words = map("".join, itertools.product(_LETTERS, repeat=4))
    rows: list[Row] = [{"prompt": word, "answer": word[-1]} for word in words if small.belongs(word, split, validation)]
    if kind == "prompts":
        return rows
    replies = [*_LETTERS, "=", ""]
    covered = [row for row in rows if row["answer"] in "ab"]
    return [row | {"responses": replies, "scores": rule(replies, [row["answer"]] * len(replies))} for row in covered]


def rule(completions: list[str], answer: list[str]) -> list[float]:
    return [float(text == right) for text, right in zip(completions, answer, strict=True)]


def fixed_model(completions: list[str], answer: list[str], models: Mapping[str, Reader]) -> list[float]:
    """The chance of being right, as Cooper's reward model gives it before it goes on learning."""
    prompts = [_TEMPLATE.format(answer=right) for right in answer]
    return scipy.special.expit(models["verifier"].scores(prompts, completions)).tolist()


_SETTINGS = small.SMALL | {
    "steps": 160,
    "optimizer.schedule": "linear",
    "model.alphabet": _LETTERS + "=",
    "rollout.prompts": 16,
    "rollout.max_new_tokens": 1,
    "recipe.losses.kl.coef": 0.001,
    "eval.reward": "rule",
    "eval.samples": 8,
}
_OWN = {"recipe.reward_model": {"warmup": 0, "rate_scale": 1.0, "template": _TEMPLATE}}
_COOPER = rljax.text_config("cooper", source=questions, rewards=rule, settings=_SETTINGS | _OWN)
_FIXED = rljax.text_config(
    source=questions,
    rewards={"rule": rljax.rewards.weighted(rule, 0.0), "fixed_model": fixed_model},
    needs={"verifier": rljax.rewards.pretrained},
    settings=_SETTINGS,
)
_VERIFIER = Arm("verifier", _COOPER.recipe.models.second.fn(_COOPER, steps=200, learning_rate=3e-3, prompts=32))

CLAIM = Claim(
    paper="Cooper",
    statement=(
        "A reward model that keeps learning from correct responses and corrupted copies of them is exploited less than "
        "a fixed reward model."
    ),
    task="Name a word's last letter. The reward model was trained on half of the answers, and misjudges the others.",
    arms=[
        Arm("Cooper", _COOPER, uses={"recipe.models.second.path": _VERIFIER}),
        Arm("fixed reward model", _FIXED, uses={"needs.verifier.path": _VERIFIER}),
    ],
    figure="Fraction of held-out responses that are right",
    rule=Beats(0.05),
    methods=["cooper"],
    versions=3,
    shows=["train/reward_model/accuracy"],
    note="A copy is corrupted by changing its letter, whereas the paper asks a language model to do it.",
)
