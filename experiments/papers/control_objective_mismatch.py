"""Objective Mismatch in Model-based Reinforcement Learning, arXiv:2002.04523."""

import dataclasses
import functools
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control import ActionSpec, ArraySpec, Descent, Seen, Spec, Transitions
from rljax.control.specs import ActionPart
from rljax.recipes.control.world_models import PETS
from rljax.types import Metrics

LENGTH = 40  # of an episode
POINTS = 4000
FURTHEST = np.array([12.0, 40.0, 12.0, 80.0])  # from the expert's states, that the data's may be
SPEC = Spec(ArraySpec((4,)), ActionSpec.of(ActionPart(-np.ones(1, np.float32), np.ones(1, np.float32))))
ADAM = Descent({"rate": 3e-3, "b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "clip_norm": 0.0})


def pay(obs: Any) -> Array:
    """From 0 to 1, for an upright pole in the middle."""
    return jnp.exp(-((obs[..., 2] / 0.2) ** 2) - obs[..., 0] ** 2)


@jax.vmap
def moved(obs: Array, action: Array) -> Array:
    """A step of gymnax's cart-pole, with any force up to its own, and a longer time."""
    env, params = gymnax.make("CartPole-v1")
    key = jax.random.key(0)
    state = env.reset_env(key, params)[1].replace(x=obs[0], x_dot=obs[1], theta=obs[2], theta_dot=obs[3])
    return env.step_env(key, state, 1, params.replace(force_mag=10 * action[0], tau=0.05))[0]


def episodes(policy: Any, memory: Any, key: Array, count: int) -> Array:
    """The observations [LENGTH, count, 4] of `policy(obs, memory, key)`, which returns actions and its next memory."""

    def step(before: tuple[Array, Any], key: Array) -> tuple[tuple[Array, Any], Array]:
        obs, memory = before
        action, memory = policy(obs, memory, key)
        return (moved(obs, action), memory), obs

    start = jax.random.uniform(key, (count, 4), minval=-0.1, maxval=0.1)
    return jax.lax.scan(step, (start, memory), jax.random.split(key, LENGTH))[1]


def expert(obs: Array, memory: Any, key: Array) -> tuple[Array, Any]:
    return jnp.clip(obs @ jnp.array([[0.1], [0.25], [3.5], [0.9]]), -1, 1), memory


def scattered(good: Array, key: Array) -> Transitions:
    """Steps with random actions, from states at all distances from the `good` ones."""
    near_key, distance_key, offset_key, action_key = jax.random.split(key, 4)
    offsets = jax.random.uniform(distance_key, (POINTS, 1)) * jax.random.uniform(offset_key, (POINTS, 4), minval=-1)
    obs = jax.random.choice(near_key, good, (POINTS,)) + FURTHEST * offsets
    action = jax.random.uniform(action_key, (POINTS, 1), minval=-1)
    never = jnp.zeros(POINTS, bool)
    return Transitions(obs, action, jnp.zeros(POINTS), moved(obs, action), never, never, ~never, {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Balancing(PETS):
    def rewards(self, steps: Transitions) -> Array:
        return pay(steps.next_obs)


@jax.jit
def outcome(key: Array, sharpness: Array) -> dict[str, Array]:
    """Fits a model to steps that are drawn in proportion to `exp(-sharpness * distance)`, and plans with it."""
    networks = ConfigDict({"widths": (32, 32), "activation": "silu"})
    agent = Balancing(SPEC, networks, members=3, particles=3, lookahead=12, candidates=40, elites=4, iterations=3)
    expert_key, data_key, test_key, model_key, fit_key, play_key = jax.random.split(key, 6)
    good = episodes(expert, (), expert_key, 1)[:, 0]
    data = scattered(good, data_key)
    weights = jnp.exp(-sharpness * jnp.linalg.norm(jnp.asarray(data.obs)[:, None] - good, axis=-1).min(1))

    def update(model: Any, rows: Array) -> tuple[Any, Any]:
        return agent.dynamics.update(model, jax.tree.map(lambda array: array[rows], data), ADAM)

    batches = jax.random.choice(fit_key, POINTS, (1000, 3 * 64), p=weights / weights.sum())
    model, _ = jax.lax.scan(update, agent.dynamics.init(model_key), batches)

    def planning(obs: Array, memory: Any, key: Array) -> tuple[Any, Any]:
        seen = Seen(obs, jnp.zeros(len(obs), bool), jnp.zeros(len(obs)), jnp.zeros(()))
        return agent.act({"dynamics": model}, memory, seen, key, False)[:2]

    return {
        "return": pay(episodes(planning, agent.first_memory(16), play_key, 16)).sum(0).mean(),
        "log_likelihood": agent.dynamics.log_likelihood(model, scattered(good, test_key)).mean(),
        "expert_return": pay(good).sum(),
    }


def measure(trial: Trial, *, sharpness: float) -> Metrics:
    return {name: float(value) for name, value in outcome(jax.random.key(trial.seed), sharpness).items()}


CLAIM = Claim(
    paper="MBRL objective mismatch",
    statement=(
        "The maximum-likelihood model is not the best to plan with: weighting the data by their distance to an "
        "expert's episode gives a higher return."
    ),
    task=(
        "Balance a cart-pole with PETS, whose model learns from 4,000 steps scattered widely around the upright "
        "position."
    ),
    arms=[
        Arm("Weighted", measure=functools.partial(measure, sharpness=1.0)),
        Arm("Likelihood", measure=functools.partial(measure, sharpness=0.0)),
    ],
    figure="Return, out of 40",
    metric="return",
    rule=Beats(2.0),
    versions=2,
    shows=["log_likelihood"],
    note=(
        "The expert is a linear controller, and the planner knows the reward. Both arms use one learning rate, with no "
        "search. The weights set how often a step is sampled, whereas the paper's multiply its loss. The "
        "log-likelihood is measured on new data with the same scatter. With a quarter of the scatter, both arms "
        "balance the pole."
    ),
)
