"""What the shipped rewards share: where their networks' inputs come from, and how those are scaled."""

import math

import jax
from jax import Array
from ml_collections import ConfigDict

from rljax.control import Agent, Experience, LearnedReward, Replay, Replaying, Transitions, Tree
from rljax.control.agent import layers_of
from rljax.control.reward_learning import Moments
from rljax.errors import require

_LIMIT = 5.0  # standardised observations are clipped to this size


def check_inner(wrapper: LearnedReward, rollout: ConfigDict) -> None:
    """Refuses an agent from which `played` would get nothing, or whose own learned reward would be thrown away."""
    name = type(wrapper).__name__
    layers = layers_of(wrapper.inner)
    for layer in layers:
        require(
            wrapper.env_weight or not isinstance(layer, LearnedReward),
            f"With env_weight=0, {name} replaces the reward of {type(layer).__name__}, which is inside it. Name {name} "
            "first, or set its env_weight.",
        )
    method = layers[-1]
    require(method.online, f"{name} learns from the agent's own play, and {type(method).__name__} is offline.")
    # A round of one step may only have reset an environment.
    require(
        isinstance(method, Replaying) or rollout.length > 1,
        f"Without a replay buffer, {name} needs a rollout.length of at least 2.",
    )


def played(agent: Agent, experience: Experience) -> Replay:
    """The agent's own transitions, to draw from: its replay buffer, or else this round's."""
    if experience.replay is not None:
        return experience.replay
    fresh = experience.raw_fresh
    assert fresh is not None
    length, envs = fresh.valid.shape
    return Replay.empty(agent.spec, envs, length, info_keys=tuple(fresh.info)).adding(fresh)


def round_size(experience: Experience) -> int:
    """How many environment steps a round has."""
    assert experience.raw_fresh is not None
    return experience.raw_fresh.valid.size


def update_keys(experience: Experience, key: Array, batch: int, epochs: int) -> Array:
    """A key for each update of a round: `epochs` times as many as would draw the round's number of transitions."""
    return jax.random.split(key, epochs * math.ceil(round_size(experience) / batch))


def first_moments(obs: Tree) -> Tree:
    """The moments of each array of an observation, before any has been seen. `obs` is a batch, for its shapes."""
    return jax.tree.map(lambda array: Moments.first(array.shape[1:]), obs)


def with_observations(moments: Tree, obs: Tree, valid: Array) -> Tree:
    """Takes the `valid` ones of observations with two leading axes into their moments."""
    return jax.tree.map(lambda array, each: each.adding(array, valid), obs, moments)


def standardised(obs: Tree, moments: Tree) -> Tree:
    """Observations with a mean of 0 and a deviation of 1, clipped."""
    return jax.tree.map(lambda array, each: each.standardised(array, _LIMIT), obs, moments)


def inputs_of(agent: Agent, steps: Transitions, moments: Tree) -> tuple[Tree, Array]:
    """The standardised observations and the action vectors, for a network of both."""
    return standardised(steps.obs, moments), agent.spec.action.as_vector(steps.action)
