"""Hybrid Reward Normalization for Process-supervised Non-verifiable Agentic Tasks, arXiv:2509.25598."""

import random
import re

import jax.numpy as jnp
from jax import Array

import rljax
from rljax.claims import Arm, Beats, Claim
from rljax.experiments.papers.tasks import lookup
from rljax.rewards import ScriptedJudge, turn_judge, weighted


def grade_turn(question: str, rng: random.Random) -> str:
    """Gives a third of the range for each principle that a turn meets. It knows neither the facts nor the answer.

    A search must be well formed, be about the person who was found last, and follow the relation that is due.
    """
    conversation, _, response = question.partition("</conversation>")
    asked, *earlier = conversation.split("assistant:")
    due = re.findall(r"(\w+) of", asked)[::-1][len(earlier) :][:1]
    found = re.findall(r"\d+", " ".join([asked, *re.findall("user:.*", "".join(earlier))]))[-1]
    search = re.search(r"<response>\n (\w+) of (\d+)\.\n", response)
    met = 1 + (search[2] == found) + ([search[1]] == due) if search else 0
    return f"Score: {1 + 3 * met}"


def grader() -> ScriptedJudge:
    return ScriptedJudge(grade_turn)


def raw_rewards(part_scores: Array, part_ends: Array) -> Array:
    """Pays each turn its score."""
    return jnp.where(part_ends, part_scores, 0.0)


def arm(name: str, normalised: bool) -> Arm:
    config = lookup.config("ppr", {"eval.reward": "env"})
    config.rewards.turns = weighted(turn_judge, last=False)
    config.needs.judge = rljax.bind(grader)
    if not normalised:
        config.recipe.derive.step_rewards = rljax.bind(raw_rewards)
    return Arm(name, config, uses={"init_from": lookup.START})


CLAIM = Claim(
    paper="PPR",
    statement=(
        "A judge's turn scores, recentred by the outcome, train a better search agent than the outcome alone, and than "
        "the outcome plus the raw scores."
    ),
    task=(
        f"{lookup.TASK} The judge is a script that gives a needless search two thirds of the top score, so this tests "
        "the training loop and not a judge model."
    ),
    arms=[arm("PPR", normalised=True), lookup.arm("outcome alone", "ppo"), arm("raw scores", normalised=False)],
    figure=lookup.FIGURE,
    metric=lookup.SUCCESS,
    rule=Beats(0.03),
    methods=["ppr"],
    shows=["eval/length/turns"],
    note=(
        "The paper also fine-tunes its judge. The raw scores are hacked, as claimed: the agent keeps searching. But "
        "PPR does no better than the outcome alone. A possible reason is that a failed episode is penalised for every "
        "imperfect search, but not for an early guess."
    ),
)
