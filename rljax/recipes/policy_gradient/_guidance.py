"""Methods that learn from worked solutions, in the column `solution`, where the policy alone finds no reward."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages, losses
from rljax.errors import require
from rljax.learners import Rollout, Task, term
from rljax.marks import reads, reads_correct
from rljax.recipes._online import like_grpo, online
from rljax.types import Rollouts


def chord() -> ConfigDict:
    """GRPO beside imitation of solutions, each token weighted by `p (1 - p)`: the paper's CHORD-phi.

    For CHORD-mu, set `peak=0.9` and `valley=0.05` in `recipe.derive.mu`, and `recipe.losses.imitation.phi=False`.
    """
    return online(
        collect=with_solutions,
        derive=dict(advantages=advantages.group_relative, mask=with_given, mu=imitation_share),
        losses=dict(
            policy=term(losses.ppo_clip, weights=sampled_share, rowwise=True),
            imitation=term(imitation, phi=True, weights=given_share, rowwise=True),
        ),
    )


@reads("solution")
def with_solutions(
    rollout: Rollout, tasks: Sequence[Task], next_tasks: Callable[[int], list[Task]], *, share: float = 0.2
) -> Rollouts:
    """`share` of the batch's responses are solutions, to prompts of their own."""
    require(0 < share < 1, f"The share of solutions must lie between 0 and 1, not {share}.")
    batch = rollout(tasks)
    solved = next_tasks(math.ceil(batch.valid.size * share / (1 - share)))
    return Rollouts.join([batch, rollout.written(solved, [task.row["solution"] for task in solved])])


def with_given(mask: Array, given: Array) -> Array:
    return mask | given


def imitation_share(step: Array, *, peak: float = 0.1, valley: float = 0.1, warmup: int = 0, decay: int = 200) -> Array:
    fallen = jnp.clip((step - 1 - warmup) / max(decay, 1), 0, 1)
    falling = valley + (peak - valley) * (1 + jnp.cos(jnp.pi * fallen)) / 2
    return jnp.where(step - 1 < warmup, peak * (step - 1) / max(warmup, 1), falling)


def sampled_share(mask: Array, given: Array, mu: Array) -> Array:
    return (1 - mu) * losses.token_mean(mask & ~given)


def given_share(mask: Array, given: Array, mu: Array) -> Array:
    return mu * losses.token_mean(mask & given)


def imitation(logprobs: Array, *, phi: bool = False) -> Array:
    p = jax.lax.stop_gradient(jnp.exp(logprobs))
    return -logprobs * (p * (1 - p) if phi else 1.0)


def ghpo() -> ConfigDict:
    """A group with no right response is sampled again, with more and more of the solution added to its prompt."""
    return like_grpo(collect=with_hints)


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
    batch = rollout(tasks)
    for share in shares if step > start else ():
        if not len(hard := np.flatnonzero(~batch.correct.any(1)).tolist()):
            break
        again = rollout([hinted(rollout, tasks[i], hint, share) for i in hard])
        order = np.arange(len(tasks))
        order[hard] = len(tasks) + np.arange(len(hard))
        batch = Rollouts.join([batch, again]).take(order)
    return batch


def hinted(rollout: Rollout, task: Task, hint: str, share: float) -> Task:
    """The task with a share of its solution's characters in the prompt, where `hint` has {}."""
    solution = task.row["solution"]
    return rollout.reworded(task, hint.replace("{}", solution[: int(share * len(solution))]))


def seele() -> ConfigDict:
    """Samples a group in rounds, each begun with as much of the solution as should make half of its responses right.

    It follows the paper's description only. Our own choices: the hint begins the response; the rounds share
    `rollout.group_size`; the curve is fitted on a grid; and the imitation term is a mean log-likelihood.
    """
    return online(
        collect=at_half_accuracy,
        derive=dict(advantages=advantages.group_relative, mask=with_given),
        losses=dict(
            policy=term(losses.ppo_clip, weights=sampled_mean, rowwise=True),
            kl=term(losses.kl, coef=0.001, weights=sampled_mean, rowwise=True),
            imitation=term(imitation, coef=0.001, weights=given_mean, rowwise=True),
        ),
    )


