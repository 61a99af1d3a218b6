"""Methods that learn from worked solutions, in the column `solution`, where the policy alone finds no reward."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.data import remembers_tasks
from rljax.errors import require
from rljax.learners import Rollout, Task, term
from rljax.marks import reads, reads_correct
from rljax.models import LanguageModel
from rljax.recipes._online import grpo_with, online
from rljax.types import Rollouts


def hinted_task(rollout: Rollout, task: Task, hint: str, share: float) -> Task:
    """The task with the start of its column `solution` added to its prompt.

    Args:
      rollout: the collector's, which encodes the new prompt.
      task: its row must have a `solution`.
      hint: the text to add, with `{}` where the solution goes.
      share: of the solution's characters to show, from 0 to 1.
    """
    solution = task.row["solution"]
    return rollout.reworded(task, hint.replace("{}", solution[: int(share * len(solution))]))


def chord() -> ConfigDict:
    """CHORD-phi: GRPO beside imitation of solutions, in which each token is weighted by `p (1 - p)`.

    For CHORD-mu, set `peak=0.9` and `valley=0.05` in `recipe.derive.mu`, and `recipe.losses.imitation.phi=False`.
    """
    return online(
        collect=with_solutions,
        derive=dict(advantages=advantages.group_relative, mask=advantages.include_given, mu=losses.chord_schedule),
        losses=dict(
            policy=term(losses.ppo_clip, weights=losses.chord_policy_weights, rowwise=True),
            imitation=term(losses.chord_imitation, phi=True, weights=losses.chord_imitation_weights, rowwise=True),
        ),
    )


@reads("solution")
def with_solutions(
    rollout: Rollout, tasks: Sequence[Task], next_tasks: Callable[[int], list[Task]], *, share: float = 0.2
) -> Rollouts:
    """Samples groups, and adds the solutions of further tasks, so that those are a `share` of the batch's responses."""
    require(0 < share < 1, f"The share of solutions must lie between 0 and 1, not {share}.")
    batch = rollout(tasks)
    further = next_tasks(math.ceil(batch.valid.size * share / (1 - share)))
    solutions = rollout.written(further, [task.row["solution"] for task in further])
    return Rollouts.join([batch, solutions])


def ghpo() -> ConfigDict:
    """GHPO: GRPO in which a group with no right response is sampled again, with ever more of the solution as a hint."""
    return grpo_with(collect=with_hints)


@reads("solution")
@reads_correct
def with_hints(
    rollout: Rollout,
    tasks: Sequence[Task],
    step: int,
    *,
    shares: tuple[float, ...] = (0.25, 0.5, 0.75),
    hint: str = "\n\nHere is the start of a solution, as a hint: {}",
    start: int = 0,
) -> Rollouts:
    """Samples groups. After the step `start`, an unsolved one is sampled again with each of the solution's `shares`."""
    batch = rollout(tasks)
    if step <= start:
        return batch
    for share in shares:
        unsolved = np.flatnonzero(~batch.correct.any(1)).tolist()
        if not unsolved:
            break
        retried = rollout([hinted_task(rollout, tasks[i], hint, share) for i in unsolved])
        # Each new group takes the place of the unsolved one.
        order = np.arange(len(tasks))
        order[unsolved] = len(tasks) + np.arange(len(unsolved))
        batch = Rollouts.join([batch, retried]).take(order)
    return batch


def seele() -> ConfigDict:
    """SEELE: samples a group in rounds, each begun with as much of the solution as should make half of it right.

    It follows the paper's description only. Our own choices: the hint begins the response; the rounds share
    `rollout.group_size`; the curve is fitted on a grid; and the imitation term is a mean log-likelihood.
    """
    return online(
        collect=at_half_accuracy,
        derive=dict(advantages=advantages.group_relative, mask=advantages.include_given),
        losses=dict(
            policy=term(losses.ppo_clip, weights=losses.sampled_sequence_mean, rowwise=True),
            kl=term(losses.kl, coef=0.001, weights=losses.sampled_sequence_mean, rowwise=True),
            imitation=term(losses.chord_imitation, coef=0.001, weights=losses.given_sequence_mean, rowwise=True),
        ),
    )


