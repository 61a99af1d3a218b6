"""The Effective Horizon Explains Deep RL Performance in Stochastic Environments, arXiv:2312.08369."""

import functools
from typing import Any

import numpy as np

import rljax
from rljax.claims import Arm, Claim, Matches, Trial
from rljax.control.tabular import MDP, grid, policy_q
from rljax.experiments.papers.tasks import control, tabular
from rljax.types import Metrics

GRIDS = 12
HORIZON = 8
STICKY = 0.25  # the chance that the last action is repeated in place of the chosen one
LURE = 0.15
STEPS = 163_840  # that each arm may play, in all the grids together
DEPTHS = (1, 2, 3, 4, 5)


def sticky_grid(rng: np.random.Generator) -> MDP:
    """4 by 4 cells, with a start and a goal in opposite corners, three pits, and a lure that also ends the episode."""
    marks = np.array(["S", *rng.permutation(list("XXXL" + "." * 10)), "G"])
    plain = grid("/".join(map("".join, marks.reshape(4, 4))).replace("L", "X"))
    # State `4 * cell + action` has the action that was last carried out.
    carried_out = (1 - STICKY) * np.eye(4) + STICKY * np.eye(4)[:, None]  # [last, chosen, carried out]
    transitions = np.einsum("lab,sbt->slatb", carried_out, plain.transitions).reshape(64, 4, 64)
    prizes = (marks == "G") + LURE * (marks == "L")
    return MDP.of(
        transitions, transitions @ prizes.repeat(4), start=plain.start.repeat(4) / 4, terminal=plain.terminal.repeat(4)
    )


@functools.cache
def grids() -> MDP:
    rng = np.random.default_rng(0)
    return tabular.stacked([sticky_grid(rng) for _ in range(GRIDS)])


def any_grid() -> object:
    """One environment whose episodes each begin in a random grid. No two grids share a state."""
    mdp = grids()
    size = mdp.start.size
    transitions = np.einsum("msat,mn->msant", mdp.transitions, np.eye(GRIDS)).reshape(size, 4, size)
    joined = MDP.of(
        transitions, mdp.rewards.reshape(size, 4), start=mdp.start.ravel() / GRIDS, terminal=mdp.terminal.ravel()
    )
    return joined.as_env(HORIZON)


@functools.cache
def least_depths() -> np.ndarray:
    """[M]: the least k for which acting greedily on the random policy's exact Q, after k - 1 backups, scores 0.95."""
    mdp = grids()
    uniform = np.full((mdp.states, 4), 1 / 4)
    q = np.stack([policy_q(MDP(*tables), uniform, gamma=1.0, horizon=HORIZON) for tables in zip(*mdp, strict=True)])
    is_solved = []
    for _ in range(HORIZON):
        is_solved.append(tabular.scores(mdp, tabular.greedy(q), horizon=HORIZON) >= 0.95)
        later = np.pad(q.max(-1)[:, 1:], ((0, 0), (0, 1), (0, 0)))
        q = mdp.mean_rewards[:, None] + np.einsum("msat,mht->mhsa", mdp.continuing, later)
    return 1 + np.argmax(is_solved, 0)


def judged(policy: np.ndarray) -> Metrics:
    scores = tabular.scores(grids(), policy, horizon=HORIZON)
    is_shallow = least_depths() == 1
    return {"figure": scores.mean(), "shallow": scores[is_shallow].mean(), "deep": scores[~is_shallow].mean()}


def sqirl(rng: np.random.Generator, smoke: bool, *, depth: int) -> Metrics:
    """Fixes the policy of each step in turn, from episodes that act at random from that step on."""
    mdp = grids()
    table = (mdp.states, mdp.actions)
    policy = np.full((GRIDS, HORIZON, *table), 1 / mdp.actions)
    budget = 2 * HORIZON if smoke else STEPS // (GRIDS * HORIZON)
    counts = np.zeros((GRIDS, *table))
    returns = np.zeros(counts.shape)
    rewards = np.zeros(counts.shape)
    moves = np.zeros((*counts.shape, mdp.states))
    for time in range(HORIZON):
        played = tabular.play(rng, mdp, policy, budget, HORIZON)
        is_within_budget = played.valid.sum(-1, keepdims=True).cumsum(1) <= budget
        kept = played._replace(valid=played.valid & is_within_budget & (played.times >= time))
        taken = (kept.states, kept.actions)
        counts += kept.totals(table, *taken)
        returns += kept.totals(table, *taken, of=tabular.to_go(played.rewards, 1.0))
        rewards += kept.totals(table, *taken, of=played.rewards)
        moves += kept.totals((*table, mdp.states), *taken, kept.entered, of=played.times < HORIZON - 1)

        # With one-hot features, a regression's answer is the mean of its targets.
        q = returns / np.maximum(counts, 1)
        for _ in range(depth - 1):
            q = (rewards + np.einsum("msat,mt->msa", moves, q.max(-1))) / np.maximum(counts, 1)
        policy[:, time] = tabular.greedy(q)
    return judged(policy)


def of_agent(trial: Trial) -> Metrics:
    assert trial.run
    agent: Any = rljax.runtime.load_agent(trial.folder, config=trial.run.config)
    actions = np.reshape([agent(state) for state in range(grids().start.size)], (GRIDS, -1))
    return judged(np.eye(4)[actions])


PPO = control.config(
    "ppo",
    control.rollout(rounds=8, envs=128, length=STEPS // (10 * 8 * 128))
    | control.agent(epochs=2, minibatches=4, entropy_coef=0.01)
    | {"model.widths": (32,), "optimizer.learning_rate": 1e-2, "normalize.observations": False, "eval.episodes": 8},
    env=any_grid,
)

CLAIM = Claim(
    paper="SQIRL",
    statement="Random exploration, with a few Bellman backups of the random policy's Q, does about as well as PPO.",
    task="Twelve random grids with sticky actions, pits, and a distractor that gives less reward than the goal.",
    arms=[Arm("SQIRL", measure=tabular.tuned(sqirl, depth=DEPTHS)), Arm("PPO", PPO, measure=of_agent)],
    figure=f"Exact return, {tabular.SCALE}, averaged over the grids",
    metric="figure",
    rule=Matches(0.1, learns=0.5),
    shows=["shallow", "deep", "depth"],
    note=(
        "Both arms may take 163,840 steps, and observe each state one-hot. SQIRL's regressions are solved exactly, in "
        "place of the authors' network, and its `depth` k is searched from 1 to 5. The metric `shallow` is the score "
        "in the 3 grids that are solved by acting greedily on the random policy's exact Q, and `deep` is the score in "
        "the other 9. The paper expects PPO to do better in the shallow grids, and it does worse. That is a weak test, "
        "because the best return in those 3 is only the distractor's, and one PPO agent learns all the grids. DQN is "
        "not run."
    ),
)
