"""Reward Design for Reinforcement Learning Agents, arXiv:2503.21949: its first method, ExpRD."""

import functools
from collections.abc import Callable

import numpy as np

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import reward_design, tabular
from rljax.experiments.papers.tasks.reward_design import GAMMA, HORIZON, ROOMS
from rljax.types import Metrics

SUBGOALS = 5
EPISODES = 600


@functools.cache
def explicable(subgoals: int) -> np.ndarray:
    """Adds, one at a time, the state whose rewards make the design most informative."""
    states = np.eye(ROOMS.states)
    chosen: list[int] = []

    def design(candidate: int) -> tuple[np.ndarray, float]:
        return reward_design.exprd(reward_design.features_of(states[[*chosen, candidate]]))

    for _ in range(subgoals):
        designs = {state: design(state) for state in range(ROOMS.states) if state not in chosen}
        chosen.append(min(designs, key=lambda state: designs[state][1]))
    return designs[chosen[-1]][0]


def run(
    rng: np.random.Generator, smoke: bool, *, design: Callable[[bool], np.ndarray], rate: float, epsilon: float
) -> Metrics:
    """Q-learning from zeros, by 32 learners. Ties between actions are broken at random."""
    rewards = design(smoke)
    learners = np.arange(32)
    q = np.zeros((len(learners), *rewards.shape))
    curve = []
    for episode in range(2 if smoke else EPISODES):
        state = np.full(len(learners), ROOMS.start.argmax())
        for _ in range(HORIZON):
            policy = (1 - epsilon) * tabular.greedy(q[learners, state]) + epsilon / ROOMS.actions
            action = tabular.drawn(rng, policy.cumsum(-1))
            entered = tabular.drawn(rng, ROOMS.transitions[state, action].cumsum(-1))
            error = rewards[state, action] + GAMMA * q[learners, entered].max(-1) - q[learners, state, action]
            is_over = ROOMS.terminal[state]
            q[learners, state, action] += rate * error * ~is_over
            state = np.where(is_over, state, entered)
        if episode % 10 == 0:
            curve.append(tabular.scores(ROOMS, tabular.greedy(q), gamma=GAMMA, horizon=HORIZON).mean())
    return {"figure": np.mean(curve), "last": curve[-1], "states_paid": (np.abs(rewards) > 1e-9).any(1).sum()}


def learning_from(design: Callable[[bool], np.ndarray]) -> Callable[[Trial], Metrics]:
    return tabular.tuned(functools.partial(run, design=design), rate=(0.2, 0.5, 0.9), epsilon=(0.03, 0.1, 0.3))


CLAIM = Claim(
    paper="Adaptive reward design",
    statement=(
        "Rewards on a few well-chosen states, which preserve the optimal policy, make Q-learning faster than the "
        "sparse reward does."
    ),
    task=f"{reward_design.TASK} A teacher can add rewards in five more states.",
    arms=[
        Arm("ExpRD", measure=learning_from(lambda smoke: explicable(1 if smoke else SUBGOALS))),
        Arm(
            "Sparse reward",
            measure=tabular.beside(
                learning_from(lambda smoke: ROOMS.mean_rewards),
                potential_shaping=learning_from(lambda smoke: reward_design.potential_shaped()),
            ),
        ),
    ],
    figure=f"Exact true return, {tabular.SCALE}, averaged over {EPISODES} training episodes",
    metric="figure",
    rule=Beats(0.1),
    versions=3,
    shows=["last", "states_paid", "potential_shaping", "rate", "epsilon"],
    note=(
        "The states are chosen by informativeness alone, with no prior. `potential_shaping` is faster still, but gives "
        "a reward in every state, which is harder to interpret. Both arms chose the lowest learning rate and the most "
        "exploration that were tried. On the search seed, ExpRD does not lead in rooms without the pit."
    ),
)
