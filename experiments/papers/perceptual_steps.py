"""Unsupervised Perceptual Rewards for Imitation Learning, arXiv:1612.06699."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control import Transitions, vision_rewards
from rljax.control.mazes import MazeState, PointMaze
from rljax.experiments.papers.tasks import control, pictured
from rljax.models import load_siglip
from rljax.types import Metrics

ARGS: dict[str, Any] = {"layout": "key_door", "max_steps": 40, "continuing": True}
DEMONSTRATIONS = 10
FRAMES = 32  # of each, which leaves a few at the goal
STEPS = 3  # fetch the key, go through the door, and be at the goal
SHORTEST = 6  # frames of a step. With 2, the least varied step is one in which the point has not left its cell.

# What a frame shows: whether the key is held, and the point's column and row. Without the key it is left of the wall.
WITHOUT_KEY = [(0, x, y) for x in range(2) for y in range(5)]
WITH_KEY = [(1, x, y) for x in range(5) for y in range(5) if x != 2 or y == 2]
VIEWS = np.array(WITHOUT_KEY + WITH_KEY)


def view_of(state: MazeState) -> Array:
    """The place in `VIEWS` of states [...]."""
    shown = jnp.concatenate([state.has_key[..., None], jnp.floor(state.position)], -1)
    return jnp.abs(shown[..., None, :] - VIEWS).sum(-1).argmin(-1)


@jax.jit
def pictures() -> Array:
    maze = PointMaze(**ARGS)
    start = maze.reset(jax.random.key(0))
    return jax.vmap(lambda view: maze.picture(start._replace(has_key=view[0] > 0, position=view[1:] + 0.5), 224))(VIEWS)


def activations(smoke: bool) -> np.ndarray:
    """For each view, SigLIP's last layer, as means over 2 by 2 patches. A smoke run gets noise, and no download."""
    if smoke:
        return np.random.default_rng(0).normal(size=(len(VIEWS), 64))
    siglip = load_siglip(pictured.SIGLIP)
    encode = jax.jit(lambda encoder, pixels: encoder.patch_features(pixels[None]))
    all_pixels = siglip.processor(list(np.asarray(pictures())))["pixel_values"]
    patches = np.array([encode(siglip.image_encoder, np.float32(pixels)) for pixels in all_pixels])
    return patches.reshape(len(VIEWS), 7, 2, 7, 2, -1).mean((2, 4)).reshape(len(VIEWS), -1)


@jax.jit
@jax.vmap
def demonstrate(key: Array) -> tuple[Array, Array]:
    """The view and the true step of each frame [FRAMES], as the expert plays with a shaky hand."""
    maze = PointMaze(**ARGS)
    start_key, route_key, noise_key = jax.random.split(key, 3)
    route = jax.random.bernoulli(route_key)

    def advance(state: MazeState, noise: Array) -> tuple[MazeState, tuple[Array, Array]]:
        state = maze.step(state, maze.expert(state, route) + noise).state
        is_at_goal = (jnp.floor(state.position) == jnp.floor(state.goal)).all()
        return state, (view_of(state), state.has_key.astype(int) + is_at_goal)

    return jax.lax.scan(advance, maze.reset(start_key), 0.2 * jax.random.normal(noise_key, (FRAMES, 2)))[1]


def overlap(found: np.ndarray, true: np.ndarray) -> float:
    """The Jaccard index of each step's frames [videos, FRAMES], as a mean over steps."""
    return np.mean([((found == i) & (true == i)).sum() / ((found == i) | (true == i)).sum() for i in range(STEPS)])


def learn_steps(trial: Trial) -> Metrics:
    features = activations(trial.smoke)
    views, true = jax.device_get(demonstrate(jax.random.split(jax.random.key(trial.seed), DEMONSTRATIONS)))
    videos = features[views]
    steps = vision_rewards.fit_perceptual_steps(list(videos), STEPS, shortest=SHORTEST)
    pictured.save(trial, rewards=vision_rewards.perceptual_step_reward(features, steps))
    standardised = videos / videos.std((0, 1))
    found = np.array([vision_rewards.segment_video(video, STEPS, shortest=SHORTEST) for video in standardised])
    thirds = np.arange(FRAMES) * STEPS // FRAMES
    return {"overlap": overlap(found, true), "overlap of equal cuts": overlap(thirds, true)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepReward(pictured.Prepared):
    def reward(self, model: Any, steps: Transitions) -> Array:
        states = jax.vmap(jax.vmap(PointMaze(**ARGS).state_of))(jnp.asarray(steps.next_obs))
        return model["rewards"][view_of(states)]


SETTINGS = {
    "env.name": "point_maze",
    **{f"env.args.{name}": value for name, value in ARGS.items()},
    **control.rollout(rounds=12, envs=32, length=40),
    **control.agent(gamma=0.95, epochs=4, minibatches=4, entropy_coef=0.01),
}
FROM_STEPS = control.config("ppo", SETTINGS, wrappers={"reward": StepReward})

CLAIM = Claim(
    paper="Perceptual step rewards",
    statement=(
        "Sub-goals that are found in the pretrained features of a few demonstration videos give a reward that teaches "
        "a task that its sparse reward does not."
    ),
    task="`point_maze` with a key and then a door, from 10 videos of a script, without actions or labels.",
    arms=[
        Arm("Step rewards", FROM_STEPS, uses={pictured.FOLDER: pictured.preparing("Steps of the maze", learn_steps)}),
        Arm("The sparse reward", control.config("ppo", SETTINGS)),
    ],
    figure="Fraction of episodes that end at the goal",
    metric="eval/info/is_success/last",
    rule=Beats(0.2),
    versions=3,
    shows=["train/info/is_success/last", "eval/info/has_key/last"],
    note=(
        "SigLIP's activations stand in for Inception's, and PPO from scratch for PI2 from a guided start. A frame "
        "shows the point at the centre of its cell, so there are only 31 frames to embed. The discovered segments "
        "overlap the true ones by 0.99, against 0.77 for equal cuts. But the reward has a local maximum before the "
        "door, and its agent never reaches the goal. The sparse reward's agent does on two of three seeds."
    ),
)
