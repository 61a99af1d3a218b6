"""TPO: Aligning Large Language Models with Multi-branch & Multi-step Preference Trees, arXiv:2410.12854."""

from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax.claims import Beats, Claim
from rljax.data.examples import Example
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import traits
from rljax.marks import adds
from rljax.types import Rollouts

_STEP = 2  # letters


def trees(split: str, kind: str, *, validation: bool = False, binary: bool = False) -> list[Row]:
    """Four replies, which share their first step two by two. If `binary`, the best is set against all the others."""
    rows = traits.rankings(split, kind, validation=validation, responses=4)
    if kind == "prompts":
        return rows
    for row in rows:
        texts = row["responses"]
        for branch in (1, 3):
            texts[branch] = texts[branch - 1][:_STEP] + texts[branch][_STEP:]
        scores = [traits.merit(text, row["principle"]) for text in texts]
        row["scores"] = [float(score == max(scores)) for score in scores] if binary else scores
    return [row for row in rows if len(set(row["scores"])) > 1]


@adds(step_ids=3)
def in_steps(batch_of: Callable[..., Rollouts], examples: Sequence[Example]) -> Rollouts:
    """These replies have no lines, so a step is a fixed number of letters."""
    batch = batch_of(examples)
    return batch.adding(step_ids=np.maximum(batch.mask.cumsum(-1) - 1, 0) // _STEP)


def _config(method: str) -> ConfigDict:
    config = traits.config(method, {"recipe.losses.policy.beta": 0.5})
    config.data.source = rljax.bind(trees, binary=method == "dpo")
    if method == "tpo":
        config.recipe.collect = rljax.bind(in_steps)
    return config


CLAIM = Claim(
    paper="TPO",
    statement="Ranking all the branches of a tree, step by step, gives a better policy than DPO on pairs from it.",
    task="`traits`: trees of four graded responses. DPO pairs the best with each of the others, and has the same beta.",
    arms=[traits.arm("TPO", _config("tpo")), traits.arm("DPO", _config("dpo"))],
    figure=traits.REWARD,
    rule=Beats(0.02),
    methods=["tpo"],
    versions=2,
    note="A script grades the responses, and two letters represent one reasoning step.",
)
