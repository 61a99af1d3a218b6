"""Recursive Introspection: Teaching Language Model Agents How to Self-Improve, arXiv:2407.18219."""

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import guesses
from rljax.types import Metrics

_TOKENS = 18_000
_SETTINGS = {"steps": 200, "recipe.collect.request": guesses.RETRY}


def _single_turn() -> ConfigDict:
    config = guesses.config("rise_introspection", _SETTINGS | {"recipe.collect.attempts": 1})
    config.recipe.evaluate = rljax.recipes.grpo().evaluate  # independent samples
    return config


def _solved_in_two(metrics: Metrics) -> float:
    if "eval/attempts/either_solved" in metrics:
        return metrics["eval/attempts/either_solved"]
    return metrics["eval/pass@2"]


CLAIM = Claim(
    paper="RISE (introspection)",
    statement=(
        "A model trained on improved retries solves more tasks in successive attempts than a model trained on single "
        "attempts solves in as many independent attempts."
    ),
    task="`guesses`. When asked to try again, the starting model mostly repeats its wrong guess.",
    arms=[
        Arm("RISE", guesses.config("rise_introspection", _SETTINGS), {"init_from": guesses.START}, _TOKENS),
        Arm("single attempts", _single_turn(), {"init_from": guesses.START}, _TOKENS),
    ],
    figure="Fraction of held-out tasks that either of two attempts solves",
    metric=_solved_in_two,
    rule=Beats(0.05),
    methods=["rise_introspection"],
    versions=3,
    shows=["eval/attempt_1/solved", "eval/score"],
    note=(
        "This is the paper's oracle setting, which stops at a correct attempt, with two attempts in place of five. The "
        "baseline is the same reward-weighted training on first attempts only."
    ),
)
