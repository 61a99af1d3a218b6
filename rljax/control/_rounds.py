"""The work of one step: rounds in which every agent acts, and then learns.

On gymnax a whole step is one compiled program. Otherwise the rounds are a loop on the host, around compiled acting
and learning. Agent `i` gets the random numbers that a run with `seed + i` would give it alone.
"""

import dataclasses
import functools
import logging
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from rljax import advantages
from rljax import mesh as meshes
from rljax.config import Stage
from rljax.control import _info
from rljax.control._actor import RESETTING, STARTING, TRAINING, Actor, Agents, Position, TurnKeys, stream_keys
from rljax.control._assets import Conventions
from rljax.control._overlap import Learning
from rljax.control._scales import Scales
from rljax.control._step_metrics import Reports, counts_of, metrics_of
from rljax.control.agent import AgentState, Replaying, Seen, first_learning_round, info_keys_of, layers_of
from rljax.control.keys import spare_key
from rljax.control.learned_reward import with_learned_rewards
from rljax.control.net import Descent, Report, map_nets
from rljax.control.replay import Experience, Replay
from rljax.errors import require, unknown
from rljax.optimizers import Optimizer
from rljax.types import Metrics, Transitions, Tree

log = logging.getLogger("rljax")

_SEED_AXIS = "data"  # of the mesh, that seeds are split over
_ENV_AXES = ("fsdp", "tp")  # that one seed's environments and batches are split over


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceState:
    """The part of a run's state that lives on the devices. Its fields' names are the paths in a checkpoint.

    Attributes:
      agent: [seeds, ...], what each agent has learned.
      scales: [seeds, ...], their normalisation.
      replay: [seeds, E, ...], the buffers of `Replaying` agents.
      discounted: [seeds, E], the running sums by which rewards are normalised. None offline.
      envs: [seeds, E, ...], where gymnax's environments stand. Gymnasium's are here only during a step.
    """

    agent: AgentState
    scales: Scales
    replay: Replay | None = None
    discounted: Array | None = None
    envs: Position | None = None

    @property
    def agents(self) -> Agents:
        return Agents(self.agent, self.scales)


class Datasets(NamedTuple):
    """The recorded episodes, which all seeds share."""

    data: Replay | None
    expert: Replay | None


class _Round(NamedTuple):
    """What one agent's learning gets from a round of acting."""

    fresh: Transitions | None
    memory: Tree  # as the round began
    key_data: Array


