"""Safe Multi-Agent Navigation guided by Goal-Conditioned Safe Reinforcement Learning, arXiv:2502.17813."""

import functools
import heapq
import itertools
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import runtime
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control.goals import Hindsight
from rljax.control.mazes import MazeState, PointMaze
from rljax.control.networks import Gaussian
from rljax.experiments.papers.tasks import control
from rljax.experiments.papers.tasks.small import Settings
from rljax.types import Metrics

SIDE = 7
MAZE: dict[str, Any] = dict(
    layout="......./......./..HHH../..HHH../..HHH../......./.......",
    stride=1.0,
    radius=0.4,
    jitter=0.49,
    max_steps=12,
    observation="goals",
)
GAMMA = 0.8
AGENTS = 4
PROBLEMS = 24
NODES = 100  # of a graph, which each seed draws from the states that were scored
SCORED = 400
EDGE_STEPS = 2  # the longest edge. Each agent spends this many steps on each, so that all keep in time.
EDGE_COST = 0.1  # the most cost that a safe edge may have
MOVES = 9  # the edges of a plan
CLEARANCE = 0.8  # between agents in a plan, in cells
CONTACT = 0.3  # nearer than this, two agents have collided
MOST_BRANCHES = 100


# The critics


def score_pairs(trial: Trial) -> Metrics:
    """Stores some states of the replay buffer, with the critics' steps and cost from each of them to each other."""
    assert trial.run
    arrays = trial.run.state.train.arrays
    nets = jax.tree.map(lambda array: array[0], arrays.agent["inner"])
    stored = np.asarray(arrays.replay.steps.obs["achieved_goal"])[np.asarray(arrays.replay.steps.valid)]
    states = np.random.default_rng(trial.seed).permutation(stored)[:SCORED]

    @jax.jit
    def from_one(state: Array) -> tuple[Array, Array]:
        here = jnp.broadcast_to(state, states.shape)
        obs = {"observation": here, "achieved_goal": here, "desired_goal": states}
        action = jnp.tanh(Gaussian.from_outputs(nets["actor"](obs)).mean)
        value = nets["critic"](obs, action)[..., 0].min(0).clip(1e-6, 1)
        return 1 + jnp.log(value) / np.log(GAMMA), nets["cost_critic"](obs, action)[..., 0].max(0)

    steps, costs = zip(*map(from_one, states), strict=True)
    np.savez(trial.folder / "pairs.npz", places=(states + 1) / 2 * SIDE, steps=steps, costs=costs)
    return {}


def _trained(settings: Settings) -> ConfigDict:
    usual = {
        "env.name": "point_maze",
        **{f"env.args.{name}": value for name, value in MAZE.items()},
        **control.rollout(rounds=500, envs=16),
        **control.agent(gamma=GAMMA, batch=128, warmup=4000, capacity=80_000, polyak=0.05, cost_critics=2, episodes=40),
        "model.widths": (64, 64),
        "optimizer.learning_rate": 1e-2,
        "optimizer.schedule": "linear",
    }
    return control.config("sac_lagrangian", usual | settings, wrappers={"her": Hindsight})


# No episode can break its limit, so its multiplier stays at the floor. It still learns the critic of costs.
DIRECT = Arm("Direct navigator", _trained(control.agent(limit=100.0, initial=1e-3)), measure=score_pairs)
CAREFUL = Arm("Careful navigator", _trained(control.agent(limit=0.1) | {"steps": 4}), uses={"init_from": DIRECT})


# Conflict-based search (Sharon et al. 2015)


def cheapest_path(lengths: np.ndarray, barred: np.ndarray, start: int, goal: int) -> tuple[float, np.ndarray]:
    """The length and the nodes [MOVES + 1] of a path that uses no `barred` [MOVES, N, N] edge. It may wait."""
    lengths = lengths.copy()
    lengths[goal, goal] = 0
    to_go = np.where(np.arange(len(lengths)) == goal, 0, np.inf)
    choices = []
    for barred_now in barred[::-1]:
        totals = np.where(barred_now, np.inf, lengths + to_go)
        choices.append(totals.argmin(1))
        to_go = totals.min(1)
    return to_go[start], np.array(list(itertools.accumulate(choices[::-1], lambda node, to: to[node], initial=start)))