def sampled_mean(mask: Array, given: Array) -> Array:
    return losses.sequence_mean(mask & ~given)


def given_mean(mask: Array, given: Array) -> Array:
    return losses.sequence_mean(mask & given)


@reads("solution")
@reads_correct
def at_half_accuracy(
    rollout: Rollout, tasks: Sequence[Task], memory: dict[int, float], *, rounds: int = 4, target: float = 0.5
) -> Rollouts:
    solutions = [rollout.spelt(task, task.row["solution"]) for task in tasks]
    lengths = np.maximum([len(solution) for solution in solutions], 1)
    rates = np.array([memory.get(task.id, 1.0) for task in tasks])
    parts = []
    tried = []
    accuracies = []
    for rows in np.array_split(range(rollout.group_size), min(rounds, rollout.group_size)):
        cuts = np.minimum(np.round(rates * lengths), lengths - 1).astype(int)
        parts.append(rollout(tasks, len(rows), prefix=[ids[:cut] for ids, cut in zip(solutions, cuts, strict=True)]))
        tried.append(cuts / lengths)
        accuracies.append(parts[-1].correct.mean(1))
        rates = np.array(
            [rate_for(target, *seen) for seen in zip(np.array(tried).T, np.array(accuracies).T, strict=True)]
        )
    memory.update(zip((task.id for task in tasks), rates.tolist(), strict=True))
    return Rollouts.join(parts, axis=1)


_CURVES = np.reshape(
    np.meshgrid([4.0, 8, 16, 32], np.linspace(-0.25, 1.25, 31), [0, 0.125, 0.25, 0.4, 0.6, 0.9]), (3, -1)
)


def rate_for(target: float, rates: np.ndarray, accuracies: np.ndarray) -> float:
    """The hint rate at which `floor + (1 - floor) sigmoid(slope (rate - middle))`, fitted to these, is `target`."""
    slope, middle, floor = _CURVES
    seen, which = np.unique(rates, return_inverse=True)
    means = np.bincount(which, accuracies) / np.bincount(which)
    errors = np.square(floor + (1 - floor) / (1 + np.exp(-slope * (seen[:, None] - middle))) - means[:, None]).sum(0)
    wanted = np.where(floor < target, middle + np.log(np.maximum(target - floor, 1e-9) / (1 - target)) / slope, 0)
    return float(wanted.clip(0, 1)[errors <= errors.min() + 1e-3].mean())  # a few points leave many curves tied


def prefix_rl() -> ConfigDict:
    """Three prompts in four have their responses begun with 40% to 80% of a solution, which gets no loss.

    It follows the paper's description only. The solution is the data's, where the paper finds one by sampling.
    """
    return like_grpo(collect=with_prefixes)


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
    def prefix(task: Task) -> list[int]:
        shares = [0.0, *np.random.default_rng(task.id).uniform(low, high, cuts)]  # the same at every visit
        solution = rollout.spelt(task, task.row["solution"])
        return solution[: round(rng.choice(shares) * len(solution))]

    return rollout(tasks, prefix=[prefix(task) for task in tasks])


def pope() -> ConfigDict:
    """Half of the time, a prompt has the shortest start of its solution with which the untrained model ever succeeds.

    It follows the paper's description only. That start is found at a prompt's first visit, from one group a length.
    """
    return like_grpo(collect=with_least_guidance)


@reads("solution")
@reads_correct
def with_least_guidance(
    rollout: Rollout,
    tasks: Sequence[Task],
    reference: Any,
    memory: dict[int, float],
    rng: np.random.Generator,
    *,
    shares: tuple[float, ...] = (0.0, 0.2, 0.4, 0.6, 0.8),
    hint: str = "\n\nHere is the start of a solution: {}\n\nCarry on from it, and give the whole solution.",
) -> Rollouts:
    def guided(task: Task, share: float) -> Task:
        return hinted(rollout, task, hint, share) if share else task

    unjudged: set[int] = set()  # an outage says nothing of how hard a task is, so the next visit tries again
    for share in shares:
        if new := [task for task in tasks if task.id not in memory]:
            tried = rollout([guided(task, share) for task in new], model=reference)
            for task, correct, valid in zip(new, tried.correct, tried.valid, strict=True):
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
