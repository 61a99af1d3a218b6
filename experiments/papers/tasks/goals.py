"""Winding corridors of `point_maze`, with recorded play that never aims at the goal, for offline methods with goals.

A script heads for places of its own. The dials are the length of its episodes, against that of the corridor, and its
noise. In the test, the start and the goal are any two cells, so most pairs are further apart than any episode is long.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Arm
from rljax.control import AgentState, Report, Seen, Tree
from rljax.control.mazes import PointMaze
from rljax.experiments.papers.tasks import control, routes
from rljax.experiments.papers.tasks.small import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wanderer(control.Scripted):
    """Follows the maze's expert to a random cell, and draws another when it gets there or an episode begins."""

    layout: str = "u"
    stride: float = 1.0

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros((count, 2))

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        rules = PointMaze(layout=self.layout, stride=self.stride)
        place_key, noise_key = jax.random.split(key)
        states = jax.vmap(rules.state_of)(seen.obs)
        drawn = jax.vmap(rules.reset)(jax.random.split(place_key, len(memory))).goal
        is_due = seen.first | rules.reached(states.position, memory)
        destination = jnp.where(is_due[:, None], drawn, memory)
        action = jax.vmap(rules.expert)(states._replace(goal=destination))
        return jnp.clip(action + self.noise * jax.random.normal(noise_key, action.shape), -1, 1), destination, {}


@dataclasses.dataclass(frozen=True)
class Corridor:
    """A maze, the play that is recorded in it, and how long the arms learn from that."""

    layout: str
    stride: float
    recorded_steps: int  # of each recorded episode
    test_steps: int
    rounds: int  # a tenth of the updates
    noise: float = 0.3  # on the script's actions

    def arm(self, name: str, method: str, settings: Settings, **parts: Any) -> Arm:
        maze = routes.maze(self.layout, stride=self.stride, radius=0.5, observation="goals")
        recorded = maze | {"env.args.continuing": True, "env.max_steps": self.recorded_steps}
        data = routes.demonstrations(recorded, 1000, Wanderer, layout=self.layout, stride=self.stride, noise=self.noise)
        shared = maze | control.rollout(rounds=self.rounds) | control.agent(batch=128)
        shared |= {"env.max_steps": self.test_steps, "model.widths": (32, 32), "optimizer.learning_rate": 1e-2}
        return Arm(name, routes.config(method, shared | settings, **parts), uses=data)


VALUES: Settings = control.agent(gamma=0.95, polyak=0.05)

SHORT = Corridor("...../####./...../.####/.....", stride=1.0, recorded_steps=4, test_steps=25, rounds=300)
SHORT_TASK = (
    "Reach any cell of a winding corridor of 17 cells from any other. The data are 1,000 episodes of 4 steps, in which "
    "a script heads for unrelated places."
)
GCBC = SHORT.arm("GCBC", "gcbc", {})

LONG = Corridor("...../####./...../.####/.....", stride=0.25, recorded_steps=24, test_steps=100, rounds=300)
LONG_TASK = (
    "Reach any cell of a winding corridor from any other, up to 64 steps away. The data are 1,000 episodes of 24 "
    "steps, in which a script heads for unrelated places."
)
HIERARCHY: Settings = VALUES | control.agent(subgoal_steps=8, random_policy_goals=0.5)
FLAT = LONG.arm("GCIQL", "gciql", VALUES)
HIQL = LONG.arm("HIQL", "hiql", HIERARCHY)