class Rounds:
    """Makes the first `DeviceState` of all seeds, and takes it from step to step."""

    def __init__(self, config: ConfigDict, actor: Actor, mesh: Mesh, conventions: Conventions, fixed_obs_scale: bool):
        """With `fixed_obs_scale`, the moments of observations stay as another run has left them."""
        self.actor = actor
        self.agent = actor.agent
        self.method = layers_of(actor.agent)[-1]
        self.optimizer = Optimizer.of(config)
        self._config = config
        self._mesh = mesh
        self._conventions = conventions
        self._fixed_obs_scale = fixed_obs_scale
        self._info_keys = info_keys_of(actor.agent)
        self._unreported = set(self._info_keys if self.method.online else ())
        self._optimizer_settings = self.optimizer.arguments(1)
        # Both `layout` and `first_state` need these, which are slow to trace.
        self._traced_agent_state = jax.jit(self._first_agent_state)
        self._traced_state = jax.jit(self._first_state)
        self._compiled_rounds = jax.jit(self._all_rounds, donate_argnums=0)
        self._compiled_keys = jax.jit(self._keys_on_host)
        self._compiled_learning = jax.jit(self._all_learn, donate_argnums=0)

    def keys(self, stream: int, step: ArrayLike, seed: ArrayLike) -> Array:
        """A key for each agent."""
        return stream_keys(jnp.asarray(seed) + np.arange(self._config.seeds), stream, step)

    # The first state

    @functools.cached_property
    def layout(self) -> DeviceState:
        """The state's shapes, types and shardings."""

        def placed(arrays: Any, *axes: meshes.Axis) -> Any:
            # A program's results name no axis on one device. If a restored state did, it would be compiled for anew.
            if self._mesh.size == 1:
                axes = ()

            def place(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
                sharding = jax.NamedSharding(self._mesh, meshes.spec(self._mesh, like.shape, axes))
                return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)

            return jax.tree.map(place, arrays)

        shapes = jax.eval_shape(self._traced_state, 0, np.zeros(2, np.float32), None)
        by_seed = placed((shapes.agent, shapes.scales), _SEED_AXIS)
        by_env = placed((shapes.replay, shapes.discounted, shapes.envs), _SEED_AXIS, _ENV_AXES)
        return DeviceState(*by_seed, *by_env)

    def first_state(self, returns: np.ndarray, data: Replay | None) -> DeviceState:
        """`returns` [2] are the worst and the best of the recorded episodes in `data`, if there are any."""
        self._check_room()
        make = jax.jit(lambda *inputs: self._placed(self._traced_state(*inputs)))
        return make(self._config.seed, returns, data)

    def _check_room(self) -> None:
        rings = jax.tree.leaves(self.layout.replay)
        size = sum(math.prod(ring.sharding.shard_shape(ring.shape)) * ring.dtype.itemsize for ring in rings)
        room = meshes.whole_memory(self._mesh.local_devices[0])
        require(
            size < room / 2,
            f"The replay buffers would take {size / 1e9:.1f} GB of a device's {room / 1e9:.1f}. "
            "Lower recipe.agent.capacity.",
        )

    def _first_state(self, seed: Array, returns: Array, data: Replay | None) -> DeviceState:
        envs = self._config.rollout.envs

        def around(agent_state: AgentState) -> DeviceState:
            if data is not None:
                agent_state = self.agent.with_data(agent_state, data)
            has_buffer = isinstance(self.method, Replaying) and self.method.online
            replay = self._empty_replay(agent_state) if has_buffer else None
            discounted = jnp.zeros(envs) if self.method.online else None
            return DeviceState(agent_state, self._first_scales(returns, data), replay, discounted)

        # One seed at a time: on a CPU, the batched QR of orthogonal weights can deadlock XLA's threads.
        agent_states = jax.lax.map(lambda key: self._traced_agent_state(key, returns), self.keys(STARTING, 0, seed))
        state = jax.vmap(around, axis_size=self._config.seeds)(agent_states)
        if self.method.online and self.actor.simulator.pure:
            state = dataclasses.replace(state, envs=self.actor.start(self.keys(RESETTING, 0, seed)))
        return state

    def _first_agent_state(self, key: Array, returns: Array) -> AgentState:
        state = self.agent.init(key, returns)
        transformation = self.optimizer.transformation
        if transformation is None:
            return state
        return map_nets(lambda net: net.with_optimizer(transformation), state)

    def _first_scales(self, returns: Array, data: Replay | None) -> Scales:
        scales = Scales.first(self.agent.spec, self._config.normalize, self._conventions.pixels)
        if data is None or self.method.online:
            return scales
        if scales.returns is not None:  # IQL's scale: the returns of the data span 1,000
            worst, best = returns
            deviation = jnp.where(best > worst, (best - worst) / 1000, 1.0)
            scales = dataclasses.replace(scales, returns=scales.returns._replace(variance=deviation**2))
        return scales.with_obs(data.steps)

    def _empty_replay(self, agent_state: AgentState) -> Replay:
        assert isinstance(self.method, Replaying)
        envs = self._config.rollout.envs

        def extras_of_acting() -> Report:
            obs = jax.tree.map(lambda array: array.repeat(envs, 0), self.agent.obs)
            seen = Seen(obs, jnp.ones(envs, bool), jnp.zeros(envs), jnp.zeros(()))
            return self.agent.act(agent_state, self.agent.first_memory(envs), seen, jax.random.key(0), True)[2]

        extras = jax.eval_shape(extras_of_acting) if self._conventions.keeps_extras else {}
        require(
            all(like.shape[:1] == (envs,) for like in jax.tree.leaves(extras)),
            "The replay buffer keeps the extras of an agent's act, so each needs a first axis over the environments.",
        )
        return Replay.empty(self.agent.spec, envs, self.method.capacity // envs, extras, self._info_keys)

    def _placed(self, state: DeviceState) -> DeviceState:
        """Gives a state the types and shardings that a restored one has, so that one program serves both.

        It also gets the layout's very modules. One that holds a lambda is unequal to the same module made again.
        """
        layout = self.layout if state.envs is not None else dataclasses.replace(self.layout, envs=None)
        likes, structure = jax.tree.flatten(layout)
        arrays = jax.tree.leaves(state)
        require(
            [jnp.shape(array) for array in arrays] == [like.shape for like in likes],
            "An agent's learn must return a state with the entries and shapes that its init gave.",
        )
        placed = [
            jax.lax.with_sharding_constraint(jnp.asarray(array, like.dtype), like.sharding)
            for array, like in zip(arrays, likes, strict=True)
        ]
        return jax.tree.unflatten(structure, placed)

    # A step

    def step(self, state: DeviceState, datasets: Datasets, step: int) -> tuple[DeviceState, Metrics]:
        """Runs the rounds of `step`, counted from 1. The arrays of `state` are overwritten."""
        rate = self.optimizer.rate(step)
        on_host = self.method.online and not self.actor.simulator.pure
        run = self._rounds_on_host if on_host else self._compiled_rounds
        state, outputs = run(state, datasets, self._config.seed, step, np.float32(rate))
        reports, info_tallies = meshes.fetch(outputs)
        metrics = metrics_of(reports) | _info.means(info_tallies) | {"learning_rate": rate}
        for name in sorted(self._unreported):
            if f"info/{name}" not in metrics:
                log.warning(f"The agent learns from info[{name!r}], which is NaN: no step has reported it so far.")
        self._unreported.clear()
        return state, metrics

    def _all_rounds(
        self, state: DeviceState, datasets: Datasets, seed: Any, step: Any, rate: Any
    ) -> tuple[DeviceState, tuple[Reports, dict[str, Any]]]:
        def one_round(state: DeviceState, inputs: tuple[Any, Any]) -> tuple[DeviceState, tuple[Reports, Any]]:
            number, (acting_keys, learning_keys) = inputs
            position = state.envs
            played = _Round(None, (), learning_keys)
            info_tallies: dict[str, Any] = {}
            if position is not None:
                keys = (self._turn_keys(acting_keys), learning_keys)
                position, played, info_tallies = self._act(state.agents, position, datasets, number, *keys)
            without_envs = dataclasses.replace(state, envs=None)
            state, reports = self._compiled_learning(without_envs, played, datasets, number, rate)
            return dataclasses.replace(state, envs=position), (reports, info_tallies)

        state, outputs = jax.lax.scan(one_round, state, (self._numbers(step), self._round_keys(seed, step)))
        return self._placed(state), outputs

    def _rounds_on_host(
        self, state: DeviceState, datasets: Datasets, seed: int, step: int, rate: Any
    ) -> tuple[DeviceState, tuple[Reports, dict[str, Any]]]:
        position = state.envs
        assert position is not None
        state = dataclasses.replace(state, envs=None)
        (turn_keys, _), learning_keys = jax.device_get(self._compiled_keys(seed, step))
        info_tallies = []

        def learn(state: DeviceState, played: _Round, number: Any) -> tuple[DeviceState, Reports]:
            return self._compiled_learning(state, played, datasets, number, rate)

        with Learning(learn, state, self._config.rollout.overlap, self._mesh) as learning:
            for place, number in enumerate(self._numbers(step)):
                keys = ((turn_keys[place], None), learning_keys[place])
                position, played, tallies = self._act(learning.agents, position, datasets, number, *keys)
                learning.begin(played, number)
                info_tallies.append(tallies)
            state, reports = learning.finish()
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *reports)
        return dataclasses.replace(state, envs=position), (stacked, _info.stacked(info_tallies))

    def _numbers(self, step: Any) -> Any:
        """The numbers of a step's rounds within the run, from 0."""
        rounds = self._config.rollout.rounds
        return (step - 1) * rounds + np.arange(rounds, dtype=np.int32)

    def _round_keys(self, seed: Any, step: Any) -> tuple[Array, Array]:
        """The key data [rounds, seeds, 2] for acting, and for learning."""
        split = jax.vmap(lambda key: jax.random.split(key, (self._config.rollout.rounds, 2)), out_axes=2)
        key_data = jax.random.key_data(split(self.keys(TRAINING, step, seed)))
        return key_data[:, 0], key_data[:, 1]

    def _turn_keys(self, acting_keys: Array) -> TurnKeys:
        return self.actor.turn_keys(jax.random.wrap_key_data(acting_keys), self._config.rollout.length)

    def _keys_on_host(self, seed: Any, step: Any) -> tuple[TurnKeys, Array]:
        acting_keys, learning_keys = self._round_keys(seed, step)
        return jax.vmap(self._turn_keys)(acting_keys), learning_keys

    def _act(
        self,
        agents: Agents,
        position: Position,
        datasets: Datasets,
        number: Any,
        turn_keys: TurnKeys,
        learning_keys: Any,
    ) -> tuple[Position, _Round, dict[str, Any]]:
        """Plays a round. Returns the next position, what learning gets, and the tallies of `info`."""
        env_steps = number.astype(np.float32) * (self.actor.envs * len(turn_keys[0]))
        after, fresh = self.actor.play_turns(agents, position, turn_keys, env_steps, datasets.data)
        return after, _Round(self._with_declared_info(fresh), position.memory, learning_keys), _info.tallies(fresh)

    def _with_declared_info(self, fresh: Transitions) -> Transitions:
        """Keeps only `Agent.info_keys`, so that learning is one program whatever a round happens to report."""
        for name in self._info_keys:
            if name not in fresh.info and self.actor.simulator.pure:  # its steps all report the same
                raise unknown(f"number in the info of {self.actor.simulator.name}", name, fresh.info)
        absent: Any = np.full(fresh.reward.shape, np.nan, np.float32)
        return fresh._replace(info={name: fresh.info.get(name, absent) for name in self._info_keys})

    def _all_learn(
        self, state: DeviceState, played: _Round, datasets: Datasets, number: Array, rate: Array
    ) -> tuple[DeviceState, Reports]:
        seeds_are_split = self._mesh.size > 1 and self._config.seeds % self._mesh.shape[_SEED_AXIS] == 0
        each_learns = jax.vmap(
            lambda state, played: self._one_learns(state, played, datasets, number, rate),
            spmd_axis_name=_SEED_AXIS if seeds_are_split else None,
        )
        state, reports = each_learns(state, played)
        return self._placed(state), reports

    def _one_learns(
        self, state: DeviceState, played: _Round, datasets: Datasets, number: Array, rate: Array
    ) -> tuple[DeviceState, Reports]:
        key = jax.random.wrap_key_data(played.key_data)
        scales = state.scales
        counts = {}
        fresh = None
        if played.fresh is not None:
            assert state.discounted is not None
            counts = counts_of(played.fresh)
            fresh = self.shaped(played.fresh)
            rewarded = with_learned_rewards(self.agent, state.agent, fresh, scales)
            scales, discounted = scales.with_rewards(rewarded, state.discounted, self.agent.gamma)
            # The agent learns on the scale of observations that the round began with. The new one is for the next.
            next_scales = scales if self._fixed_obs_scale else scales.with_obs(fresh)
            replay = state.replay
            if replay is not None:
                replay = self.agent.remember(state.agent, replay, fresh, spare_key(key))
            state = DeviceState(state.agent, next_scales, replay, discounted)
        experience = Experience(
            fresh=None if fresh is None else scales.of_transitions(fresh),
            memory=played.memory,
            replay=state.replay,
            data=datasets.data,
            expert=datasets.expert,
            round=number,
            optimizer=Descent({**self._optimizer_settings, "rate": rate}, self.optimizer.transformation),
            scales=scales,
            gamma=self.agent.gamma,
            shared=self._shared,
            raw_fresh=fresh,
            shaped=self.shaped,
        )
        agent_state, learning = self._learn_after_warmup(state.agent, experience, key)
        return dataclasses.replace(state, agent=agent_state), Reports(counts, learning)

    def _learn_after_warmup(self, state: AgentState, experience: Experience, key: Array) -> tuple[AgentState, Report]:
        @jax.jit  # so that it is traced once
        def learn(state: AgentState) -> tuple[AgentState, Report]:
            state, report = self.agent.learn(state, experience, key)
            means = {name: jnp.mean(values, dtype=jnp.float32) for name, values in report.items()}
            return state, means | {"learned": jnp.ones(())}

        def wait(state: AgentState) -> tuple[AgentState, Report]:
            _, report = learn.eval_shape(state)
            return state, jax.tree.map(jnp.zeros_like, report)

        rollout = self._config.rollout
        first_round = first_learning_round(self.agent, rollout.envs * rollout.length)
        if first_round == 0 or not self.method.online:
            return learn(state)
        return jax.lax.cond(experience.round >= first_round, learn, wait, state)

    def _shared(self, arrays: Any, axis: int) -> Any:
        """Implements `Sharing`."""
        if self._mesh.size == self._mesh.shape[_SEED_AXIS]:
            return arrays

        def split(array: Array) -> Array:
            spec = meshes.spec(self._mesh, array.shape, (*[None] * axis, _ENV_AXES))
            return jax.lax.with_sharding_constraint(array, jax.NamedSharding(self._mesh, spec))

        return jax.tree.map(split, arrays)

    def shaped(self, steps: Transitions) -> Transitions:
        """Adds the shaping of `env.potential`, if there is one, to the rewards of transitions with two leading axes."""
        if not self._config.env.potential:
            return steps
        potential = Stage.of(self._config.env.potential)

        def potentials(obs: Tree) -> Array:
            return jax.vmap(jax.vmap(lambda frame: potential({"obs": frame})))(self.actor.frames.newest(obs))

        reward = advantages.potential_shaping(
            steps.reward, potentials(steps.obs), potentials(steps.next_obs), steps.terminated, gamma=self.agent.gamma
        )
        return steps._replace(reward=reward)
