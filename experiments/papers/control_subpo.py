"""Submodular Reinforcement Learning, arXiv:2307.13372."""

import functools

import numpy as np
import scipy.ndimage

from rljax.claims import Arm, Beats, Claim
from rljax.control.tabular import grid
from rljax.experiments.papers.tasks import tabular
from rljax.types import Metrics

SIDE = 9
HORIZON = 16
UPDATES = 150
BATCH = 32
FIELD = grid("/".join("." * 4 + ("S" if row == 4 else ".") + "." * 4 for row in range(SIDE)))
CELLS = np.array(list(np.ndindex(SIDE, SIDE)))
IN_SIGHT = np.abs(CELLS[:, None] - CELLS).max(-1) <= 1  # [S, S]: a cell, and the eight around it


def densities(rng: np.random.Generator, count: int) -> np.ndarray:
    """[M, S]: what there is to see in each cell, in a few smooth hills. It adds up to 1."""
    heights = scipy.ndimage.gaussian_filter(rng.standard_normal((count, SIDE, SIDE)), (0, 1, 1))
    return tabular.softmax((heights / heights.std()).reshape(count, -1))


def marginal_gains(density: np.ndarray, visited: np.ndarray) -> np.ndarray:
    """[M, N, H]: how much of `density` each of the `visited` states [M, N, H] is the first to see."""
    seen = np.logical_or.accumulate(IN_SIGHT[visited], axis=2)
    return np.diff(np.einsum("mnhs,ms->mnh", seen, density), prepend=0)


def run(rng: np.random.Generator, smoke: bool, *, submodular: bool, rate: float, entropy: float) -> Metrics:
    """REINFORCE on a table of logits for each step and state, with the mean over episodes as its baseline."""
    density = densities(rng, 8)
    logits = np.zeros((len(density), HORIZON, FIELD.states, FIELD.actions))
    for update in range(2 if smoke else UPDATES):
        policy = tabular.softmax(logits)
        played = tabular.play(rng, FIELD, policy, BATCH, HORIZON)
        gains = marginal_gains(density, played.entered)
        in_sight = (density @ IN_SIGHT)[played.learners, played.entered]
        returns = tabular.to_go(gains if submodular else in_sight, 1.0)
        advantages = returns - returns.mean(1, keepdims=True)
        place = (played.times, played.states, played.actions)
        advantages -= entropy / (1 + update) * np.log(policy[played.learners, *place])
        taken = played.totals(logits.shape[1:], *place, of=advantages)
        logits += rate * (taken - policy * taken.sum(-1, keepdims=True)) / BATCH
    return {"figure": gains.sum(-1).mean(), "additive_return": in_sight.sum(-1).mean()}


def arm(name: str, submodular: bool, rates: tuple[float, ...]) -> Arm:
    return Arm(name, measure=tabular.tuned(functools.partial(run, submodular=submodular), rate=rates, entropy=(0, 0.1)))


CLAIM = Claim(
    paper="SubPO",
    statement=(
        "When rewards have diminishing returns, a policy gradient on each step's marginal gain does better than one "
        "that treats the rewards as additive."
    ),
    task=(
        "Survey eight random fields of 9 by 9 cells in 16 steps, seeing 3 by 3 cells at each step. A cell counts only "
        "once."
    ),
    arms=[arm("SubPO", True, (3, 10, 30, 100, 300)), arm("Additive rewards", False, (0.1, 0.3, 1, 3, 10))],
    figure="Fraction of the field's weight that an episode sees",
    metric="figure",
    rule=Beats(0.05),
    shows=["additive_return", "rate", "entropy"],
    note=(
        "This is the paper's Markovian SubPO, with a table in place of a network and plain gradient steps in place of "
        "Adam. Each arm's learning rate and entropy bonus are the best of ten pairs on the search seed. The baseline "
        "is also tuned for coverage, which gives it a low learning rate: at a higher one, it gets more of the additive "
        "reward and sees less."
    ),
)
