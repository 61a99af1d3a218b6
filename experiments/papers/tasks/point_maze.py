"""`point_maze` from its pictures, as a robot's policy would play it: an action is a token for each dimension's bin.

The model sees only the latest picture. It starts as a clone of a clumsy demonstrator, which also teaches its encoder to
see. The encoder is then frozen. A move is a whole cell along each axis, so the states are few, and all the moves and
pictures are computed once. As in LIBERO, the model is scored in the scene that it trains in.
"""

import dataclasses
import functools
import itertools
import random

import jax
import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax import images
from rljax.claims import Arm
from rljax.control.mazes import PointMaze
from rljax.data.json_rows import Row
from rljax.envs import Step
from rljax.experiments.papers.tasks import small

ACROSS = ("left ", "still ", "right ")
DOWN = ("up\n", "level\n", "down\n")
ACTIONS = tuple(across + down for across, down in itertools.product(ACROSS, DOWN))
MOVES = np.array(list(itertools.product((-1, 0, 1), repeat=2)))  # of each action
PICTURE_SIZE = 16
TURNS = 12
DEMONSTRATIONS = 480

KEY_DOOR = "SS#.G/SS#../SSD../SS#../KS#.."
HAZARDS = "SSH.G/SSH../SS.../SS.../S...."
WALL = "SS.S./SS#../SS#S./S.#../..#.G"


class Tables:
    """All that happens in a maze. A state is a number, which stands for a cell and whether the key is held.

    Attributes:
      starts: the states in which an episode may begin.
      pictures: [S, H, W, 3]. `tags` has them as text.
      following: [S, A], the state after each action.
      solves: [S, A], whether the action ends the episode at the goal.
      collides: [S, A], whether it ends on a hazard.
      has_key: [S].
      expert: [2, S], the script's action if it walks through hazards, and if it goes around them.
    """

    def __init__(self, layout: str):
        maze = PointMaze(layout=layout, stride=1.0, jitter=0.0, picture_size=PICTURE_SIZE)
        marks = np.array([list(row) for row in layout.split("/")])
        shape = (1 + maze.needs_key, *marks.shape)
        has_key, rows, columns = np.indices(shape).reshape(3, -1)
        positions = np.stack([columns, rows], 1).astype(np.float32) + 0.5

        def outcomes(position: jax.Array, has_key: jax.Array) -> tuple:
            state = maze.reset(jax.random.key(0))._replace(position=position, has_key=has_key)
            experts = [maze.expert(state, avoids_hazards=avoids) for avoids in (False, True)]
            return maze.picture(state), jax.vmap(maze.step, (None, 0))(state, MOVES), experts

        self.has_key = has_key.astype(bool)
        self.pictures, steps, experts = jax.device_get(jax.jit(jax.vmap(outcomes))(positions, self.has_key))
        cells = steps.state.position.astype(int)
        self.starts = np.flatnonzero(marks == "S").tolist()
        self.tags = [images.as_text(picture) for picture in self.pictures]
        self.following = np.ravel_multi_index((steps.state.has_key.astype(int), cells[..., 1], cells[..., 0]), shape)
        self.solves = steps.terminated
        self.collides = steps.info["cost"] > 0
        self.expert = np.abs(np.array(experts)[:, :, None] - MOVES).sum(-1).argmin(-1)


@functools.cache
def tables(layout: str) -> Tables:
    return Tables(layout)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Maze:
    """The environment. The goal earns 1, and a reply that is no action wastes a move.

    Attributes:
      layout: as for `PointMaze`, with one goal and at most one key.
      clumsiness: the share of the demonstrator's actions that are random.
      care: the share of the others that keep off hazards.
    """

    layout: str = KEY_DOOR
    clumsiness: float = 0.6
    care: float = 0.5

    prompt = "Reach the goal.\n"
    fixed_tasks = True
    words = (prompt, *ACROSS, *DOWN)

    def tasks(self, split: str) -> list[Row]:
        """A task for each start, in either split."""
        return [{"layout": self.layout, "start": start} for start in tables(self.layout).starts]

    def reset(self, task: Row, seed: int) -> tuple[int, str]:
        return task["start"], tables(self.layout).tags[task["start"]]

    def step(self, state: int, action: str) -> Step:
        maze = tables(self.layout)
        number = number_of(action)
        after = int(maze.following[state, number])
        solved = bool(maze.solves[state, number])
        legal = action.strip() == ACTIONS[number].strip()
        return Step(after, maze.tags[after], float(solved), done=solved, legal=legal, solved=solved)

    def demonstrate(self, state: int, rng: random.Random) -> str:
        if rng.random() < self.clumsiness:
            return rng.choice(ACTIONS)
        return ACTIONS[tables(self.layout).expert[int(rng.random() < self.care), state]]


def number_of(action: str) -> int:
    """An action's place in `ACTIONS`. Any other text stands still."""
    action = action.strip() + "\n"
    return ACTIONS.index(action if action in ACTIONS else "still level\n")


PLAYING: small.Settings = small.SMALL | {
    "model.alphabet": "\n",
    "model.words": Maze.words,
    "model.image_size": PICTURE_SIZE,
    "model.scratch.vision_config.patch_size": 4,  # so a picture is four tokens
    "model.encoder": "frozen",
    "env.workers": 0,
    "env.max_turns": TURNS,
    "env.history": 0,
    "data.source.episodes": DEMONSTRATIONS,
    "rollout.max_new_tokens": 2,
    "rollout.stop": ("\n",),
    "eval.samples": 32,
}


def config(method: str, settings: small.Settings | None = None, env: type[Maze] = Maze) -> ConfigDict:
    """The config of a method in the maze with a key, unless the settings name another."""
    made = rljax.text_config(method, env=env, settings=PLAYING, method_settings={"online": {"steps": 10}})
    return rljax.config.override(made, settings or {})


CLONING: small.Settings = {
    "steps": 200,
    "model.encoder": "trained",
    "rollout.prompts": 8,
    "optimizer.learning_rate": 3e-3,
    "optimizer.schedule": "linear",
}


def clone(name: str, settings: small.Settings) -> Arm:
    """The run from which the arms in one maze start."""
    return Arm(name, config("sft", CLONING | settings))


FIGURE = "Fraction of episodes that reach the goal"
SUCCESS = "eval/pass@1"
