"""DRIVE: Data Curation Best Practices for RLVR in Competitive Code Generation, arXiv:2511.06307."""

import dataclasses

from ml_collections import ConfigDict

import rljax
from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import programs, small
from rljax.learners import task_pool

_BROAD = 16  # steps
_FOCUSED = 24


def _difficulty(row: Row) -> int:
    """The programmer knows the words in four grades, from the first of the alphabet to the last."""
    return sum(4 * programs.WORDS.index(word) // len(programs.WORDS) for word in row["prompt"].removesuffix("="))


def problems(split: str, *, hard: int = 0, validation: bool = False) -> list[Row]:
    """All training problems, or so many of their `hard` third. Only the hardest third of the others is held out."""
    rows = programs.problems(split, validation=validation)
    third = sorted(rows, key=_difficulty)[-len(rows) // 3 :]
    if split != "train":
        return third
    return third[:: len(third) // hard][:hard] if hard else rows


def _grpo(settings: small.Settings, hard: int = 0) -> ConfigDict:
    config = programs.config("grpo", settings)
    config.data.source = rljax.bind(problems, hard=hard)
    return config


_HARD = _grpo({"steps": _FOCUSED, "rollout.prompts": 4, "rollout.group_size": 32, "pool.retry": 0.0}, hard=48)
_HARD.pool.choose = rljax.bind(task_pool.least_solved, share=0.5)
_AFTER_SFT = programs.arm("grpo")

CLAIM = Claim(
    paper="DRIVE",
    statement=(
        "GRPO with small groups on all problems, and then with large groups on the few hardest, solves more hard "
        "problems than a single stage with as many samples."
    ),
    task="`programs`, whose problems run from easy to nearly hopeless.",
    arms=[
        dataclasses.replace(
            _AFTER_SFT, name="Two stages", config=rljax.in_phases(broad=_grpo({"steps": _BROAD}), hard=_HARD)
        ),
        dataclasses.replace(_AFTER_SFT, name="One stage", config=_grpo({"steps": _BROAD + _FOCUSED})),
    ],
    figure="Problems solved, among the hardest third of the held-out ones",
    rule=Beats(0.03),
    shows=["start/score", "eval/pass@8"],
    note=(
        "Competitive programming is not reproduced. A script picks 48 hard problems for the second stage, which "
        "samples each once and then keeps the half that the policy solves least. Its groups have 32 responses, and the "
        "paper's have 64. All responses have the same length, so the first stage's shorter length limit is left out. "
        "The second stage does harm here, probably because 48 problems contain few of the words that held-out problems "
        "need."
    ),
)
