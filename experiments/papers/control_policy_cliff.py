"""The Policy Cliff: A Theoretical Analysis of Reward-Policy Maps in Large Language Models, arXiv:2507.20150."""

import functools
from typing import Any

import jax
import numpy as np

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control import tabular
from rljax.control.tabular import MDP
from rljax.types import Metrics

GAMMA = 0.9
SIZES = (1e-3, 1e-4, 1e-5)  # of the change in any one reward
TEMPERATURE = 0.01
ROOM = tabular.grid("S..../...../...../...../....G")


@functools.partial(jax.jit, static_argnames="temperature")
def policies(mdp: MDP, rewards: Any, temperature: float) -> jax.Array:
    """The best policy [N, S, A] for each of N rewards."""

    def solved(rewards: jax.Array) -> jax.Array:
        q = tabular.optimal_q(mdp._replace(rewards=rewards), gamma=GAMMA, temperature=temperature)
        return tabular.best_policy(q, temperature=temperature)

    return jax.vmap(solved)(rewards)


def measure(trial: Trial, temperature: float) -> Metrics:
    rng = np.random.default_rng(trial.seed)
    directions = rng.uniform(-1, 1, (2 if trial.smoke else 50, *ROOM.mean_rewards.shape))

    def change(rewards: np.ndarray | jax.Array, size: float) -> float:
        """The total variation between the policies for two nearby rewards, in the state where it is largest."""
        up, down = (np.asarray(policies(ROOM, rewards + x * directions, temperature)) for x in (size, -size))
        return np.abs(up - down)[:, ~ROOM.terminal].sum(-1).max(-1).mean() / 2

    changes = {f"change_at_{size:g}": change(ROOM.mean_rewards, size) for size in SIZES}
    slope, _ = np.polyfit(np.log(SIZES), np.log(list(changes.values())), 1)
    untied = ROOM.mean_rewards - rng.uniform(0, 0.05, directions.shape)
    policy = policies(ROOM, ROOM.mean_rewards + 0 * directions, temperature)[0]
    return changes | {
        "slope": slope,
        "change_without_ties": change(untied, SIZES[-1]),
        "return": float(tabular.expected_return(ROOM, policy, gamma=GAMMA)),
    }


CLAIM = Claim(
    paper="Policy Cliff",
    statement=(
        "Where actions tie, an arbitrarily small change in the reward makes the optimal policy jump. With an entropy "
        "bonus, the policy changes in proportion to the reward."
    ),
    task=(
        "An open room of 5 by 5 cells, where many shortest paths tie. The reward is perturbed in 50 random directions."
    ),
    arms=[
        Arm("With entropy", measure=functools.partial(measure, temperature=TEMPERATURE)),
        Arm("Without", measure=functools.partial(measure, temperature=0.0)),
    ],
    figure="Log-log slope of the policy's change against the reward's: 1 if proportional, and 0 for a jump",
    metric="slope",
    rule=Beats(0.5),
    shows=[*(f"change_at_{size:g}" for size in SIZES), "change_without_ties", "return"],
    note=(
        "This checks the paper's theorems for a single reward on exact policies, and not its experiments on language "
        "models. Nothing is tuned. The metric `change_without_ties` is the policy's change under the smallest "
        "perturbation once random costs have broken the ties. The metric `return` shows what the entropy costs."
    ),
)
