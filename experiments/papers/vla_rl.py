"""VLA-RL: Towards Masterful and General Robotic Manipulation with Scalable RL, arXiv:2505.18719."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jax import Array
from ml_collections import ConfigDict

import rljax
from rljax import envs, losses
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import point_maze
from rljax.learners import Rollout, Task
from rljax.types import Metrics, Rollouts

STARTS = point_maze.KEY_DOOR.count("S")
START = point_maze.clone("key maze clone", {})


@functools.cache
def progress() -> np.ndarray:
    """A model's score [S, S] for a move from one state's picture to another's.

    It is a ridge regression on the change in the pixels. It learns from the clone's successful demonstrations, each cut
    where the key is picked up. A move that ends a segment has the label 1, and any other has 0.
    """
    env = point_maze.Maze()
    maze = point_maze.tables(env.layout)
    pixels = maze.pictures.reshape(len(maze.pictures), -1) / 255
    changes = []
    labels = []
    for row in envs.rows("train", "episodes", env, point_maze.TURNS, episodes=point_maze.DEMONSTRATIONS):
        if row["finished"]:
            visited = [maze.tags.index(tag) for tag in row["observations"]]
            ends_a_segment = np.diff(maze.has_key[visited])
            ends_a_segment[-1] = True
            changes.append(np.diff(pixels[visited], axis=0))
            labels.append(ends_a_segment)
    inputs = np.concatenate(changes)
    weights = np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T @ np.concatenate(labels))
    levels = pixels @ weights
    return levels - levels[:, None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithProgress(point_maze.Maze):
    """Each move also earns the model's score."""

    def step(self, state: int, action: str) -> envs.Step:
        step = super().step(state, action)
        assert isinstance(step.state, int)
        return step._replace(reward=step.reward + progress()[state, step.state])


def by_curriculum(
    rollout: Rollout,
    tasks: list[Task],
    next_tasks: Callable[[int], list[Task]],
    memory: dict[str, np.ndarray],
    rng: np.random.Generator,
    *,
    temperature: float = 0.5,
) -> Rollouts:
    """Draws each start with a chance in proportion to `exp(-|its latest rate of success - 0.5| / temperature)`."""
    rates = memory.get("rates", np.full(STARTS, 0.5)).copy()
    candidates = next_tasks(STARTS)
    chances = np.exp(-np.abs(rates[[task.id for task in candidates]] - 0.5) / temperature)
    drawn = [candidates[i] for i in rng.choice(STARTS, len(tasks), p=chances / chances.sum())]
    batch = rollout(drawn)
    rates[[task.id for task in drawn]] = batch.correct.mean(1)
    memory["rates"] = rates
    return batch


def after_warmup(raw_advantages: Array, step: Array, *, steps: int = 0) -> Array:
    """For the first `steps`, only the critic learns."""
    return raw_advantages * (step > steps)


def ppo(env: type[point_maze.Maze]) -> ConfigDict:
    """The authors' PPO: over turns, with a separate critic at ten times the rate, and no penalty or whitening."""
    settings = {
        "steps": 32,
        "rollout.prompts": 16,
        "optimizer.schedule": "linear",
        "recipe.derive.token_rewards,kl_coef.beta": 0.0,
        "recipe.derive.raw_advantages,returns.gamma": 0.99,
        "recipe.critic.separate": True,
        "recipe.critic.rate_scale": 10.0,
        "recipe.losses.value.coef": 1.0,
        "recipe.losses.value.clip": 0.2,
    }
    config = point_maze.config("turn_ppo", settings, env)
    config.recipe.derive.advantages = rljax.bind(after_warmup)
    config.recipe.losses.policy = rljax.term(losses.turn_clip, weights=losses.turn_mean, rowwise=True)
    return config


def untrained(trial: Trial) -> Metrics:
    """The clone's own score."""
    config = point_maze.config("grpo", {"seed": trial.seed, "init_from": trial.paths["start"], "steps": 0})
    with rljax.Run(config, trial.folder) as run:
        return {f"eval/{name}": value for name, value in run.evaluate().items()}


FULL = ppo(WithProgress)
FULL.recipe.collect = rljax.bind(by_curriculum)
FULL.recipe.derive.advantages.steps = 3
VLA_RL = Arm("VLA-RL", FULL, uses={"init_from": START})

CLAIM = Claim(
    paper="VLA-RL",
    statement="PPO with a learned progress reward improves a cloned policy that outputs action tokens.",
    task=(
        "`point_maze` from images: twelve moves to fetch a key and reach the goal, which the cloned policy seldom "
        "manages."
    ),
    arms=[VLA_RL, Arm("The clone", uses={"start": START}, measure=untrained)],
    figure=point_maze.FIGURE,
    metric=point_maze.SUCCESS,
    rule=Beats(0.1),
    versions=4,
    note=(
        "A regression on pixels stands in for the vision model that scores progress, and picking up the key for "
        "closing the gripper. The authors' code has neither that reward's training nor the curriculum, so both follow "
        "descriptions of the paper. With half the batch and half the steps, the claim does not hold: only one of seeds "
        "0 to 2 solves the maze."
    ),
)
