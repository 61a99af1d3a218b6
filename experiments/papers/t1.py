"""Advancing Language Model Reasoning through Reinforcement Learning and Inference Scaling, arXiv:2501.11651."""

import random

import rljax
from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import locks, staged

_SHOWN = 160  # locks that SFT has solutions of


def solutions(split: str, *, clean: bool = False, validation: bool = False) -> list[Row]:
    """A searcher's replies for a few locks; or, if `clean`, replies for the same locks that try the right key first."""
    every = locks.locks(split, validation=validation)
    keys = {row["prompt"]: row["keys"] for row in random.Random(split).sample(every, _SHOWN)}
    rows = [row for row in locks.searches(split, retries=0.4, validation=validation) if row["prompt"] in keys]
    if clean:
        return [row | {"completion": locks.tried(row["prompt"], keys[row["prompt"]])} for row in rows]
    return rows


def opens_if_cut(completions: list[str], keys: list[str], *, tries: int = 1) -> list[float]:
    """1 if the reply would be right, were its thinking cut off after so many tries."""
    rows = zip(completions, keys, strict=True)
    return [float(locks.last_key(reply[: tries * locks.TRY]) == right) for reply, right in rows]


_REWARDS = {
    "opens": rljax.rewards.weighted(locks.opens),
    "cut_after_1": rljax.rewards.weighted(opens_if_cut, 0.0, tries=1),
    "cut_after_2": rljax.rewards.weighted(opens_if_cut, 0.0, tries=2),
}

CLAIM = Claim(
    paper="T1",
    statement=(
        "SFT on solutions with failed attempts and checks, followed by RL that keeps exploring, solves more than RL "
        "after SFT on clean solutions."
    ),
    task=(
        "`locks`, with solutions for 160 locks. That is too few to learn to predict the right key, so trying keys is "
        "easier."
    ),
    arms=[
        staged.arm(
            "T1",
            tries=staged.sft(solutions, 300),
            rl=staged.rl("t1", locks.locks, _REWARDS, locks.SIZES | {"rollout.temperature": 1.2}),
        ),
        staged.arm(
            "RLOO from clean solutions",
            clean=staged.sft(rljax.bind(solutions, clean=True), 300),
            rl=staged.rl("rloo", locks.locks, _REWARDS, locks.SIZES),
        ),
    ],
    figure="Held-out locks opened",
    rule=Beats(0.05),
    methods=["t1"],
    versions=2,
    shows=["start/score", "eval/rewards/cut_after_1", "eval/rewards/cut_after_2", "eval/length/mean"],
    note=(
        "A script writes both kinds of solution, and the paper's maths tasks are not reproduced. Groups have 8 "
        "responses, and the paper's have 64. The arms differ in both their SFT and their RL, so this tests the whole "
        "pipeline and not its parts. Both sample equally many responses, and T1's are longer. The gain needs scarce "
        "data: with solutions for all the training locks, clean SFT alone scores 0.99 on the search seed, and leads."
    ),
)
