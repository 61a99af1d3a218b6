"""Playing small decision processes in NumPy, many learners at once, and the search that tunes such arms.

M counts the learners that run side by side, N their episodes, and H the steps of one.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rljax.claims import Trial
from rljax.control import tabular
from rljax.control.tabular import MDP
from rljax.types import Metrics

SEARCH_SEED = 90001


def tuned(run: Callable[..., Metrics], **choices: Sequence[float]) -> Callable[[Trial], Metrics]:
    """The measure of an arm whose settings are those of `choices` that do best on the search's seed.

    `run(rng, smoke, **settings)` returns metrics, of which "figure" decides. The chosen settings join them.
    """
    candidates = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]

    @functools.cache
    def best() -> dict[str, float]:
        return max(candidates, key=lambda each: run(np.random.default_rng(SEARCH_SEED), False, **each)["figure"])

    def measure(trial: Trial) -> Metrics:
        settings = candidates[0] if trial.smoke or len(candidates) == 1 else best()
        return run(np.random.default_rng(trial.seed), trial.smoke, **settings) | settings

    return measure


def beside(measure: Callable[[Trial], Metrics], **others: Callable[[Trial], Metrics]) -> Callable[[Trial], Metrics]:
    """`measure`, with the figures of further baselines under their names. They are shown, and decide nothing."""

    def with_others(trial: Trial) -> Metrics:
        return measure(trial) | {name: other(trial)["figure"] for name, other in others.items()}

    return with_others


def stacked(mdps: Sequence[MDP]) -> MDP:
    """A process for each of M learners."""
    return jax.tree.map(lambda *tables: np.stack(tables), *mdps)


class Episodes(NamedTuple):
    """Arrays [M, N, H]."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    entered: np.ndarray  # the next states
    valid: np.ndarray  # false once the episode has terminated

    @property
    def learners(self) -> np.ndarray:
        """[M, 1, 1], to index a table of each learner's."""
        return np.arange(len(self.states))[:, None, None]

    @property
    def times(self) -> np.ndarray:
        return np.arange(self.states.shape[-1])

    def totals(self, shape: Sequence[int], *indices: np.ndarray, of: np.ndarray | float = 1.0) -> np.ndarray:
        """[M, *shape]: the sums of `of` over the valid steps, by each learner's `indices`."""
        whole = (len(self.states), *shape)
        places = np.ravel_multi_index((self.learners, *indices), whole)
        return np.bincount(places.ravel(), (of * self.valid).ravel(), np.prod(whole)).reshape(whole)


def drawn(rng: np.random.Generator, cumulative: Any) -> np.ndarray:
    """An index for each row of cumulative chances."""
    return (cumulative > rng.random((*cumulative.shape[:-1], 1)) * cumulative[..., -1:]).argmax(-1)


def play(rng: np.random.Generator, mdp: MDP, policy: np.ndarray, count: int, horizon: int) -> Episodes:
    """`count` episodes of each learner's policy, [M, S, A] or [M, H, S, A], in one process or in `stacked` ones."""
    learners = np.arange(len(policy))[:, None]
    processes = learners
    if mdp.start.ndim == 1:
        mdp = jax.tree.map(lambda table: table[None], mdp)
        processes = np.zeros_like(learners)
    moves = mdp.transitions.cumsum(-1)
    choices = np.asarray(policy).cumsum(-1)

    state = drawn(rng, mdp.start.cumsum(-1)[processes.repeat(count, 1)])
    valid = np.ones(state.shape, bool)
    steps = []
    for time in range(horizon):
        action = drawn(rng, choices[learners, state] if choices.ndim == 3 else choices[learners, time, state])
        entered = drawn(rng, moves[processes, state, action])
        reward = mdp.rewards[(processes, state, action, entered)[: mdp.rewards.ndim]]
        steps.append((state, action, reward * valid, entered, valid))
        valid = valid & ~mdp.terminal[processes, entered]
        state = entered
    return Episodes(*(np.stack(arrays, -1) for arrays in zip(*steps, strict=True)))


def to_go(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """The discounted sum of the rewards [..., H] from each step on."""
    times = np.arange(rewards.shape[-1])
    return rewards @ np.tril(gamma ** np.abs(times[:, None] - times))


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def greedy(q: np.ndarray) -> np.ndarray:
    """The policy that takes any of the best actions."""
    is_best = q >= q.max(-1, keepdims=True) - 1e-9
    return is_best / is_best.sum(-1, keepdims=True)


@functools.partial(jax.jit, static_argnames=("gamma", "horizon"))
def _shares(mdp: MDP, policy: jax.Array, gamma: float, horizon: int | None) -> jax.Array:
    def share(mdp: MDP, policy: jax.Array) -> jax.Array:
        best = tabular.best_policy(tabular.optimal_q(mdp, gamma=gamma, horizon=horizon))
        uniform = np.full((mdp.states, mdp.actions), 1 / mdp.actions)
        got, most, least = (
            tabular.expected_return(mdp, x, gamma=gamma, horizon=horizon) for x in (policy, best, uniform)
        )
        return (got - least) / (most - least)

    return jax.vmap(share, (None if mdp.start.ndim == 1 else 0, 0))(mdp, policy)


def scores(mdp: MDP, policy: np.ndarray, *, gamma: float = 1.0, horizon: int | None = None) -> np.ndarray:
    """[M], each learner's exact return, on the scale where acting at random has 0 and the best policy has 1."""
    return np.asarray(_shares(mdp, policy, gamma, horizon))


SCALE = "scaled so that random actions score 0 and the optimal policy 1"
