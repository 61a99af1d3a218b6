"""Arithmetic Control of LLMs for Diverse User Preferences: Directional Preference Alignment, arXiv:2402.18571."""

import math

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.data.values import with_system
from rljax.experiments.papers.tasks import traits

along_directions = rljax.recipes.dpa().arrange.fn


def _objectives(text: str, principle: str) -> tuple[float, float]:
    """Helpfulness and verbosity. They conflict, since a longer reply can help more."""
    verbosity = len(text) / traits.LONGEST
    return traits.merit(text, principle) * verbosity, verbosity


def with_objectives(row: Row) -> Row:
    return row | {"objectives": [_objectives(text, row["principle"]) for text in row.get("responses", ())]}


def for_users(rows: list[Row], split: str, rng: np.random.Generator, *, goal: str) -> list[Row]:
    """The recipe's own rows for training. Each held-out prompt gets a user, who has a direction."""
    if split != "prompts":
        return along_directions(rows, split, rng, draws=2, low=-90.0, goal=goal)
    result = []
    for row, angle in zip(rows, np.radians(rng.uniform(-90, 0, len(rows))), strict=True):
        direction = [math.cos(angle), math.sin(angle)]
        asked = goal.replace("{}", " and ".join(str(round(100 * weight)) for weight in direction))
        result.append(row | {"prompt": with_system(row["prompt"], asked), "direction": direction})
    return result


def along(completions: list[str], principle: list[str], direction: list[list[float]]) -> list[float]:
    """A reply's objectives along its user's direction. One that is not well formed is all verbosity and no help."""
    return [
        float(np.dot(weights, _objectives(text, asked) if traits.is_well_formed(text) else (0, 1)))
        for text, asked, weights in zip(completions, principle, direction, strict=True)
    ]


def _config(goal: str) -> ConfigDict:
    config = traits.config("dpa", {"steps": 128, "data.max_tokens": 32, "eval.tasks": 256}, responses=8)
    config.data.format = rljax.bind(with_objectives)
    config.recipe.arrange = rljax.bind(for_users, goal=goal)
    config.rewards.true_reward = rljax.rewards.weighted(along)
    return config


CLAIM = Claim(
    paper="DPA",
    statement=(
        "One model that is conditioned on each user's trade-off between two objectives serves users better than a "
        "model with one fixed trade-off."
    ),
    task=(
        "`traits`: users range from wanting only helpfulness to wanting only brevity. The baseline is not told what a "
        "user wants."
    ),
    arms=[traits.arm("DPA", _config("{}")), traits.arm("one trade-off", _config(""))],
    figure="Mean reward under each held-out user's own trade-off",
    rule=Beats(0.03),
    methods=["dpa"],
    versions=2,
    note=(
        "A script scores both objectives. There is one round, with 8 candidates, and the preference directions span 90 "
        "degrees."
    ),
)
