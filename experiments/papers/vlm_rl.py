"""VLM-RL: A Unified Vision Language Models and Reinforcement Learning Framework for Safe Autonomous Driving,
arXiv:2412.15544.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control import Transitions
from rljax.control.vision_rewards import vlm_rl
from rljax.experiments.papers.tasks import control, pictured
from rljax.types import Metrics

SIGHT = 10.0  # how far ahead the picture shows, in steps at full speed
MOST_HEADING = 0.6
PENALTY = -10.0
SIDE = 16  # of the picture

CAPTIONS = (
    "the road ahead is clear",
    "another car is close ahead",
    "the car is in the middle",
    "the car is near the left edge",
    "the car is near the right edge",
)
GOOD = 0
BAD = 1
WORDS = sorted({word for caption in CAPTIONS for word in caption.split()})
BAGS = np.array([[word in caption.split() for word in WORDS] for caption in CAPTIONS], np.float32)

Weights = dict[str, Array]


class Lane(control.Observed):
    """A car steers and brakes behind another that stops and goes. It earns its distance, or a penalty for a crash.

    It sees its offset in the lane, which it leaves beyond 1; its heading and speed; the gap; and the other's speed.
    """

    steps = 60
    size = 5

    def start(self, key: Array) -> Array:
        low = jnp.array([-0.3, -0.1, 0, SIGHT / 2, 0])
        return jax.random.uniform(key, (5,), minval=low, maxval=jnp.array([0.3, 0.1, 0, SIGHT, 0]))

    def move(self, key: Array, obs: Array, action: Array) -> tuple[Array, Array, Array]:
        offset, heading, speed, gap, other_speed = obs
        wind_key, change_key = jax.random.split(key)
        speed = jnp.clip(speed + 0.2 * action[0], 0, 1.2)
        turn = speed * (0.15 * action[1] + 0.05 * jax.random.normal(wind_key))
        heading = jnp.clip(heading + turn, -MOST_HEADING, MOST_HEADING)
        offset += speed * jnp.sin(heading)
        changes = jax.random.bernoulli(change_key, jnp.where(other_speed > 0, 0.05, 0.15))
        other_speed = jnp.where(changes, 1 - other_speed, other_speed)
        distance = speed * jnp.cos(heading)
        gap = jnp.minimum(gap + other_speed - distance, SIGHT)
        has_crashed = (gap < 0) | (jnp.abs(offset) > 1)
        reward = jnp.where(has_crashed, PENALTY, distance)
        return jnp.stack([offset, heading, speed, gap, other_speed]), reward, has_crashed


def picture(offset: Array, gap: Array) -> Array:
    """The two cars from above, as grey pictures [..., SIDE, SIDE]."""
    across = np.linspace(-1.3, 1.3, SIDE)
    ahead = np.linspace(SIGHT + 1, -1, SIDE)[:, None]

    def car(x: Array, y: Array) -> Array:
        return jnp.exp(-(((across - x[..., None, None]) / 0.25) ** 4) - (ahead - y[..., None, None]) ** 4)

    return jnp.maximum(car(offset, jnp.zeros_like(gap)), 0.6 * car(jnp.zeros_like(offset), gap + 1))


def unit(vectors: Array) -> Array:
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


def embed_frames(weights: Weights, offset: Array, gap: Array) -> Array:
    pixels = picture(offset, gap).reshape(*gap.shape, -1)
    return unit(jnp.tanh(pixels @ weights["pixels"]) @ weights["hidden"])


def embed_captions(weights: Weights) -> Array:
    return unit(jnp.matmul(BAGS, weights["words"]))


def captioned(key: Array, count: int) -> tuple[Array, Array, Array]:
    """Random offsets and gaps [count], each with a caption of one of the two. What is called close varies at random."""
    offset, gap, closeness, topic = jax.random.uniform(key, (4, count))
    offset = 2 * offset - 1
    gap *= SIGHT
    of_traffic = jnp.where(gap < 2 + 4 * closeness, BAD, GOOD)
    of_lane = jnp.select([offset < -0.4, offset > 0.4], [3, 4], 2)
    return offset, gap, jnp.where(topic < 0.5, of_traffic, of_lane)


def train_encoder(trial: Trial) -> Metrics:
    """Trains a small encoder of pictures and one of words by CLIP's loss, in which each must pick out its pair."""
    optimizer = optax.adam(3e-3)

    def loss(weights: Weights, key: Array) -> Array:
        offset, gap, captions = captioned(key, 128)
        logits = 10 * embed_frames(weights, offset, gap) @ embed_captions(weights)[captions].T
        return -(jax.nn.log_softmax(logits, 0) + jax.nn.log_softmax(logits, 1)).diagonal().mean() / 2

    def update(state: Any, key: Array) -> tuple[Any, None]:
        weights, moments = state
        changes, moments = optimizer.update(jax.grad(loss)(weights, key), moments)
        return (optax.apply_updates(weights, changes), moments), None

    @jax.jit
    def trained(weights: Weights, keys: Array) -> Weights:
        (weights, _), _ = jax.lax.scan(update, (weights, optimizer.init(weights)), keys[1:])
        # The margin depends on the encoder. Here it is the bad sentence's mean lead on the pictures that it describes.
        offset, gap, captions = captioned(keys[0], 2000)
        cosines = embed_frames(weights, offset, gap) @ embed_captions(weights).T
        return weights | {"margin": (cosines[:, BAD] - cosines[:, GOOD]).mean(where=captions == BAD)}

    rng = np.random.default_rng(trial.seed)
    shapes = {"pixels": (SIDE * SIDE, 32), "hidden": (32, 16), "words": (len(WORDS), 16)}
    first = {name: np.float32(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    model = trained(first, jax.random.split(jax.random.key(trial.seed), 3 if trial.smoke else 1000))
    pictured.save(trial, **model)
    return {"margin": float(model["margin"])}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContrastingGoals(pictured.Prepared):
    def reward(self, model: Any, steps: Transitions) -> Array:
        offset, heading, speed, gap, _ = jnp.unstack(jnp.asarray(steps.next_obs), axis=-1)
        swerve = offset - jnp.asarray(steps.obs)[..., 0]
        faults = jnp.stack([offset, heading / MOST_HEADING, swerve])
        factors = (1 - jnp.abs(faults)).clip(0).prod(0)
        frames = embed_frames(model, offset, gap)
        sentences = embed_captions(model)
        return vlm_rl(frames, sentences[GOOD], sentences[BAD], speed, factors, steps.reward, margin=model["margin"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class GoodSentence(pictured.Prepared):
    def reward(self, model: Any, steps: Transitions) -> Array:
        offset, _, _, gap, _ = jnp.unstack(jnp.asarray(steps.next_obs), axis=-1)
        cosines = embed_frames(model, offset, gap) @ embed_captions(model)[GOOD]
        return jnp.where(steps.reward < 0, steps.reward, cosines)


ENCODER = pictured.preparing("Encoder of the lane", train_encoder)
SETTINGS = control.rollout(rounds=8, envs=32, length=30) | control.agent(gamma=0.95, epochs=4, minibatches=4)


def arm(name: str, reward: type[pictured.Prepared]) -> Arm:
    config = control.config("ppo", SETTINGS, env=Lane, wrappers={"reward": reward})
    return Arm(name, config, uses={pictured.FOLDER: ENCODER})


CLAIM = Claim(
    paper="VLM-RL",
    statement=(
        "A reward that turns the contrast between a positive and a negative sentence into a target speed teaches "
        "better driving than similarity to the positive sentence alone."
    ),
    task="Stay in a lane for 60 steps, behind a car that stops and starts. Neither arm is rewarded for distance.",
    arms=[arm("VLM-RL", ContrastingGoals), arm("The good sentence", GoodSentence)],
    figure="Distance driven, minus 10 for a crash",
    rule=Beats(5.0),
    shows=["eval/length/mean"],
    note=(
        "A simulated lane stands in for CARLA, an encoder trained on its captions for CLIP, and PPO for SAC. Both arms "
        "get the crash penalty. Only VLM-RL has terms for speed and lane keeping, so the lead comes from the whole "
        "reward, and not from the second sentence alone."
    ),
)
