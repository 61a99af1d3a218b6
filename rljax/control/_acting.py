"""One time step of one trained agent, as a pure function. A loaded agent compiles it, and an export writes it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike

from rljax.control._restoring import Restored
from rljax.control.agent import Seen
from rljax.types import Tree

KEY = jax.ShapeDtypeStruct((2,), np.uint32)  # any two numbers, which are the data of a Threefry key
REWARD = jax.ShapeDtypeStruct((), np.float32)


class Carried(NamedTuple):
    """All that goes from one time step of an episode to the next."""

    first: Array  # [1] whether the next observation begins the episode
    frames: Tree  # [1, 1, count, ...] the last frames, if it stacks them
    memory: Tree  # [1, ...] the agent's own


@dataclasses.dataclass(frozen=True)
class Reads:
    """Which of its inputs, besides the observation, can change an agent's actions."""

    carried: bool
    reward: bool
    key: bool


class Acting:
    """Does for one environment what `Actor` does for many, with the weights as constants."""

    def __init__(self, restored: Restored, explore: bool):
        self.restored = restored
        self.explore = explore
        self._frame = jax.tree.map(lambda array: np.zeros((1, *array.shape), array.dtype), restored.encoder.spec)

    def start(self) -> Carried:
        """What an episode begins with."""
        frames = self.restored.frames
        stack = frames.start(jax.tree.map(lambda array: array[None], self._frame)) if frames.count > 1 else ()
        return Carried(jnp.ones(1, bool), stack, self.restored.agent.first_memory(1))

    def act(self, frame: Tree, carried: Carried, reward: ArrayLike, key: ArrayLike) -> tuple[Tree, Carried]:
        """From one encoded observation [1, ...] and the last reward to an action in the environment's units."""
        restored = self.restored
        frames = restored.frames
        state, scales = jax.tree.map(jnp.asarray, restored.arrays)
        frame = jax.tree.map(lambda array: array[None], frame)  # a stack has two leading axes
        stack = frames.restart(frames.push(carried.frames, frame), frame, carried.first[None])
        seen = Seen(
            obs=scales.of_obs(jax.tree.map(lambda array: array[0], stack)),
            first=carried.first,
            reward=jnp.where(carried.first, 0, reward),
            env_steps=jnp.float32(restored.env_steps),
        )
        typed_key = jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32")
        action, memory, _ = restored.agent.act(state, carried.memory, seen, typed_key, self.explore)
        in_units = restored.agent.spec.action.to_env(action)
        next_carried = Carried(jnp.zeros(1, bool), stack if frames.count > 1 else (), memory)
        return jax.tree.map(lambda array: array[0], in_units), next_carried

    @functools.cached_property
    def reads(self) -> Reads:
        """Follows `act`'s program back from its results, so that it holds for a user's own agent too."""
        inputs = (self._frame, jax.eval_shape(self.start), REWARD, KEY)
        program, (action, carried) = jax.make_jaxpr(self.act, return_shape=True)(*inputs)

        def read_for(of_next_step: bool) -> Reads:
            wanted = [True] * len(jax.tree.leaves(action)) + [of_next_step] * len(jax.tree.leaves(carried))
            _, used = dce_jaxpr(program.jaxpr, wanted)
            _, carried_used, reward_used, key_used = jax.tree.unflatten(jax.tree.structure(inputs), used)
            return Reads(any(jax.tree.leaves(carried_used)), reward_used, key_used)

        at_once = read_for(of_next_step=False)
        return read_for(of_next_step=True) if at_once.carried else at_once
