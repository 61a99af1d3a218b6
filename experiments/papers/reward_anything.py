"""RewardAnything: Generalizable Principle-Following Reward Models, arXiv:2506.03637."""

import functools
import itertools
import random
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import grading
from rljax.learners import Reader
from rljax.rewards.judge_forms import form_of
from rljax.types import Metrics

# A rubric is two principles. Each principle is trained on, but not these combinations.
_TESTED = [("P", "Q"), ("R", "S"), ("T", "U")]
_SEARCHED = [("Q", "R"), ("S", "T"), ("U", "P")]
_TRAINED = [
    pair for pair in itertools.permutations(grading.PRINCIPLES, 2) if set(pair) not in map(set, _TESTED + _SEARCHED)
]
_WITH_RUBRIC = "{prompt}{responses}{rubric}\n"  # the first principle stands where the start has learnt to see "="


def rankings(split: str, *, validation: bool = False) -> list[Row]:
    rng = random.Random(f"lists {split} {validation and split != 'train'}")
    held_out = _SEARCHED if validation else _TESTED
    rows = []
    for principles in rng.choices(_TRAINED, k=1024) if split == "train" else held_out * 85:
        row = {"prompt": "".join(rng.choices(grading.TAGS, k=2)), "rubric": "".join(principles)}
        rows.append(row | grading.ranking(rng, principles, 3, split, validation))
    return rows


def closeness(scores: np.ndarray, truth: np.ndarray) -> float:
    """The mean of the four parts of the paper's reward for accuracy, each from 0 to 1. Their formulas are our own."""
    gaps = np.subtract.outer(truth, truth)
    signs = np.sign(np.subtract.outer(scores, scores))[gaps > 0]
    unreversed = np.average(signs > 0, weights=gaps[gaps > 0])
    spread = 1 - (abs(scores.mean() - truth.mean()) + abs(scores.std() - truth.std())) / 1.5
    near = 1 - np.abs(scores - truth).mean()
    ranking = ((signs.mean() + 1) / 2 + (truth[scores == scores.max()] == truth.max()).mean()) / 2
    return float(np.mean([unreversed, spread, near, ranking]))


def listwise_reward(
    completions: Sequence[str], finished: Sequence[bool], judged: Sequence[list[str]], truth: Sequence[list[float]]
) -> list[float]:
    """0.15 for a readable verdict, and 0.85 times its closeness to the true scores."""
    form = form_of(grading.grades(_WITH_RUBRIC))

    def reward(reply: str, texts: tuple[str, ...], scores: tuple[float, ...]) -> float:
        try:
            return 0.15 + 0.85 * closeness(form.read(reply, texts), np.array(scores))
        except ValueError:
            return 0.0

    rows = zip(completions, finished, judged, truth, strict=True)
    return [reward(reply, tuple(texts), tuple(scores)) if ended else 0.0 for reply, ended, texts, scores in rows]


def accuracy(trial: Trial, template: str) -> Metrics:
    judge = Reader(*trial.run.model()) if trial.run else rljax.runtime.load_reader(trial.paths["start"])
    rows = rankings("test", validation=trial.searching)[: 8 if trial.smoke else None]
    return {"eval/accuracy": grading.pair_accuracy(judge, grading.grades(template), rows, trial.seed)}


def _config(template: str) -> ConfigDict:
    settings = grading.SETTINGS | grading.RL
    config = rljax.recipes.judge_config("grpo", form=grading.grades(template), source=rankings, settings=settings)
    config.rewards.right_verdict = rljax.rewards.weighted(listwise_reward)
    return config


def _arm(name: str, template: str) -> Arm:
    return grading.arm(name, _config(template), functools.partial(accuracy, template=template))


CLAIM = Claim(
    paper="RewardAnything",
    statement=(
        "A judge that GRPO trains to score lists by a stated principle also follows principles that it has not seen."
    ),
    task=(
        "`grading`, with lists of three responses. Each test rubric combines two principles in a way that is not "
        "trained on."
    ),
    arms=[_arm("with the principle", _WITH_RUBRIC), _arm("without it", grading.WITHOUT_RUBRIC)],
    beside=[
        Arm(
            "untrained, with it",
            uses={"start": grading.START},
            measure=functools.partial(accuracy, template=_WITH_RUBRIC),
        )
    ],
    figure=grading.ACCURACY,
    metric="eval/accuracy",
    rule=Beats(0.05),
    versions=2,
    note=(
        "The baseline is the paper's ablation, and cannot know the rubric. The untrained judge shows how much GRPO "
        "adds. A script gives the true scores. The judge writes only scores, with no reasoning and no separate ranking."
    ),
)
