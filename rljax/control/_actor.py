"""Control agents acting in their environments. On gymnax this is traced into a scan; on Gymnasium it is a loop."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rljax import mesh as meshes
from rljax.control import _saved_states
from rljax.control._frames import FrameStack
from rljax.control._host_calls import HostCalls
from rljax.control._scales import Scales
from rljax.control.agent import Agent, AgentState, Seen, layers_of
from rljax.control.net import Report
from rljax.control.replay import Replay
from rljax.control.restarts import Progress, Restarting
from rljax.control.rows import where_rows
from rljax.control.simulators.protocol import HostSimulator, Outcome, PureSimulator, Simulator
from rljax.errors import require
from rljax.types import Transitions, Tree

STARTING, RESETTING, TRAINING, EVALUATING = range(4)  # the streams of random numbers
_RESTARTING = 2**30  # is folded into the key of `act`, and no split of that key reaches it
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


TurnKeys = tuple[Any, Any]  # key data [T, agents, 2] to act with, and [T, agents, E, 2] for a pure simulator, or None


class Actor:
    """Plays `envs` environments for each agent. Every `keys` is [agents].

    With `restarts`, as in training, any `Restarting` wrappers choose where episodes begin. With `records`, the extras
    of each step have the state in which it was taken, if the simulator is pure.
    """

    def __init__(
        self,
        agent: Agent,
        simulator: Simulator,
        frames: FrameStack,
        envs: int,
        explore: bool,
        *,
        restarts: bool = False,
        records: bool = False,
    ):
        self.agent = agent
        self.simulator = simulator
        self.frames = frames
        self.envs = envs
        self.explore = explore
        self._restarts = restarts
        self._records = records
        self._act = jax.jit(jax.vmap(self._act_alone, (0, 0, 0, 0, 0, 0, None)))
        self._host_calls = HostCalls(self._act)
        self._start = jax.jit(self.start) if simulator.pure else self.start
        self._play = jax.jit(self.play, static_argnames="length") if simulator.pure else self.play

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
        return self.play_turns(agents, position, self.turn_keys(keys, length), env_steps)

    def turn_keys(self, keys: Array, length: int) -> TurnKeys:
        """The keys of `length` steps. Making all at once is far faster than step by step."""
        return _turn_keys(keys, length, self.envs if self.simulator.pure else 0)

    def play_turns(
        self, agents: Agents, position: Position, keys: TurnKeys, env_steps: ArrayLike, data: Replay | None = None
    ) -> tuple[Position, Transitions]:
        """`play`, with the keys of its steps made ahead. Restarts may be from the recorded episodes `data`."""
        if self.simulator.pure:
            position, steps = self._scan(agents, position, keys, env_steps, data)
        else:
            position, steps = self._loop(agents, position, keys, env_steps)
        return position, jax.tree.map(lambda array: array.swapaxes(0, 1), steps)

    def _scan(
        self, agents: Agents, position: Position, keys: TurnKeys, env_steps: ArrayLike, data: Replay | None
    ) -> tuple[Position, Transitions]:
        simulator = cast(PureSimulator, self.simulator)

        def turn(before: Position, turn_keys: TurnKeys) -> tuple[Position, Transitions]:
            agent_keys, env_keys = turn_keys
            action, memory, extras = self._act(
                agents, before.memory, before.obs, before.first, before.reward, agent_keys, env_steps
            )
            env, frame, outcome = simulator.step(before.env, env_keys, action)
            total = before.total * ~before.first + outcome.reward
            length = before.length * ~before.first + 1
            extras = extras | {"first": before.first, "total": total, "length": length}
            if self._records:
                extras |= _saved_states.to_record(before.env)
            step = _transitions(before.obs, action, self.frames.push(before.obs, outcome.next_obs), outcome, extras)
            first = step.ended | ~step.valid
            obs = self.frames.restart(step.next_obs, frame, first)
            after = Position(env, memory, obs, first, outcome.reward, total, length)
            if self._restarts:
                after = self._restarted(agents, after, agent_keys, env_steps, data)
                step = step._replace(truncated=step.truncated | (after.first & ~first))
            return after, step

        return jax.lax.scan(turn, position, keys)

    def _restarted(
        self, agents: Agents, position: Position, key_data: Array, env_steps: ArrayLike, data: Replay | None
    ) -> Position:
        """The position after each `Restarting` wrapper, from the innermost out, has begun the episodes it chooses."""
        layers = []
        state = agents.agent
        for layer in layers_of(self.agent)[:-1]:
            if isinstance(layer, Restarting):
                layers.append((layer, state))
            state = state["inner"]
        for number, (layer, state) in enumerate(reversed(layers)):
            keys = folded(jax.random.wrap_key_data(key_data), _RESTARTING + number)
            progress = Progress(position.first, position.length, jnp.asarray(env_steps))
            axes: Any = Progress(0, 0, None)  # type: ignore[arg-type]
            restart = jax.vmap(layer.restart, (0, None, axes, 0))(state, data, progress, keys)
            # Other shapes might broadcast, and so mix up the frames, the copies or the seeds.
            wanted = _saved_states.shapes({"where": position.first, "obs": position.obs})
            given = _saved_states.shapes({"where": restart.where, "obs": restart.obs})
            require(given == wanted, f"{type(layer).__name__}.restart must give the shapes {wanted}, not {given}.")
            env = _saved_states.in_structure_of(position.env, restart.state, self.simulator.name)
            env, obs = where_rows(restart.where, (env, restart.obs), (position.env, position.obs))
            position = position._replace(env=env, obs=obs, first=position.first | restart.where)
        return position

    def _loop(
        self, agents: Agents, position: Position, keys: TurnKeys, env_steps: ArrayLike
    ) -> tuple[Position, Transitions]:
        """What `_scan` does, on the host. Whatever the next action does not need is left until after the last."""
        simulator = cast(HostSimulator, self.simulator)
        frames = self.frames
        agent_keys = np.asarray(keys[0])
        _, memory, obs, first, reward, total, length = cast(Any, position)
        act = self._host_calls.given(agents, memory, obs, first, reward, agent_keys[0], env_steps)
        turns = []
        for key in agent_keys:
            action, memory, extras = act(memory, obs, first, reward, key, env_steps)
            turns.append((obs, first, action, extras))
            frame, first, reward = simulator.advance(action)
            obs = frames.restart(frames.push(obs, frame), frame, first)

        observations, firsts, actions, extras = jax.tree.map(lambda *arrays: np.array(arrays), *turns)
        outcome = simulator.outcomes()
        totals = []
        lengths = []
        for goes_on, step_reward in zip(~firsts, outcome.reward, strict=True):
            total = total * goes_on + step_reward
            length = length * goes_on + 1
            totals.append(total)
            lengths.append(length)
        extras |= {"first": firsts, "total": np.array(totals), "length": np.array(lengths)}
        next_obs = frames.push(observations, outcome.next_obs, axis=3)
        steps = _transitions(observations, actions, next_obs, outcome, extras)
        return Position(None, memory, obs, first, reward, total, length), steps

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
def _turn_keys(keys: Array, length: int, envs: int) -> TurnKeys:
    env_keys = _key_data(folded(keys, 1), (length, envs)) if envs else None
    return _key_data(folded(keys, 0), (length,)), env_keys


def _transitions(obs: Tree, action: Tree, next_obs: Tree, outcome: Outcome, extras: Report) -> Transitions:
    return Transitions(
        obs=obs,
        action=action,
        reward=outcome.reward,
        next_obs=next_obs,
        terminated=outcome.terminated,
        truncated=outcome.truncated,
        valid=outcome.valid,
        extras=extras,
        info=outcome.info,
    )


def stream_keys(seeds: ArrayLike, stream: int, step: ArrayLike) -> Array:
    """A key for each of the agents' `seeds`, for one stream of random numbers at one step."""
    return folded(folded(jax.vmap(jax.random.key)(seeds), stream), step)


@jax.jit
def folded(keys: Array, number: ArrayLike) -> Array:
    """Folds one number into each of the agents' keys."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)
