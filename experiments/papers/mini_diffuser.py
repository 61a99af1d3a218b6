"""Train a Multi-Task Diffusion Policy on RLBench-18 in One Day with One GPU, arXiv:2505.09430."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rljax.claims import Beats, Claim
from rljax.control import AgentState, Report, Seen, Tree
from rljax.control.mazes import MazeState, PointMaze
from rljax.experiments.papers.tasks import control, routes

MAZE: dict[str, Any] = {"layout": routes.FORK, "stride": 1.0, "jitter": 0.0, "max_steps": 10}
PICTURES = routes.maze(**MAZE, observation="picture", picture_size=28)


def starts(count: int) -> MazeState:
    return jax.vmap(PointMaze(**MAZE).reset)(jax.random.split(jax.random.key(0), count))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reckoning(routes.Demonstrator):
    """Cannot read pictures, so it plays its actions in a maze of its own. That agrees, since the start is fixed."""

    def first_memory(self, count: int) -> Tree:
        return super().first_memory(count), starts(count)

    def act(self, state: AgentState, memory: Any, seen: Seen, key: Array, explore: bool) -> tuple[Tree, Tree, Report]:
        rules = PointMaze(**MAZE)
        route, mazes = memory
        first_places = starts(len(route)).position
        mazes = mazes._replace(position=jnp.where(seen.first[:, None], first_places, mazes.position))
        action, route, _ = super().act(state, route, seen._replace(obs=jax.vmap(rules.observe)(mazes)), key, explore)
        return action, (route, jax.vmap(rules.step)(mazes, action).state), {}


DATA = routes.demonstrations(PICTURES, 40, Reckoning, noise=0.1)
SETTINGS = PICTURES | {"eval.episodes": 64} | control.agent(batch=8)

CLAIM = Claim(
    paper="Mini-Diffuser",
    statement=(
        "Training on many noised copies of each action for one encoding of its image gives a better diffusion policy "
        "in the same time."
    ),
    task="Reach the goal of a forked maze from its images, by cloning 40 episodes of a script.",
    arms=[
        routes.clone(SETTINGS | control.rollout(rounds=80) | control.agent(copies=16), DATA, "16 copies"),
        routes.clone(SETTINGS | control.rollout(rounds=100), DATA, "One copy"),
    ],
    figure=routes.SUCCESS,
    rule=Beats(0.1),
    versions=3,
    note=(
        "Each update has 8 images. An update takes 2.4 ms of CPU time with 16 copies, and 2.0 ms with one, so the "
        "first arm gets 800 updates and the second 1,000."
    ),
)
