"""A Survey on Model-based Reinforcement Learning, arXiv:2206.09328."""

import functools
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.claims import Arm, Beats, Claim, Trial
from rljax.control import ActionSpec, ArraySpec, Descent, Report, Spec, Transitions, Tree
from rljax.control.dynamics import Dynamics, DynamicsState
from rljax.control.specs import ActionPart
from rljax.types import Metrics

LENGTH = 100  # of an episode
SEEN = 10  # the episodes that the model learns from
UNSEEN = 128  # those that it is tested on
SPEC = Spec(ArraySpec((3,)), ActionSpec.of(ActionPart(-np.ones(1, np.float32), np.ones(1, np.float32))))
DYNAMICS = Dynamics(SPEC, members=2, widths=(32, 32))
ADAM = Descent({"rate": 3e-3, "b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "clip_norm": 0.0})


def episode(key: Array) -> Transitions:
    """The steps [LENGTH] of random actions on Pendulum-v1."""
    env, params = gymnax.make("Pendulum-v1")
    start_key, action_key = jax.random.split(key)

    def step(before: tuple[Array, Tree], action: Array) -> tuple[tuple[Array, Tree], Transitions]:
        obs, state = before
        next_obs, state, reward, *_ = env.step_env(key, state, params.max_torque * action, params)
        never = jnp.array(False)
        return (next_obs, state), Transitions(obs, action, reward, next_obs, never, never, ~never, {})

    actions = jax.random.uniform(action_key, (LENGTH, 1), minval=-1)
    return jax.lax.scan(step, env.reset_env(start_key, params), actions)[1]


@jax.jit
def reward_error(key: Array, length: Array) -> Array:
    """Fits a model, and returns the mean error of its rewards in rollouts that branch off every `length` steps."""
    episodes_key, model_key, fit_key, step_key = jax.random.split(key, 4)
    episodes = jax.vmap(episode, out_axes=1)(jax.random.split(episodes_key, SEEN + UNSEEN))

    def update(model: DynamicsState, rows: Array) -> tuple[DynamicsState, Report]:
        return DYNAMICS.update(model, jax.tree.map(lambda array: array[jnp.divmod(rows, SEEN)], episodes), ADAM)

    batches = jax.random.randint(fit_key, (2000, 64), 0, LENGTH * SEEN)
    model, _ = jax.lax.scan(update, DYNAMICS.init(model_key), batches)

    def follow(obs: Array, time: Array) -> tuple[Any, Array]:
        real = jax.tree.map(lambda array: array[time, SEEN:], episodes)
        obs = jnp.where(time % length == 0, real.obs, obs)
        imagined = DYNAMICS.step(model, obs, real.action, step_key, noise=False)
        return imagined.next_obs, jnp.abs(imagined.reward - real.reward)

    return jax.lax.scan(follow, jnp.zeros((UNSEEN, 3)), jnp.arange(LENGTH))[1].mean()


def measure(trial: Trial, *, length: int) -> Metrics:
    error = float(reward_error(jax.random.key(trial.seed), length))
    return {"error": error, "digits": -np.log10(error)}


CLAIM = Claim(
    paper="Model-based RL survey",
    statement=(
        "A learned model's errors compound along a rollout, so short rollouts from real observations are more accurate "
        "than whole imagined episodes."
    ),
    task="Predict the rewards of new episodes of Pendulum-v1, with a model fitted to 1,000 random steps.",
    arms=[
        Arm("Rollouts of 5", measure=functools.partial(measure, length=5)),
        Arm("Whole episodes of 100", measure=functools.partial(measure, length=LENGTH)),
    ],
    figure="Minus the base-10 logarithm of a reward's mean error",
    metric="digits",
    rule=Beats(0.3),
    shows=["error"],
    note=(
        "The paper is a survey, with no experiment of its own. This measures the model error that it analyses; the "
        "claims of PETS and MBPO test sample efficiency. The margin is a factor of two in the error."
    ),
)
