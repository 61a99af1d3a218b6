"""Demonstration-Regularized RL, arXiv:2310.17303."""

import functools

import numpy as np

from rljax.claims import Arm, Beats, Claim
from rljax.control.tabular import MDP, random_mdp
from rljax.experiments.papers.tasks import tabular
from rljax.types import Metrics

STATES = 20
ACTIONS = 10
HORIZON = 6
EPISODES = 500
BATCH = 10  # the episodes between two plans
NEAR = 0.97


def process(rng: np.random.Generator) -> MDP:
    """Only two states pay, so a good policy has to know the way to them."""
    mdp = random_mdp(rng, states=STATES, actions=ACTIONS, branching=2)
    rewards = np.zeros((STATES, ACTIONS))
    rewards[:2] = 1
    return mdp._replace(rewards=rewards)


def planned(
    rewards: np.ndarray, transitions: np.ndarray, bonus: np.ndarray | float, reference: np.ndarray, weight: float
) -> np.ndarray:
    """Q [M, H, S, A] where each later step costs `weight` times the KL from `reference` [M, H, S, A]."""
    values = np.zeros(rewards.shape[:2])
    tables = []
    for time in reversed(range(HORIZON)):
        expected = (transitions @ values[:, None, :, None])[..., 0]
        q = rewards + (expected + bonus).clip(0, HORIZON - time - 1)
        values = q.max(-1)
        if weight:
            values += weight * np.log((reference[:, time] * np.exp((q - values[..., None]) / weight)).sum(-1))
        tables.append(q)
    return np.stack(tables[::-1], 1)


def policy_of(q: np.ndarray, reference: np.ndarray, weight: float) -> np.ndarray:
    return tabular.softmax(q / weight + np.log(reference)) if weight else tabular.greedy(q)


def run(rng: np.random.Generator, smoke: bool, *, demonstrations: int, bonus: float, weight: float = 0.0) -> Metrics:
    """UCBVI-Ent+ towards the clone, or with no `weight`, UCBVI. Both know the rewards, and learn the transitions."""
    count = 2 if smoke else 48
    mdp = tabular.stacked([process(rng) for _ in range(count)])
    uniform = np.full((count, HORIZON, STATES, ACTIONS), 1 / ACTIONS)
    clone = uniform
    if demonstrations:
        expert = tabular.greedy(planned(mdp.rewards, mdp.transitions, 0.0, uniform, 0.0))
        shown = tabular.play(rng, mdp, expert, demonstrations, HORIZON)
        choices = shown.totals(uniform.shape[1:], shown.times, shown.states, shown.actions) + 1
        clone = choices / choices.sum(-1, keepdims=True)

    moves = np.zeros(mdp.transitions.shape)
    curve = []
    for _ in range(2 if smoke else EPISODES // BATCH):
        visits = moves.sum(-1)
        model = (moves + (visits[..., None] == 0)) / np.where(visits, visits, STATES)[..., None]
        width = bonus / np.sqrt(np.maximum(visits, 0.01))
        upper = planned(mdp.rewards, model, width, clone, weight)
        policy = policy_of(upper, clone, weight)
        curve.append(tabular.scores(mdp, policy, horizon=HORIZON).mean())
        if weight:  # at one random step, or at none, it takes the action whose value is least certain
            lower = planned(mdp.rewards, model, -width, clone, weight)
            probing = rng.integers(HORIZON + 1, size=(count, 1)) == np.arange(HORIZON)
            policy = np.where(probing[..., None, None], tabular.greedy(upper - lower), policy)
        played = tabular.play(rng, mdp, policy, BATCH, HORIZON)
        moves += played.totals(moves.shape[1:], played.states, played.actions, played.entered)

    needed = BATCH * np.argmax(np.append(curve, 1) >= NEAR)
    alone = tabular.scores(mdp, tabular.greedy(clone), horizon=HORIZON).mean()
    return {"figure": -needed, "last": curve[-1], "clone_alone": alone}


def arm(name: str, demonstrations: int, **choices: tuple[float, ...]) -> Arm:
    return Arm(name, measure=tabular.tuned(functools.partial(run, demonstrations=demonstrations), **choices))


BONUSES = (0.03, 0.1, 0.3)
WEIGHTS = (0.01, 0.03, 0.1)

CLAIM = Claim(
    paper="Demonstration-regularized RL",
    statement=(
        "With a KL penalty towards a policy cloned from an expert, optimistic RL needs fewer episodes to approach the "
        "optimal policy. More demonstrations reduce the number further."
    ),
    task="48 random MDPs of 20 states and 6 steps, in which two states give reward. The transitions must be learned.",
    arms=[
        arm("200 demonstrations", 200, bonus=BONUSES, weight=WEIGHTS),
        arm("20 demonstrations", 20, bonus=BONUSES, weight=WEIGHTS),
        arm("None", 0, bonus=BONUSES, weight=(0, *WEIGHTS)),
    ],
    figure=f"Minus the number of episodes until the mean exact return is {NEAR}, {tabular.SCALE}",
    metric="figure",
    rule=Beats(10),
    versions=3,
    shows=["last", "clone_alone", "bonus", "weight"],
    note=(
        "The paper has only theory, and no code was found. The exploration bonus is a tuned constant over the square "
        "root of the visit count, in place of the proof's. The paper's part on preferences is left out. With no "
        "demonstrations, the search chooses between no penalty and a penalty towards the uniform policy. The metric "
        "`clone_alone` is the score of the cloned policy's greedy actions: with 200 demonstrations, those are good "
        "enough without any RL."
    ),
)