@reads("solution")
@reads_correct
@remembers_tasks
def at_half_accuracy(
    rollout: Rollout, tasks: Sequence[Task], memory: dict[int, float], *, rounds: int = 4, target: float = 0.5
) -> Rollouts:
    """Samples each group in `rounds`, after each of which the hint rate is fitted anew to give the `target` accuracy.

    The hint rate is the share of the solution's tokens that begin a response. `memory` keeps each task's last one.
    """
    solutions = [rollout.spelt(task, task.row["solution"]) for task in tasks]
    lengths = np.maximum([len(solution) for solution in solutions], 1)
    rates = np.array([memory.get(task.id, 1.0) for task in tasks])
    parts = []
    tried_rates = []
    accuracies = []
    for rows in np.array_split(range(rollout.group_size), min(rounds, rollout.group_size)):
        cuts = np.minimum(np.round(rates * lengths), lengths - 1).astype(int)
        prefixes = [solution[:cut] for solution, cut in zip(solutions, cuts, strict=True)]
        part = rollout(tasks, len(rows), prefix=prefixes)
        parts.append(part)
        tried_rates.append(cuts / lengths)
        accuracies.append(part.correct.mean(1))
        by_task = zip(np.transpose(tried_rates), np.transpose(accuracies), strict=True)
        rates = np.array([hint_rate_for(target, tried, accuracy) for tried, accuracy in by_task])
    for task, rate in zip(tasks, rates.tolist(), strict=True):
        memory[task.id] = rate
    return Rollouts.join(parts, axis=1)


# The slope, the middle and the floor of every curve that a fit may choose.
_CURVES = np.reshape(
    np.meshgrid([4.0, 8, 16, 32], np.linspace(-0.25, 1.25, 31), [0, 0.125, 0.25, 0.4, 0.6, 0.9]), (3, -1)
)


def hint_rate_for(target: float, rates: np.ndarray, accuracies: np.ndarray) -> float:
    """The hint rate at which a task's accuracy should be `target`, given its `accuracies` at the `rates` tried so far.

    It fits the three-parameter logistic curve `floor + (1 - floor) sigmoid(slope (rate - middle))`.
    """
    slope, middle, floor = _CURVES
    distinct_rates, which = np.unique(rates, return_inverse=True)
    observed = np.bincount(which, accuracies) / np.bincount(which)
    predicted = floor + (1 - floor) / (1 + np.exp(-slope * (distinct_rates[:, None] - middle)))
    errors = np.square(predicted - observed[:, None]).sum(0)
    at_target = np.where(floor < target, middle + np.log(np.maximum(target - floor, 1e-9) / (1 - target)) / slope, 0)
    fits_best = errors <= errors.min() + 1e-3  # a few points leave many curves tied
    return float(at_target.clip(0, 1)[fits_best].mean())


def prefix_rl() -> ConfigDict:
    """PrefixRL: GRPO in which three prompts in four have their responses begun with 40% to 80% of a solution.

    That prefix gets no loss. It follows the paper's description only. The solution is the data's, where the paper finds
    one by sampling.
    """
    return grpo_with(collect=with_prefixes)


@reads("solution")
def with_prefixes(
    rollout: Rollout,
    tasks: Sequence[Task],
    rng: np.random.Generator,
    *,
    cuts: int = 3,
    low: float = 0.4,
    high: float = 0.8,
) -> Rollouts:
    """Samples each group from no prefix, or from one of `cuts` prefixes, of `low` to `high` of the task's solution."""

    def prefix(task: Task) -> list[int]:
        shares = [0.0, *np.random.default_rng(task.id).uniform(low, high, cuts)]  # the same at every visit
        solution = rollout.spelt(task, task.row["solution"])
        return solution[: round(rng.choice(shares) * len(solution))]

    return rollout(tasks, prefix=[prefix(task) for task in tasks])


def pope() -> ConfigDict:
    """POPE: GRPO in which half of the prompts have the shortest hint with which the untrained model ever succeeds.

    A hint is the start of the solution. It follows the paper's description only. The hint is found at a prompt's first
    visit, from one group for each length.
    """
    return grpo_with(collect=with_least_guidance)


@reads("solution")
@reads_correct
@remembers_tasks
def with_least_guidance(
    rollout: Rollout,
    tasks: Sequence[Task],
    reference: LanguageModel,
    memory: dict[int, float],
    rng: np.random.Generator,
    *,
    shares: tuple[float, ...] = (0.0, 0.2, 0.4, 0.6, 0.8),
    hint: str = "\n\nHere is the start of a solution: {}\n\nCarry on from it, and give the whole solution.",
) -> Rollouts:
    """Samples each group, half of the time with the first of the solution's `shares` that lets the reference succeed.

    `memory` keeps that share for each task. If none works, it is a random one of up to a quarter.
    """

    def guided(task: Task, share: float) -> Task:
        return hinted_task(rollout, task, hint, share) if share else task

    unjudged: set[int] = set()  # an outage says nothing of how hard a task is, so the next visit tries again
    for share in shares:
        unsolved = [task for task in tasks if task.id not in memory]
        if not unsolved:
            break
        tried = rollout([guided(task, share) for task in unsolved], model=reference)
        for task, correct, valid in zip(unsolved, tried.correct, tried.valid, strict=True):
            if correct.any():
                memory[task.id] = share
            if not valid.any():
                unjudged.add(task.id)
    for task in tasks:
        memory.setdefault(task.id, float(rng.uniform(0, 0.25)))
    shown = [guided(task, memory[task.id] if rng.random() < 0.5 else 0.0) for task in tasks]
    for task_id in unjudged:
        del memory[task_id]
    return rollout(shown)
