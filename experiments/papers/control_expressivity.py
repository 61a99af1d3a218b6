"""On The Expressivity of Objective-Specification Formalisms in Reinforcement Learning, arXiv:2310.11840.

A formalism expresses an ordering of policies if one of its objectives ranks them so. Each objective here is a weighted
sum of some features of a policy, such as its occupancy, so enumerating the weights enumerates the objectives.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control import tabular
from rljax.control.tabular import MDP, RewardMachine
from rljax.types import Metrics

TIED = 1e-4  # values this near are equal
APART = 1e-2  # and those this far apart are not


class Ordering(NamedTuple):
    mdp: MDP
    good: np.ndarray  # policies [N, S, A], each better than every bad one
    bad: np.ndarray
    is_good_tied: bool = False  # whether the good ones must also be equal


def process(next_states: list[list[int]]) -> MDP:
    states = np.eye(len(next_states))
    return MDP.of(states[next_states], np.zeros(np.shape(next_states)), start=states[0])


def choosing(*chances: tuple[float, ...]) -> np.ndarray:
    """Policies over two actions, from the chance of the second in each state."""
    return np.stack([1 - np.array(chances, float), chances], -1)


def mixing(chance: float) -> Ordering:
    """In one state, a mixture of two actions is better than either."""
    return Ordering(process([[0, 0]]), choosing((chance,)), choosing((0,), (1,)))


def differing(chance: float) -> Ordering:
    """Two states take turns, and it is better to act differently in them than alike."""
    return Ordering(process([[1, 1], [0, 0]]), choosing((0, 1), (1, 0)), choosing((0, 0), (1, 1)))


def arriving(chance: float) -> Ordering:
    """It is better to leave the first state than to stay, and it does not matter how soon."""
    return Ordering(process([[0, 1], [1, 1]]), choosing((1, 0), (chance, 0)), choosing((0, 0)), is_good_tied=True)


Features = Callable[[np.ndarray], np.ndarray]  # of a policy
Formalism = Callable[[MDP, float], Iterator[Features]]  # from a process and a discount


def visits(mdp: MDP, gamma: float, policy: np.ndarray) -> np.ndarray:
    return np.asarray(tabular.occupancy(mdp, policy, gamma=gamma), float)


def markov_rewards(mdp: MDP, gamma: float) -> Iterator[Features]:
    yield lambda policy: visits(mdp, gamma, policy).ravel()


def with_entropy(mdp: MDP, gamma: float) -> Iterator[Features]:
    def features(policy: np.ndarray) -> np.ndarray:
        taken = visits(mdp, gamma, policy)
        return np.append(taken, taken.sum(1) @ scipy.special.entr(policy).sum(1))

    yield features


def reward_machines(mdp: MDP, gamma: float) -> Iterator[Features]:
    """All 16 machines of two states that read the action. A feature is how often an edge is taken."""
    sources = list(np.ndindex(2, 2))

    def features(product: MDP, policy: np.ndarray) -> np.ndarray:
        states = product.states // mdp.states
        taken = visits(product, gamma, np.tile(policy, (states, 1)))
        return taken.reshape(states, mdp.states, 2).sum(1).ravel()

    for targets in itertools.product(range(2), repeat=len(sources)):
        machine = RewardMachine({source: (target, 0.0) for source, target in zip(sources, targets, strict=True)})
        yield functools.partial(features, machine.around_mdp(mdp, np.tile([0, 1], (mdp.states, 1))))


def limit_averages(mdp: MDP, gamma: float) -> Iterator[Features]:
    def features(policy: np.ndarray) -> np.ndarray:
        # Staying put half the time keeps the long-run shares, and lets the powers of a periodic chain converge.
        moves = (np.eye(mdp.states) + np.einsum("sa,sat->st", policy, mdp.transitions)) / 2
        shares: Any = mdp.start @ np.linalg.matrix_power(moves, 2**12)
        return (shares[:, None] * policy).ravel()

    yield features


def gaps(ordering: Ordering, features: Features) -> tuple[np.ndarray, np.ndarray]:
    """The differences of features that an objective must make positive, and those that it must make zero."""
    good = np.array([features(policy) for policy in ordering.good])
    bad = np.array([features(policy) for policy in ordering.bad])
    return (good[:, None] - bad).reshape(-1, good.shape[1]), (good - good[0]) * ordering.is_good_tied


def is_expressed(leads: np.ndarray, ties: np.ndarray) -> bool:
    """Tries every objective whose weights are whole numbers from -3 to 3."""
    weights = np.array(list(itertools.product(range(-3, 4), repeat=leads.shape[1]))).T
    return bool(((leads @ weights > APART).all(0) & (np.abs(ties @ weights) < TIED).all(0)).any())


def widest_lead(leads: np.ndarray, ties: np.ndarray) -> float:
    """The most by which any real weights from -1 to 1 put every good policy ahead, by a linear program."""
    size = leads.shape[1]
    rows = np.block([[-leads, np.ones((len(leads), 1))], [np.vstack([ties, -ties]), np.zeros((2 * len(ties), 1))]])
    limits = np.where(np.arange(len(rows)) < len(leads), 0, 1e-5)  # a tie allows for rounding
    return -scipy.optimize.linprog(-np.eye(size + 1)[-1], rows, limits, bounds=[(-1, 1)] * size + [(None, None)]).fun


def measure(trial: Trial, formalisms: tuple[Formalism, ...]) -> Metrics:
    gamma, chance = np.random.default_rng(trial.seed).uniform([0.5, 0.2], [0.9, 0.8])
    metrics = {}
    widest = 0.0
    for example, formalism in zip((mixing, differing, arriving), formalisms, strict=True):
        ordering = example(chance)
        found = [gaps(ordering, features) for features in formalism(ordering.mdp, gamma)]
        metrics[example.__name__] = float(any(is_expressed(*each) for each in found))
        widest = max(widest, *(widest_lead(*each) for each in found))
    return metrics | {"expressed": sum(metrics.values()), "widest_lead": widest}


CLAIM = Claim(
    paper="Objective formalism expressivity",
    statement=(
        "Regularised RL, reward machines and limit-average rewards can each express an ordering of policies that no "
        "discounted Markov reward can."
    ),
    task=(
        "Three orderings in MDPs of one or two states: prefer a mixture of actions, prefer to act differently in two "
        "states, and prefer to arrive, however late. The seed determines the discount and the mixture."
    ),
    arms=[
        Arm(
            "Entropy, a machine, an average",
            measure=functools.partial(measure, formalisms=(with_entropy, reward_machines, limit_averages)),
        ),
        Arm("Markov rewards", measure=functools.partial(measure, formalisms=(markov_rewards,) * 3)),
    ],
    figure="Number of the three orderings that some objective expresses",
    metric="expressed",
    rule=Beats(2.5),
    shows=["mixing", "differing", "arriving", "widest_lead"],
    note=(
        "These are three of the paper's separations, but the examples were not checked against its proofs, and may "
        "differ from them. The count enumerates integer weights from -3 to 3. The metric `widest_lead` covers all real "
        "weights with a linear program: if it is 0 up to rounding, no reward expresses any of the orderings."
    ),
)
