"""`point_maze` with demonstrations by two routes, for the claims about diffusion policies and their baselines.

A script passes above an obstacle or below it, as a coin falls. In `FORK`, a dead end lies between the two routes. The
dials are the script's `speed` and `noise`. With a tight time limit, a slow script leaves room for RL.
"""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax.claims import Arm, Trial
from rljax.control import AgentState, Report, Seen, Tree
from rljax.control.mazes import PointMaze
from rljax.experiments.papers.tasks import control
from rljax.experiments.papers.tasks.small import Settings
from rljax.types import Metrics

FORK = "......./...##../S...#.G/...##../......."

SUCCESS = "Fraction of episodes that reach the goal"
_SMALL: Settings = {"model.widths": (64, 64), "normalize.observations": True, "normalize.rewards": False}
DENOISER: Settings = {"model.denoising_steps": 5, "model.blocks": 2}
RECORDED: Settings = {"eval.record": True, "log.samples": 256}


def maze(layout: str, **args: object) -> Settings:
    return {"env.name": "point_maze"} | {f"env.args.{name}": value for name, value in dict(args, layout=layout).items()}


def config(method: str, settings: Settings, **parts: Any) -> ConfigDict:
    return control.config(method, _SMALL | settings, **parts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Demonstrator(control.Scripted):
    """Swerves around the obstacle of `FORK`, by a route that it draws as each episode begins.

    Attributes:
      speed: multiplies its actions.
    """

    speed: float = 1.0

    def first_memory(self, count: int) -> Tree:
        return jnp.zeros(count, bool)

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        coin_key, noise_key = jax.random.split(key)
        route = jnp.where(seen.first, jax.random.bernoulli(coin_key, 0.5, memory.shape), memory)
        action = self.speed * jax.vmap(self.heading)(jnp.asarray(seen.obs), route)
        return jnp.clip(action + self.noise * jax.random.normal(noise_key, action.shape), -1, 1), route, {}

    def heading(self, obs: Array, route: Array) -> Array:
        """The action [2] at full speed."""
        state = PointMaze(layout=FORK).state_of(obs)
        corner = jnp.array([6.0, jnp.where(route, 4.5, 0.5)])
        return jnp.clip(jnp.where(state.position[0] < 5, corner, state.goal) - state.position, -1, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Careful(Demonstrator):
    """Follows the maze's own expert around the hazards of the layout "hazards"."""

    def heading(self, obs: Array, route: Array) -> Array:
        rules = PointMaze(layout="hazards")
        return rules.expert(rules.state_of(obs), route)


def demonstrations(
    env: Settings, episodes: int, script: type[control.Scripted] = Demonstrator, **settings: object
) -> dict[str, Arm]:
    """An arm's `uses`, for the episodes of a script in the maze `env`."""
    return {"data.path": control.recording(script, None, episodes, env | control.agent(**settings))}


def clone(settings: Settings, data: dict[str, Arm], name: str = "Clone") -> Arm:
    """A diffusion policy that imitates `data`."""
    cloning = DENOISER | control.rollout(rounds=200) | control.agent(batch=128)
    return Arm(name, config("diffusion_bc", cloning | settings), uses=data)


def paths(trial: Trial) -> list[tuple[np.ndarray, bool]]:
    """The places [T + 1, 2] of each episode of the last evaluation, scaled to [-1, 1], and whether it succeeded."""
    rows = [json.loads(line) for line in (trial.folder / "samples.jsonl").read_text().splitlines()]
    last = max(row["step"] for row in rows)
    return [(np.array(row["observations"])[:, :2], row["reward"] > 0) for row in rows if row["step"] == last]


def shares(trial: Trial) -> Metrics:
    """The share of episodes that reach the goal by each route, for a run with the settings `RECORDED`."""
    episodes = paths(trial)
    heights = [places[np.abs(places[:, 0]).argmin(), 1] for places, succeeded in episodes if succeeded]
    upper = sum(height < 0 for height in heights) / len(episodes)
    return {"upper": upper, "lower": len(heights) / len(episodes) - upper}


# Good demonstrations, and time to spare

EASY = maze(FORK, stride=1.0, max_steps=20)
GOOD = demonstrations(EASY, 200, noise=0.1)

# Slow demonstrations, which RL must improve on

HURRIED_TASK = "Reach the goal of a forked maze within 9 steps, from 200 episodes of a script that is often too slow"
HURRIED = maze(FORK, stride=1.0, max_steps=9)
SLOW = demonstrations(HURRIED, 200, speed=0.75, noise=0.3)
WHILE_LEARNING = "Fraction of all training episodes that reach the goal, which is higher the sooner it learns"
OFF_POLICY: Settings = control.agent(gamma=0.9, batch=64, warmup=64, capacity=10_000, polyak=0.05)
