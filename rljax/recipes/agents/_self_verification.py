"""RISE with self-verification, in which the policy also learns to grade its own solutions."""

import re
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax.collection import assembly
from rljax.collection.scoring import mean
from rljax.config import bind
from rljax.learners import Rollout, Task
from rljax.marks import reads_correct, single_turn
from rljax.recipes._online import ppo
from rljax.rewards import answer_text
from rljax.types import Rollouts

_REQUEST = (
    "\n\nDo not solve this, but grade the solution below. It earns 1 if its boxed answer is right, -0.5 if that is "
    "wrong, and -1 if it has none. End with the grade in \\boxed{}.\n\nSolution: "
)
_BOX = re.compile(r"\\boxed\{\s*([^{}]*?)\s*[{}]")
_SPELLINGS = {1.0: ("1", "+1", "1.0"), -0.5: ("-0.5",), -1.0: ("-1", "-1.0")}  # of each grade


def rise_verification() -> ConfigDict:
    """RISE (self-verification): PPO on solutions and, in the same update, on the policy's grades of some of them.

    A solution earns 1 if it is right, -0.5 if it is wrong and has a \\boxed answer, and otherwise -1. A grade earns
    its reward in the same way, with that number as the right answer.
    """
    recipe = ppo()
    recipe.collect = bind(with_grading)
    return recipe


@single_turn
@reads_correct
def with_grading(
    rollout: Rollout, tasks: Sequence[Task], rng: np.random.Generator, *, share: float = 0.125, request: str = _REQUEST
) -> Rollouts:
    """Samples groups of solutions, and then a `share` as many groups of grades, each for one solution at random."""
    batch = rollout(tasks)
    solutions = _answer_texts(rollout, batch)
    batch = batch.replace(rewards=_rewards(batch.correct, solutions))

    count = max(round(share * len(tasks)), 1)
    grading_tasks = []
    true_grades = []
    for p, g in rng.permutation(np.argwhere(batch.valid))[:count].tolist():
        grading_task = rollout.reworded(tasks[p], request + solutions[p][g])
        if grading_task is not tasks[p]:  # the task comes back unchanged if its prompt would be too long
            grading_tasks.append(grading_task)
            true_grades.append(batch.rewards[p, g])
    if grading_tasks:
        batch = Rollouts.join([batch, _sampled_grades(rollout, grading_tasks, true_grades)])
    return batch.padded(len(tasks) + count)


def _sampled_grades(rollout: Rollout, tasks: Sequence[Task], true_grades: Sequence[float]) -> Rollouts:
    """A group of grades for each task, rewarded against the true ones, and not by the experiment's rewards."""
    samples = rollout.sample([task.tokens for task in tasks])
    shape = samples.lengths.shape
    unscored = np.full(shape, np.nan, np.float32)
    correct = np.zeros(shape, bool)
    valid = np.ones(shape, bool)
    batch = assembly.assemble(
        tasks, samples, rewards=unscored, correct=correct, valid=valid, unscored_by=rollout.scorer.stages
    )

    texts = _answer_texts(rollout, batch)
    by_task = zip(texts, true_grades, strict=True)
    right = np.array([[_last_box(text) in _SPELLINGS[grade] for text in group] for group, grade in by_task])
    rollout.counts.update({"grading/accuracy": mean(right)})
    return batch.replace(rewards=_rewards(right, texts))


def _answer_texts(rollout: Rollout, batch: Rollouts) -> list[list[str]]:
    return [[answer_text(text) for text in group] for group in rollout.texts(batch)]


def _last_box(text: str) -> str | None:
    boxes = _BOX.findall(text)
    return boxes[-1] if boxes else None


def _rewards(right: np.ndarray, texts: list[list[str]]) -> np.ndarray:
    """[P, G]: 1 for a right text, -0.5 for a wrong one that has a box, and -1 for one that has none."""
    if_wrong = [[-1.0 if _last_box(text) is None else -0.5 for text in group] for group in texts]
    return np.where(right, 1.0, if_wrong).astype(np.float32)
