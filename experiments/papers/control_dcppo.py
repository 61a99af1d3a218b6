"""Reinforcement Learning with Human Feedback: Learning Dynamic Choices via Pessimism, arXiv:2305.18438."""

import functools

import numpy as np

from rljax.claims import Arm, Beats, Claim
from rljax.control.tabular import MDP
from rljax.experiments.papers.tasks import tabular
from rljax.experiments.papers.tasks.tabular import Episodes
from rljax.types import Metrics

STATES = 30  # of which the last is terminal
HOME = 3
ACTIONS = 5  # of which the first leaves
HORIZON = 4
PATIENCE = 0.5  # the chooser's discount, which the learner knows
SIZES = (100, 300, 1000)
PRIORS = (0.1, 0.3, 1, 3, 10)


def process(rng: np.random.Generator) -> MDP:
    """Action 0 ends the episode and pays nothing. Its Q of 0 is what lets choices identify the other actions' Q.

    In the first few states, actions 1 and 2 stay among those. All else leads to one of many states that pay little.
    """
    transitions = np.zeros((STATES, ACTIONS, STATES))
    transitions[..., HOME:-1] = rng.dirichlet(np.ones(STATES - HOME - 1), (STATES, ACTIONS))
    transitions[:HOME, 1:3] = np.eye(STATES)[rng.integers(HOME, size=(HOME, 2))]
    transitions[:, 0] = np.eye(STATES)[-1]
    rewards = rng.random((STATES, ACTIONS))
    rewards[HOME:] *= 0.3
    rewards[:, 0] = 0
    return MDP.of(transitions, rewards, start=np.eye(STATES)[0], terminal=np.arange(STATES) == STATES - 1)


def chooser(mdp: MDP) -> np.ndarray:
    """The dynamic discrete choice model [M, H, S, A]: a softmax of the policy's own discounted Q."""
    values = np.zeros(mdp.start.shape)
    policies = []
    for _ in range(HORIZON):
        q = mdp.mean_rewards + PATIENCE * np.einsum("msat,mt->msa", mdp.continuing, values)
        policies.append(tabular.softmax(q))
        values = (policies[-1] * q).sum(-1)
    return np.stack(policies[::-1], 1)


def counted(data: Episodes) -> np.ndarray:
    """[M, H, S, A, S]. The rewards are never read."""
    return data.totals((HORIZON, STATES, ACTIONS, STATES), data.times, data.states, data.actions, data.entered)


def dcppo(moves: np.ndarray, prior: float, penalty: float = 0.0) -> np.ndarray:
    """The paper's linear case, with one-hot features. `prior` smooths the likelihood, and is the ridge."""
    counts = moves.sum(-1)
    chosen_q = np.log(counts + prior) - np.log(counts[..., :1] + prior)
    chosen_q = chosen_q.clip(0, HORIZON)
    chosen_values = (tabular.softmax(chosen_q) * chosen_q).sum(-1)
    chosen_values = np.pad(chosen_values, ((0, 0), (0, 1), (0, 0)))

    values = np.zeros((len(moves), STATES))
    policies = []
    for time in reversed(range(HORIZON)):
        weight = counts[:, time] + prior
        later = np.einsum("msat,mt->msa", moves[:, time], chosen_values[:, time + 1])
        rewards = (counts[:, time] * chosen_q[:, time] - PATIENCE * later) / weight
        q = rewards + np.einsum("msat,mt->msa", moves[:, time], values) / weight - penalty / np.sqrt(weight)
        q[..., 0] = 0  # which is known
        policies.append(tabular.greedy(q[..., 1:]))  # no reward is below 0, so leaving is never better
        values = q.max(-1).clip(0, HORIZON - time)
    return np.pad(np.stack(policies[::-1], 1), ((0, 0), (0, 0), (0, 0), (1, 0)))


def cloned(moves: np.ndarray) -> np.ndarray:
    """The commonest choice, other than leaving."""
    return np.pad(tabular.greedy(moves.sum(-1)[..., 1:]), ((0, 0), (0, 0), (0, 0), (1, 0)))


def run(rng: np.random.Generator, smoke: bool, *, clones: bool = False, **settings: float) -> Metrics:
    mdp = tabular.stacked([process(rng) for _ in range(2 if smoke else 100)])
    metrics = {}
    for size in SIZES:
        moves = counted(tabular.play(rng, mdp, chooser(mdp), size, HORIZON))
        policy = cloned(moves) if clones else dcppo(moves, **settings)
        metrics[f"from_{size}"] = tabular.scores(mdp, policy, horizon=HORIZON).mean()
    return metrics | {"figure": np.mean(list(metrics.values()))}


CLAIM = Claim(
    paper="DCPPO",
    statement=(
        "Given only the episodes of a boundedly rational demonstrator, planning on the recovered reward does better "
        "with an uncertainty penalty than without."
    ),
    task=(
        f"100 random MDPs of {STATES} states and {HORIZON} steps, where a few states are visited often and the rest "
        "seldom. A noisy, short-sighted script stands in for the person. No reward is observed."
    ),
    arms=[
        Arm("DCPPO", measure=tabular.tuned(run, prior=PRIORS, penalty=(0.1, 0.3, 1, 3))),
        Arm(
            "No penalty",
            measure=tabular.beside(
                tabular.tuned(run, prior=PRIORS), cloning=tabular.tuned(functools.partial(run, clones=True))
            ),
        ),
    ],
    figure=f"Exact return, {tabular.SCALE}, averaged over datasets of three sizes",
    metric="figure",
    rule=Beats(0.01),
    versions=3,
    shows=[*(f"from_{size}" for size in SIZES), "cloning", "prior", "penalty"],
    note=(
        "Both arms beat behaviour cloning, and the penalty adds almost nothing. Both tune `prior`, which smooths the "
        "likelihood and acts as a ridge penalty. A ridge shrinks the values of rare actions towards 0, so with no "
        "negative rewards it is already pessimistic. The paper has only theory, and no code was found. This is its "
        "linear case, with one-hot features."
    ),
)
