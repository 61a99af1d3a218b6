"""Control agents acting in their environments. On gymnax this is traced into a scan; on Gymnasium it is a loop."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from rljax import mesh as meshes
from rljax.control.agent import Agent, Seen
from rljax.control.simulators.simulators import Gymnasium, Gymnax
from rljax.types import State, Transitions


class Position(NamedTuple):
    """Where each environment stands. Arrays are [agents, E, ...]."""

    env: Any
    memory: Any
    obs: Any
    first: Any
    reward: Any  # of the last step
    total: Any  # the episode's return so far
    length: Any


class Actor:
    """`envs` environments for each agent. Keys are [agents], and `state` has the agents' "agent" and "scales"."""

    def __init__(self, agent: Agent, simulator: Gymnax | Gymnasium, envs: int, explore: bool):
        self.agent = agent
        self.simulator = simulator
        self.envs = envs
        self.explore = explore
        self._act = jax.jit(jax.vmap(self._act_alone, (0, 0, 0, 0, None)))
        self._start, self._play = self.compiled(self.start), self.compiled(self.play, static_argnums=4)

    def compiled(self, fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`fn` as one program, if the environment can be a part of one."""
        return jax.jit(fn, **options) if self.simulator.pure else fn

    def scan(self, fn: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any) -> tuple[Any, Any]:
        if self.simulator.pure:
            return jax.lax.scan(fn, carry, inputs)
        (leaves, structure) = jax.tree.flatten(jax.device_get(inputs))
        outputs = []
        for row in zip(*leaves, strict=True):
            carry, output = fn(carry, jax.tree.unflatten(structure, row))
            outputs.append(output)
        return carry, jax.tree.map(lambda *x: np.stack(x), *outputs)

    def start(self, keys: Array) -> Position:
        env, obs = self.simulator.reset(_key_data(keys, (1, self.envs))[0])
        memory = jax.vmap(lambda _: self.agent.first_memory(self.envs))(keys)
        zeros = np.zeros(obs.shape[:2], "f")
        return Position(env, memory, obs, zeros == 0, zeros, zeros, zeros.astype(np.int32))

    def resume(self, saved: Position, episodes: Any, keys: Array) -> tuple[Position, np.ndarray]:
        """Replays Gymnasium's `episodes`. Also gives the environments that had to begin another, as in `start`."""
        assert isinstance(self.simulator, Gymnasium)
        obs, restarted = self.simulator.replay(episodes, _key_data(keys, (1, self.envs))[0])
        return saved._replace(env=saved.env & ~restarted, obs=obs, first=saved.first | restarted), restarted

    def play(
        self, state: State, at: Position, keys: Array, env_steps: Any, length: int
    ) -> tuple[Position, Transitions]:
        """Raw transitions [agents, length, E]. `extras` has the "total" and the "length" of the episode so far."""
        own = {name: state[name] for name in ("agent", "scales")}

        def turn(at: Position, keys: tuple[Array, Array]) -> tuple[Position, Transitions]:
            action, memory, extras = self._act(own, at.memory, (at.obs, at.first, at.reward), keys[0], env_steps)
            env, (obs, next_obs, reward, terminated, truncated, valid) = self.simulator.step(at.env, keys[1], action)
            sums = {"total": at.total * ~at.first + reward, "length": at.length * ~at.first + 1}
            extras = extras | sums | {"first": at.first}
            step = Transitions(at.obs, action, reward, next_obs, terminated, truncated, valid, extras)
            return Position(env, memory, obs, step.ended | ~valid, reward, **sums), step

        at, steps = self.scan(turn, at, _turn_keys(keys, length, self.envs))
        return at, jax.tree.map(lambda x: x.swapaxes(0, 1), steps)

    def first_episodes(
        self, state: State, keys: Array, most: int, chunk: int = 50, watch: Callable[[Position], Any] = id
    ) -> Iterator[Transitions]:
        """Plays until each environment has ended one episode, since waiting for a total would favour short ones.

        Gives `chunk` steps at a time, which are `valid` within those episodes. `watch` gets the position before each.
        """
        at = self._start(keys)
        over = np.zeros((len(keys), 1, self.envs), bool)
        own = {name: state[name] for name in ("agent", "scales")}
        env_steps = np.float32(state["env_steps"])
        for done in range(0, most, chunk):
            watch(at)
            at, steps = self._play(own, at, folded(keys, done + 1), env_steps, chunk)
            steps = meshes.fetch(steps)
            within = (steps.ended.cumsum(1) == steps.ended) & (np.arange(chunk)[:, None] < most - done)
            yield steps._replace(valid=within & ~over)
            over |= steps.ended.any(1, keepdims=True)
            if over.all():
                return

    def _act_alone(self, own: State, memory: Any, seen: tuple[Array, ...], key: Array, env_steps: Array) -> Any:
        view = Seen(own["scales"].of_obs(seen[0]), seen[1], seen[2], env_steps)
        return self.agent.act(own["agent"], memory, view, jax.random.wrap_key_data(key), self.explore)


@functools.partial(jax.jit, static_argnums=1)
def _key_data(keys: Array, shape: tuple[int, ...]) -> Array:
    """[shape[0], agents, *shape[1:], 2]."""
    return jax.random.key_data(jax.vmap(lambda key: jax.random.split(key, shape), out_axes=1)(keys))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _turn_keys(keys: Array, length: int, envs: int) -> tuple[Array, Array]:
    """For the agents and for the environments. They are made all at once, which is far faster than turn by turn."""
    return _key_data(folded(keys, 0), (length,)), _key_data(folded(keys, 1), (length, envs))


@jax.jit
def folded(keys: Array, number: Any) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)
