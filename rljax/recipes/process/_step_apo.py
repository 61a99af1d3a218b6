"""Step-APO, which makes preferences of the sibling steps of a search tree."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import losses
from rljax.collection import assembly
from rljax.collection.solution_steps import as_samples
from rljax.learners import Rollout, Steps, Task
from rljax.marks import adds, reads_correct, single_turn
from rljax.models.packed import bucket
from rljax.recipes._offline import pairwise_term
from rljax.recipes._online import online
from rljax.sampling import Solution
from rljax.sampling.search.tree import Node, grown
from rljax.types import Rollouts


def step_apo() -> ConfigDict:
    """Step-APO: DPO on sibling steps of a search tree, with the difference of their values as the margin.

    A new node's value is the mean outcome of a few completions, where the paper has a value model. All steps but the
    last stand for its plan steps. Each step of training grows new trees, and each parent counts the same.
    """
    return online(collect=sibling_steps, derive={}, losses=dict(policy=pairwise_term(losses.step_apo)))


@single_turn
@adds(beats=3, step_values=2)
@reads_correct
def sibling_steps(
    rollout: Rollout,
    tasks: Sequence[Task],
    *,
    budget: int = 8,
    width: int = 4,
    exploration: float = 0.7,
    completions: int = 4,
    final_scale: float = 0.3,
) -> Rollouts:
    """Grows a tree for each task, and makes a group of the children of each node among which there is a preference.

    Their prompt is the task's, and then the steps that they share. `step_values` [P, G] run from -1 to 1, and those of
    last steps are multiplied by `final_scale`.
    """
    steps = Steps(rollout, tasks)

    def chances(solutions: Sequence[Solution]) -> list[float]:
        correct = np.ma.masked_invalid(steps.outcomes(solutions, completions)[1])
        return list(correct.mean(-1).filled(0.5))  # a step with that value is in no pair

    roots = grown(steps.generate, chances, steps.starts, budget, width, exploration)[0]
    parents = [node for root in roots for node in root.walk() if sibling_pairs(node.children, width).any()]
    if not parents:
        parents = roots[:1]  # a batch needs a group, even one without a preference
    children = [(parent.children * width)[:width] for parent in parents]  # the repeats are only padding
    valid = np.arange(width) < [[len(parent.children)] for parent in parents]
    values = np.array([[child.value for child in group] for group in children], np.float32)
    done = np.array([[child.solution.done for child in group] for group in children])

    prefixes = [parent.solution for parent in parents]
    prompts = [_continued(tasks[prefix.task], prefix) for prefix in prefixes]
    groups = [[child.solution for child in group] for group in children]
    samples = as_samples(groups, rollout.sampler.max_new_tokens, [len(prefix.tokens) for prefix in prefixes])
    samples = dataclasses.replace(samples, lengths=samples.lengths * valid, finished=samples.finished | ~done)
    batch = assembly.assemble(
        prompts, samples, rewards=values, correct=values >= 1, valid=valid, unscored_by=rollout.scorer.stages
    )

    beats = np.stack([sibling_pairs(parent.children, width) for parent in parents])
    step_values = (2 * values - 1) * np.where(done, np.float32(final_scale), np.float32(1))
    return batch.adding(beats=beats, step_values=step_values).padded(bucket(len(parents)))


def _continued(task: Task, prefix: Solution) -> Task:
    """The task with the first steps of a solution as part of its prompt."""
    return dataclasses.replace(task, tokens=[*task.tokens, *prefix.tokens])


def sibling_pairs(children: Sequence[Node], width: int) -> np.ndarray:
    """The preferences [width, width] among a node's children: a step likely to succeed beats one likely to fail.

    Steps that end a solution are compared apart from the others, and only the best of them with the worst.
    """
    inner = [i for i, child in enumerate(children) if not child.solution.done]
    candidates = list(itertools.product(inner, inner))
    last = [i for i, child in enumerate(children) if child.solution.finished]
    if last:
        last.sort(key=lambda i: children[i].value)
        candidates.append((last[-1], last[0]))
    beats = np.zeros((width, width), bool)
    for winner, loser in candidates:
        beats[winner, loser] = children[winner].value > 0.5 > children[loser].value
    return beats