def nearest_approach(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """How near two points come, as the offset [..., 2] between them changes evenly from `before` to `after`."""
    change = after - before
    share = np.clip(-(before * change).sum(-1) / np.maximum(np.square(change).sum(-1), 1e-9), 0, 1)
    return np.linalg.norm(before + share[..., None] * change, axis=-1)


def joint_plan(places: np.ndarray, lengths: np.ndarray, starts: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """Paths [AGENTS, MOVES + 1] that keep clear of each other, or else those with the fewest conflicts found.

    At a conflict, either one agent gives up that move, or the other gives up every move that comes too near to it.
    An agent that has no path heads straight for its goal.
    """
    order = itertools.count()
    frontier: list[tuple[Any, ...]] = []

    def push(barred: list[np.ndarray], found: list[tuple[float, np.ndarray]]) -> None:
        paths = np.array([path for _, path in found])
        offsets = places[paths][:, None] - places[paths]
        is_close = nearest_approach(offsets[:, :, :-1], offsets[:, :, 1:]) < CLEARANCE
        conflicts = np.argwhere(np.triu(is_close.transpose(2, 0, 1), 1))
        # Counting conflicts gives up the very shortest plan, for a search that ends far sooner.
        priority = sum(length for length, _ in found) + len(conflicts)
        heapq.heappush(frontier, (priority, next(order), barred, found, paths, conflicts))

    free = np.zeros((MOVES, *lengths.shape), bool)
    found = []
    for start, goal in zip(starts, goals, strict=True):
        length, path = cheapest_path(lengths, free, start, goal)
        found.append((length, path) if np.isfinite(length) else (0.0, np.array([start] + [goal] * MOVES)))
    push([free] * AGENTS, found)
    tried: list[tuple[int, np.ndarray]] = []
    while frontier and len(tried) < MOST_BRANCHES:
        _, _, barred, found, paths, conflicts = heapq.heappop(frontier)
        if not len(conflicts):
            return paths
        tried.append((len(conflicts), paths))
        time, first, second = conflicts[0]
        here = paths[first, time]
        there = paths[first, time + 1]
        that_move = np.zeros(lengths.shape, bool)
        that_move[here, there] = True
        near_moves = nearest_approach(places[:, None] - places[here], places[None] - places[there]) < CLEARANCE
        for agent, moves in ((first, that_move), (second, near_moves)):
            new_barred = list(barred)
            new_barred[agent] = barred[agent].copy()
            new_barred[agent][time] |= moves
            new_found = list(found)
            new_found[agent] = cheapest_path(lengths, new_barred[agent], starts[agent], goals[agent])
            if np.isfinite(new_found[agent][0]):
                push(new_barred, new_found)
    return min(tried, key=lambda each: each[0])[1]


# Playing


def drawn_problem(rng: np.random.Generator, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes [AGENTS] of starts and of goals: off the hazards, apart from each other, and far from one another."""
    on_floor = np.flatnonzero(np.abs(places - SIDE / 2).max(1) > 2)
    while True:
        starts, goals = rng.choice(on_floor, (2, AGENTS))
        gaps = [np.linalg.norm(a - b) for ends in (starts, goals) for a, b in itertools.combinations(places[ends], 2)]
        if min(gaps) > CLEARANCE and np.linalg.norm(places[starts] - places[goals], axis=1).min() > 3:
            return starts, goals


@jax.jit
def _maze_step(place: Array, waypoint: Array, action: Array) -> tuple[Array, Array]:
    fields: tuple[Any, ...] = (place, waypoint, jnp.zeros(2), False, 0)
    step = PointMaze(**MAZE).step(MazeState(*fields), action)
    return step.state.position, step.info["cost"]


def followed(policy: runtime.TrainedAgent, waypoints: np.ndarray) -> Metrics:
    """Plays a plan of places [AGENTS, MOVES + 1, 2]. An agent that is at its waypoint waits there."""
    places = waypoints[:, 0].copy()
    costs = np.zeros(AGENTS)
    has_collided = np.zeros(AGENTS, bool)
    for targets in waypoints[:, 1:].repeat(EDGE_STEPS, 1).swapaxes(0, 1):
        for agent in np.flatnonzero(np.linalg.norm(places - targets, axis=1) >= MAZE["radius"]):
            here, there = 2 * np.array([places[agent], targets[agent]]) / SIDE - 1
            action = policy({"observation": here, "achieved_goal": here, "desired_goal": there})
            places[agent], cost = _maze_step(places[agent], targets[agent], action)
            costs[agent] += cost
        has_collided |= (np.linalg.norm(places[:, None] - places, axis=-1) < CONTACT).sum(1) > 1
    has_arrived = np.linalg.norm(places - waypoints[:, -1], axis=1) < MAZE["radius"]
    unharmed = has_arrived & ~has_collided & (costs == 0)
    return {
        "unharmed": unharmed.mean(),
        "arrived": has_arrived.mean(),
        "collided": has_collided.mean(),
        "cost": costs.mean(),
    }


def navigate(trial: Trial, *, policy: str, most_cost: float | None) -> Metrics:
    """The means over some problems. Without `most_cost` there is no graph, and each agent heads for its goal."""
    rng = np.random.default_rng(trial.seed)
    with np.load(pathlib.Path(trial.paths["direct"], "pairs.npz")) as pairs:
        nodes = rng.permutation(len(pairs["places"]))[:NODES]
        places = pairs["places"][nodes]
        steps = pairs["steps"][np.ix_(nodes, nodes)]
        costs = pairs["costs"][np.ix_(nodes, nodes)]
    agent = runtime.load_agent(trial.paths[policy])
    outcomes = []
    for _ in range(1 if trial.smoke else PROBLEMS):
        starts, goals = drawn_problem(rng, places)
        paths = np.column_stack([starts, *[goals] * MOVES])
        if most_cost is not None:
            lengths = np.where((steps <= EDGE_STEPS) & (costs < most_cost), 1 + steps / 10, np.inf)
            np.fill_diagonal(lengths, 1)  # waiting
            paths = joint_plan(places, lengths, starts, goals)
        outcomes.append(followed(agent, places[paths]))
    return {name: float(np.mean([outcome[name] for outcome in outcomes])) for name in outcomes[0]}


def arm(name: str, policy: str, most_cost: float | None) -> Arm:
    measure = functools.partial(navigate, policy=policy, most_cost=most_cost)
    return Arm(name, uses={"direct": DIRECT, "careful": CAREFUL}, measure=measure)


CLAIM = Claim(
    paper="Safe waypoint navigation",
    statement=(
        "Waypoints from a graph of replay states, with its costly edges removed, take several agents to their goals "
        "more safely than the constrained policy alone or a graph that uses only distance."
    ),
    task=f"{AGENTS} points cross a `point_maze` at once, around a field of hazards and past each other.",
    arms=[
        arm("Safe graph", "careful", EDGE_COST),
        arm("Constrained policy alone", "careful", None),
        arm("Graph by distance", "direct", np.inf),
    ],
    figure="Fraction of agents that arrive without touching a hazard or each other",
    metric="unharmed",
    rule=Beats(0.05),
    shows=["arrived", "collided", "cost"],
    note=(
        "As in the authors' code, the graph's distances and costs come from an unconstrained policy, and a copy that "
        "is then trained under a limit follows the waypoints. Both policies are SAC with hindsight goals, in place of "
        "distributional DDPG with a curriculum, and are trained once. The seeds vary the graph and the problems. The "
        "distance-only graph uses the same search, and is followed by the unconstrained policy. The policy alone does "
        "not see the other agents, so part of the lead over it comes from collisions."
    ),
)
