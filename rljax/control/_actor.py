"""Control agents acting in their environments. On gymnax this is traced into a scan; on Gymnasium it is a loop."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rljax import mesh as meshes
from rljax.control import _info
from rljax.control._frames import FrameStack
from rljax.control._scales import Scales
from rljax.control.agent import Agent, AgentState, Seen
from rljax.control.net import Report
from rljax.control.simulators.protocol import Simulator
from rljax.errors import require
from rljax.types import Transitions, Tree

STARTING, RESETTING, TRAINING, EVALUATING = range(4)  # the streams of random numbers
_RESERVED_EXTRAS = ("first", "total", "length")


class Agents(NamedTuple):
    """All that acting needs of the agents of a run. Arrays have a leading axis over them."""

    agent: AgentState
    scales: Scales


class Position(NamedTuple):
    """Where each environment stands. Arrays are [agents, E, ...]."""

    env: Any  # the simulator's state
    memory: Tree  # the agent's
    obs: Tree  # to act on next, with its frames stacked, and not normalised
    first: Array  # whether `obs` begins an episode
    reward: Array  # of the last step
    total: Array  # the episode's return so far
    length: Array  # the episode's steps so far


class Actor:
    """Plays `envs` environments for each agent. Every `keys` is [agents]."""

    def __init__(self, agent: Agent, simulator: Simulator, frames: FrameStack, envs: int, explore: bool):
        self.agent = agent
        self.simulator = simulator
        self.frames = frames
        self.envs = envs
        self.explore = explore
        self._act = jax.jit(jax.vmap(self._act_alone, (0, 0, 0, 0, 0, 0, None)))
        self._start = self.compiled(self.start)
        self._play = self.compiled(self.play, static_argnames="length")

    def compiled(self, fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`fn` as one program, if the environment can be a part of one."""
        return jax.jit(fn, **options) if self.simulator.pure else fn

    def scan(self, fn: Callable[[Any, Any], tuple[Any, tuple[Any, Any]]], carry: Any, inputs: Any) -> tuple[Any, Any]:
        """`jax.lax.scan`, or the same as a loop on the host if the environment cannot be traced.

        Each output of `fn` is a pair: a pytree, and a dict made from `info`, whose names may change from call to call.
        """
        if self.simulator.pure:
            return jax.lax.scan(fn, carry, inputs)
        leaves, structure = jax.tree.flatten(jax.device_get(inputs))
        outputs = []
        infos = []
        for row in zip(*leaves, strict=True):
            carry, (output, info) = fn(carry, jax.tree.unflatten(structure, row))
            outputs.append(output)
            infos.append(info)
        return carry, (jax.tree.map(lambda *arrays: np.stack(arrays), *outputs), _info.stacked(infos))

    def reset_keys(self, keys: Array) -> Array:
        """The key data [agents, E, 2] with which `start` resets the environments."""
        return _key_data(keys, (1, self.envs))[0]

    def start(self, keys: Array) -> Position:
        """Begins an episode in every environment."""
        env, frame = self.simulator.reset(self.reset_keys(keys))
        memory = jax.vmap(lambda _: self.agent.first_memory(self.envs))(keys)
        zeros: Any = np.zeros((len(keys), self.envs), np.float32)
        return Position(env, memory, self.frames.start(frame), zeros == 0, zeros, zeros, zeros.astype(np.int32))

    def play(
        self, agents: Agents, position: Position, keys: Array, env_steps: ArrayLike, length: int
    ) -> tuple[Position, Transitions]:
        """Takes `length` steps. Returns the new position, and transitions [agents, length, E], not normalised."""

        def turn(before: Position, turn_keys: tuple[Array, Array]) -> tuple[Position, tuple[Transitions, Any]]:
            agent_keys, env_keys = turn_keys
            action, memory, extras = self._act(
                agents, before.memory, before.obs, before.first, before.reward, agent_keys, env_steps
            )
            env, outcome = self.simulator.step(before.env, env_keys, action)
            total = before.total * ~before.first + outcome.reward
            episode_length = before.length * ~before.first + 1
            step = Transitions(
                obs=before.obs,
                action=action,
                reward=outcome.reward,
                next_obs=self.frames.push(before.obs, outcome.next_obs),
                terminated=outcome.terminated,
                truncated=outcome.truncated,
                valid=outcome.valid,
                extras=extras | {"first": before.first, "total": total, "length": episode_length},
            )
            first = step.ended | ~step.valid
            obs = self.frames.restart(step.next_obs, outcome.obs, first)
            return Position(env, memory, obs, first, outcome.reward, total, episode_length), (step, outcome.info)

        position, (steps, info) = self.scan(turn, position, _turn_keys(keys, length, self.envs))
        return position, jax.tree.map(lambda array: array.swapaxes(0, 1), steps._replace(info=info))

    def first_episodes(
        self,
        agents: Agents,
        keys: Array,
        env_steps: int,
        max_steps: int,
        chunk: int = 50,
        watch: Callable[[Position], None] | None = None,
    ) -> Iterator[Transitions]:
        """Plays until each environment has ended one episode, since waiting for a total would favour short ones.

        Yields `chunk` steps at a time, on the host, which are `valid` only within those episodes. `watch` gets the
        position before each chunk.
        """
        position = self._start(keys)
        has_ended = np.zeros((len(keys), 1, self.envs), bool)
        for played in range(0, max_steps, chunk):
            if watch:
                watch(position)
            position, steps = self._play(agents, position, folded(keys, played + 1), np.float32(env_steps), chunk)
            steps = meshes.fetch(steps)
            in_first_episode = (steps.ended.cumsum(1) == steps.ended) & ~has_ended
            in_time = np.arange(chunk)[:, None] < max_steps - played
            yield steps._replace(valid=in_first_episode & in_time)
            has_ended |= steps.ended.any(1, keepdims=True)
            if has_ended.all():
                return

    def _act_alone(
        self, one: Agents, memory: Tree, obs: Tree, first: Array, reward: Array, key_data: Array, env_steps: Array
    ) -> tuple[Tree, Tree, Report]:
        seen = Seen(one.scales.of_obs(obs), first, reward, env_steps)
        key = jax.random.wrap_key_data(key_data)
        action, memory, extras = self.agent.act(one.agent, memory, seen, key, self.explore)
        for name in _RESERVED_EXTRAS:
            require(name not in extras, f"An agent's act may not call an extra {name!r}: every transition has that.")
        return action, memory, extras


@functools.partial(jax.jit, static_argnums=1)
def _key_data(keys: Array, shape: tuple[int, ...]) -> Array:
    """Splits each agent's key, into key data [shape[0], agents, *shape[1:], 2]."""
    return jax.random.key_data(jax.vmap(lambda key: jax.random.split(key, shape), out_axes=1)(keys))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _turn_keys(keys: Array, length: int, envs: int) -> tuple[Array, Array]:
    """Each turn's keys for the agents and for the environments. Making all at once is far faster than turn by turn."""
    return _key_data(folded(keys, 0), (length,)), _key_data(folded(keys, 1), (length, envs))


def stream_keys(seeds: ArrayLike, stream: int, step: ArrayLike) -> Array:
    """A key for each of the agents' `seeds`, for one stream of random numbers at one step."""
    return folded(folded(jax.vmap(jax.random.key)(seeds), stream), step)


@jax.jit
def folded(keys: Array, number: ArrayLike) -> Array:
    """Folds one number into each of the agents' keys."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)
