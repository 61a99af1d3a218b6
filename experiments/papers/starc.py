"""STARC: A General Framework For Quantifying Differences Between Reward Functions, arXiv:2309.15257."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from rljax.advantages import starc_distance
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.types import Metrics

STATES = 16
ACTIONS = 4
GAMMA = 0.95

Distance = Callable[[np.ndarray, np.ndarray, np.ndarray], float]
_compiled = jax.jit(functools.partial(starc_distance, gamma=GAMMA))


def starc(first: np.ndarray, second: np.ndarray, transitions: np.ndarray) -> float:
    return float(_compiled(first, second, transitions))


def epic(first: np.ndarray, second: np.ndarray, transitions: np.ndarray) -> float:
    """Gleave et al. 2020, arXiv:2006.13900, with uniform states and actions. It does not read the transitions."""

    def canonical(reward: np.ndarray) -> np.ndarray:
        leaving = reward.mean((1, 2))
        return (reward + GAMMA * leaving - leaving[:, None, None] - GAMMA * reward.mean()).ravel()

    return np.sqrt(max(1 - np.corrcoef(canonical(first), canonical(second))[0, 1], 0) / 2)


def best_visits(reward: np.ndarray, transitions: np.ndarray) -> np.ndarray:
    """How often [S, A, S] the optimal policy makes each transition, discounted, from a uniform start."""
    states = np.arange(len(reward))
    expected = (transitions * reward).sum(-1)
    policy = expected.argmax(1)
    for _ in range(100):  # policy iteration
        visits = np.linalg.inv(np.eye(len(states)) - GAMMA * transitions[states, policy])
        taken = np.eye(reward.shape[1])[policy]
        policy = (expected + GAMMA * transitions @ (visits @ expected[states, policy])).argmax(1)
        if taken[states, policy].all():
            break
    return (visits.mean(0)[:, None] * taken)[..., None] * transitions


def regret(true: np.ndarray, proxy: np.ndarray, transitions: np.ndarray) -> float:
    """What optimising `proxy` loses of `true`: 0 if nothing, and 1 if it gives the worst policy."""
    best, worst, got = ((best_visits(reward, transitions) * true).sum() for reward in (true, -true, proxy))
    return (best - got) / (best - worst)


def measure(trial: Trial, distance: Distance) -> Metrics:
    rng = np.random.default_rng(trial.seed)
    pairs = []
    for _ in range(5 if trial.smoke else 400):
        transitions = rng.dirichlet(np.full(STATES, 0.1), (STATES, ACTIONS))  # each has a few likely next states
        first, other = rng.standard_normal((2, STATES, ACTIONS, STATES))
        potential = rng.standard_normal(STATES) * rng.uniform(0, 5)
        share = rng.uniform()
        second = rng.uniform(1, 10) * ((1 - share) * first + share * other)
        second += GAMMA * potential - potential[:, None, None]
        both_ways = regret(first, second, transitions) + regret(second, first, transitions)
        pairs.append((distance(first, second, transitions), both_ways))
    return {"correlation": np.corrcoef(np.transpose(pairs))[0, 1]}


CLAIM = Claim(
    paper="STARC",
    statement=(
        "The STARC distance between two rewards predicts the regret of optimising the wrong one better than the EPIC "
        "distance does."
    ),
    task="400 random tabular environments, each with a random reward and a rescaled, shaped blend of it with another.",
    arms=[
        Arm("STARC", measure=functools.partial(measure, distance=starc)),
        Arm("EPIC", measure=functools.partial(measure, distance=epic)),
    ],
    figure="The correlation of the distance with the regret",
    metric="correlation",
    rule=Beats(0.02),
    note="This checks the paper's experiment, and not its worst-case bounds.",
)
