"""What the three methods of Devidze 2025, "Reward Design for Reinforcement Learning Agents", share.

That is a task, a learner, and a teacher's linear programs. A designed reward is a table [S, A], flattened within those.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.optimize

from rljax.control.tabular import MDP, grid, optimal_q
from rljax.experiments.papers.tasks import tabular
from rljax.experiments.papers.tasks.tabular import Episodes

GAMMA = 0.95
HORIZON = 30
SLIP = 0.05
CELLS = np.array(list(np.ndindex(7, 7)))  # the row and the column of each state
TASK = (
    "Cross four rooms of 49 cells in all, in 30 slippery steps. Only the goal is rewarded, and a pit ends the episode."
)
LOOKAHEADS = (1, 4, 8, 16, 32)  # over which ExpRD wants the best action to stand out


def rooms() -> MDP:
    """Like the authors': a pit lies by the start, and thin walls follow the third row and column, with four doors."""
    field = grid("/".join(["X......", ".S.....", *["." * 7] * 4, "......G"]))
    targets = field.transitions.argmax(-1)
    crosses = (CELLS[targets] > 2) != (CELLS[:, None] > 2)  # [S, A, 2]
    is_at_door = np.isin(CELLS[:, None, ::-1], (1, 5))
    is_blocked = (crosses & ~is_at_door).any(-1)
    moves = np.eye(field.states)[np.where(is_blocked, np.arange(field.states)[:, None], targets)]
    return field._replace(transitions=(1 - SLIP) * moves + SLIP * moves.mean(1, keepdims=True))


ROOMS = rooms()


class Teacher(NamedTuple):
    """What an expert knows of `ROOMS`."""

    advantages: np.ndarray  # [S, A], under the best policy
    is_worse: np.ndarray  # [S * A], whether an action is worse than the best
    gaps: np.ndarray  # [S * A], by which the best action leads all the worse ones of its state; 0 for a best one
    leads: np.ndarray  # [S * A, S * A], from a reward to the lead of the best action over each
    short_leads: list[np.ndarray]  # the same, counting only the rewards within each of `LOOKAHEADS`


@functools.cache
def teacher() -> Teacher:
    best = np.asarray(optimal_q(ROOMS, gamma=GAMMA)).argmax(1)
    size = ROOMS.states * ROOMS.actions
    moves = GAMMA * (ROOMS.continuing[..., None] * np.eye(ROOMS.actions)[best]).reshape(size, size)
    identity = np.eye(size)
    to_best = identity[(np.arange(ROOMS.states) * ROOMS.actions + best).repeat(ROOMS.actions)] - identity
    to_best *= ~ROOMS.terminal.repeat(ROOMS.actions)[:, None]
    leads = to_best @ np.linalg.inv(identity - moves)
    short_leads = [leads @ (identity - np.linalg.matrix_power(moves, steps + 1)) for steps in LOOKAHEADS]

    true_leads = (leads @ ROOMS.mean_rewards.ravel()).reshape(ROOMS.states, -1)
    is_worse = true_leads > 1e-6
    gaps = np.where(is_worse, true_leads.min(1, keepdims=True, where=is_worse, initial=np.inf), 0)
    return Teacher(-true_leads, is_worse.ravel(), gaps.ravel(), leads, short_leads)


def designed(features: np.ndarray, costs: np.ndarray, rows: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, float]:
    """The cheapest reward [S, A] from -1 to 1 that keeps the best policy's leads, and its cost.

    The program's variables are the weights of `features` [S * A, F], and then any slacks, which are at least 0.
    `rows` and `limits` are further inequalities.
    """
    known = teacher()
    slacks = len(costs) - features.shape[1]
    distinct = np.unique(features, axis=0)
    always = np.pad(np.vstack([-known.leads @ features, distinct, -distinct]), ((0, 0), (0, slacks)))
    bounds = np.concatenate([1e-6 - known.gaps, np.ones(2 * len(distinct))])
    ranges = [(None, None)] * features.shape[1] + [(0, None)] * slacks
    result = scipy.optimize.linprog(costs, np.vstack([always, rows]), np.concatenate([bounds, limits]), bounds=ranges)
    assert result.success, result.message  # the true reward is always a solution
    return (features @ result.x[: features.shape[1]]).reshape(ROOMS.states, -1), result.fun


def exprd(features: np.ndarray) -> tuple[np.ndarray, float]:
    """ExpRD's reward: the one whose leads within short lookaheads fall least short of the true gaps."""
    known = teacher()
    leads = np.vstack([each[known.is_worse] for each in known.short_leads])
    states = np.eye(ROOMS.states).repeat(ROOMS.actions, 0)[known.is_worse]
    shortfalls = np.kron(np.eye(len(LOOKAHEADS)), states)  # a slack for each lookahead and state
    costs = np.concatenate([np.zeros(features.shape[1]), np.ones(shortfalls.shape[1])])
    limits = -np.tile(known.gaps[known.is_worse], len(LOOKAHEADS))
    return designed(features, costs, -np.hstack([leads @ features, shortfalls]), limits)


def features_of(regions: np.ndarray) -> np.ndarray:
    """[S * A, F]: one for each action in each of `regions` [R, S], and in each state that the true reward pays."""
    paid = np.eye(ROOMS.states)[ROOMS.mean_rewards.any(1)]
    return np.kron(np.vstack([paid, regions * ~ROOMS.terminal]).T, np.eye(ROOMS.actions))


def potential_shaped() -> np.ndarray:
    """The true reward, shaped with the best policy's values. That is its advantages, which are dense."""
    return teacher().advantages


def reinforced(logits: np.ndarray, played: Episodes, rewards: np.ndarray, gamma: float, rate: float) -> np.ndarray:
    """The logits [M, S, A] after a step of the authors' REINFORCE, which has no baseline and averages over steps."""
    returns = tabular.to_go(rewards * played.valid, gamma)
    taken = played.totals(logits.shape[1:], played.states, played.actions, of=returns)
    gradient = taken - tabular.softmax(logits) * taken.sum(-1, keepdims=True)
    return logits + rate * gradient / played.valid.sum((1, 2), keepdims=True)
