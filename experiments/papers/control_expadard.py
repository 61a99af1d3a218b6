"""Reward Design for Reinforcement Learning Agents, arXiv:2503.21949: its second method, ExpAdaRD."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control.tabular import occupancy
from rljax.experiments.papers.tasks import reward_design, tabular
from rljax.experiments.papers.tasks.reward_design import CELLS, GAMMA, HORIZON, ROOMS
from rljax.types import Metrics

UPDATES = 100
BATCH = 64  # large, so that high rates stand in for the authors' many small steps
REDESIGN = 5  # the updates between two designs

CENTRES = np.array(list(itertools.product((1, 4, 5), repeat=2)))  # of the nine squares of 3 by 3 within one room
FEATURES = reward_design.features_of(np.abs(CENTRES[:, None] - CELLS).max(-1) <= 1)

Design = Callable[[np.ndarray], np.ndarray]  # from the learner's policy to its rewards, both [S, A]


def shares(policy: np.ndarray) -> np.ndarray:
    visits = np.asarray(occupancy(ROOMS, policy, gamma=GAMMA)).sum(1, keepdims=True)
    return visits / visits.sum()


def adaptive(policy: np.ndarray) -> np.ndarray:
    """The reward under which one step of this learner's gradient most raises the teacher's advantage."""
    advantages = reward_design.teacher().advantages
    target = 0.6 * tabular.greedy(advantages) + 0.4 / ROOMS.actions  # as noisy as the authors'
    better = advantages - (policy * advantages).sum(1, keepdims=True)
    weights = shares(target) * shares(policy) * policy**2 * better  # of each reward, less its state's mean
    gains = (weights - policy * weights.sum(1, keepdims=True)).ravel() @ FEATURES
    costs = -gains / max(np.abs(gains).max(), 1e-30)
    return reward_design.designed(FEATURES, costs, np.zeros((0, len(costs))), np.zeros(0))[0]


@functools.cache
def fixed() -> np.ndarray:
    return reward_design.exprd(FEATURES)[0]


def run(rng: np.random.Generator, smoke: bool, *, design: Design, rate: float) -> Metrics:
    logits = np.zeros((8, ROOMS.states, ROOMS.actions))
    curve = []
    for update in range(2 if smoke else UPDATES):
        policy = tabular.softmax(logits)
        if update % REDESIGN == 0:
            rewards = np.stack([design(each) for each in policy])
            curve.append(tabular.scores(ROOMS, policy, gamma=GAMMA, horizon=HORIZON).mean())
        played = tabular.play(rng, ROOMS, policy, BATCH, HORIZON)
        paid = rewards[played.learners, played.states, played.actions]
        logits = reward_design.reinforced(logits, played, paid, GAMMA, rate)
    return {"figure": np.mean(curve), "last": curve[-1]}


def learning_from(design: Design, rates: tuple[float, ...]) -> Callable[[Trial], Metrics]:
    return tabular.tuned(functools.partial(run, design=design), rate=rates)


RATES = (10, 30, 100, 300, 1000, 3000)

CLAIM = Claim(
    paper="Adaptive reward design",
    statement=(
        "A teacher that redesigns its rewards for the learner's current policy teaches faster than a teacher that "
        "designs them once."
    ),
    task=(
        f"{reward_design.TASK} A teacher can set a reward for each action in nine square regions. The learner is "
        "REINFORCE."
    ),
    arms=[
        Arm("ExpAdaRD", measure=learning_from(adaptive, RATES)),
        Arm(
            "ExpRD",
            measure=tabular.beside(
                learning_from(lambda policy: fixed(), RATES),
                sparse_reward=learning_from(lambda policy: ROOMS.mean_rewards, RATES),
                potential_shaping=learning_from(lambda policy: reward_design.potential_shaped(), RATES),
            ),
        ),
    ],
    figure=f"Exact true return, {tabular.SCALE}, averaged over {UPDATES * BATCH} training episodes",
    metric="figure",
    rule=Beats(0.05),
    versions=5,
    shows=["last", "sparse_reward", "potential_shaping", "rate"],
    note=(
        "ExpAdaRD learns, but no faster than ExpRD or the sparse reward. Each reward gets its own learning rate here, "
        "whereas the authors use one for all. On the search seed, ExpAdaRD does not lead with batches of 8 episodes "
        "either, and learns nothing when the regions span the doors."
    ),
)
