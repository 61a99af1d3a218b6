"""The learner of control agents. A step is `rollout.rounds` rounds of acting and then learning, for `seeds` agents."""

import dataclasses
import functools
import logging
import math
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax import advantages
from rljax import mesh as meshes
from rljax.config import Stage, at_least
from rljax.control import _evaluator, _inheriting, _recordings, _spaces
from rljax.control._actor import Actor, folded
from rljax.control._scales import Moments, Scales
from rljax.control._under_way import UnderWay
from rljax.control.agent import Agent, Replaying, Report
from rljax.control.networks.small import ACTIVATIONS
from rljax.control.replay import Experience, Replay
from rljax.control.simulators.pixels import Pixels, holds_whole_bytes
from rljax.control.simulators.simulators import Gymnasium, simulator
from rljax.errors import require, unknown
from rljax.optimizers import Optimizer
from rljax.types import Batch, Memory, Metrics, SavedRun, State, Transitions

log = logging.getLogger("rljax")

EPISODES = "episodes"
BASE = "base"  # the runs that an agent may need
_STARTING, _RESETTING, _TRAINING, _EVALUATING = range(4)  # streams of random numbers
_SEEDS = "data"
_ENVS = ("fsdp", "tp")  # the axes of the mesh that they are split over
_BY_ENV = ("envs", "replay", "discounted")  # parts of the state that are [seeds, envs, ...]; the rest is [seeds, ...]
UNDER_WAY = "under_way"  # the part of the state that holds the episodes of Gymnasium's environments


class Control:
    """Implements `types.Learner`. Agent `i` gets the random numbers that a run with `seed + i` would give it alone.

    `earlier` is the run whose agents it takes up: to resume it, to evaluate it, or to start from it.
    """

    def __init__(self, config: ConfigDict, earlier: SavedRun | None = None):
        at_least(config, 1, "seeds", "rollout.envs", "rollout.length", "rollout.rounds", "eval.episodes")
        at_least(config, 1, "eval.max_steps")
        if config.model.activation not in ACTIVATIONS:
            raise unknown("model.activation", config.model.activation, ACTIVATIONS)
        require(all(type(x) is int and x > 0 for x in config.model.widths), "model.widths must be positive integers.")
        self.config = config
        self.optimizer = Optimizer.of(config)
        self.simulator = simulator(config.env, resumable=True)
        self.agent: Agent = Stage.of(config.recipe.agent)({"spec": self.simulator.spec, "model": config.model})
        self._check()
        self.earlier = earlier
        if earlier:
            self._check_same(earlier)
        count = jax.device_count()
        tp = config.mesh.tp or 1
        self.mesh = meshes.make(config.mesh.fsdp or max(count // tp // math.gcd(config.seeds, count // tp), 1), tp)
        self.arena = Actor(self.agent, self.simulator, config.rollout.envs, True)
        self.trials = _evaluator.Evaluator(self.agent, config)
        self.adam = self.optimizer.arguments(1)
        self.lent: dict[str, SavedRun] = {}
        self.under_way: UnderWay | None = None
        if self.agent.online and isinstance(self.simulator, Gymnasium):
            self.under_way = UnderWay(self.arena, self.simulator)
        self._rounds = self.arena.compiled(self._all_rounds, donate_argnums=0)
        self._learn = jax.jit(self._all_learn, donate_argnums=0)

    def _check(self) -> None:
        config = self.config
        agent = self.agent
        name = type(self.agent).__name__
        agent.check(config.rollout)
        kinds = ("continuous", "discrete")
        wanted = kinds[agent.discrete[0]]
        found = kinds[agent.spec.discrete]
        require(agent.spec.discrete in agent.discrete, f"{name} needs {wanted} actions; {config.env.name} has {found}.")
        reads = agent.needs_data or isinstance(agent, Replaying)
        require(reads or not config.data.path, f"data.path is set, but {name} does not learn from recorded episodes.")
        require(
            hasattr(agent, "expert_share") or not config.data.expert_path,
            f"data.expert_path is set, but {name} does not tell an expert's episodes from others.",
        )
        require(self.simulator.pure or jax.process_count() == 1, "Gymnasium's environments run in one process only.")

    def uses(self, name: str) -> bool:
        return name != EPISODES or not self.config.data.path

    def lend(self, name: str, source: SavedRun) -> None:
        self.lent[name] = source

    @functools.cached_property
    def recorded(self) -> tuple[list[Transitions], list[Transitions]]:
        """The episodes to learn from, and the expert's. An evaluation reads neither."""
        data = self.config.data
        spec = self.agent.spec
        path = data.path or (str(self.lent[EPISODES].path) if EPISODES in self.lent else "")
        require(path or not self.agent.needs_data, "This method learns from recorded episodes. Set data.path.")
        episodes = _recordings.read(path, spec) if path else []
        if episodes:
            returns = list(map(_recordings.total, episodes))
            steps = sum(len(x.reward) for x in episodes)
            spread = f"mean {np.mean(returns):.4g}, from {min(returns):.4g} to {max(returns):.4g}"
            log.info(f"{path} has {len(episodes)} episodes and {steps} steps. Their returns: {spread}.")
        best = math.ceil(getattr(self.agent, "expert_share", 0) * len(episodes))
        expert = _recordings.read(data.expert_path, spec) if data.expert_path else None
        return episodes, expert or sorted(episodes, key=_recordings.total, reverse=True)[:best]

    @functools.cached_property
    def data(self) -> list[Replay | None]:
        rings = [_recordings.joined(x) if x else None for x in self.recorded]
        return meshes.put([x and x._replace(steps=self._shaped(x.steps)) for x in rings], self.mesh)

    def fingerprint(self) -> str:
        return _recordings.fingerprint([episode for part in self.recorded for episode in part])

    def save_assets(self, folder: pathlib.Path) -> None:
        _spaces.save(folder, self.agent.spec, self.pixels)

    @property
    def pixels(self) -> Pixels:
        """Weights from another run go on reading observations on the scale that they were trained on."""
        source = self.earlier or self.lent.get(BASE)
        return _spaces.pixels_of(source) if source else Pixels.of(self.simulator.seen)

    def _check_same(self, earlier: SavedRun) -> None:
        """Refuses to take up that run's agents as other than they are."""
        _spaces.check_same(earlier, self.agent.spec, self.config.env.name)
        _inheriting.check_same(earlier, self.config)
        require(earlier.config["seeds"] == self.config.seeds, f"That run has seeds={earlier.config['seeds']}.")

    def keys(self, stream: int, step: Any, seed: Any) -> Array:
        return folded(folded(jax.vmap(jax.random.key)(seed + np.arange(self.config.seeds)), stream), step)

    def abstract_state(self) -> State:
        return self._layout | self._first_on_host()

    def _first_on_host(self) -> State:
        state: State = {"env_steps": 0, "frozen": {}}
        if self.under_way:
            state[UNDER_WAY] = Memory({})
        return state

    @functools.cached_property
    def _layout(self) -> State:
        def placed(axes: tuple[Any, ...], x: Any) -> jax.ShapeDtypeStruct:
            sharding = jax.NamedSharding(self.mesh, meshes.spec(self.mesh, x.shape, axes))
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        shapes = jax.eval_shape(self._first_state, 0, np.zeros(2, np.float32), None)
        axes = {name: (_SEEDS, _ENVS)[: 1 + (name in _BY_ENV)] for name in shapes}
        return {name: jax.tree.map(functools.partial(placed, axes[name]), x) for name, x in shapes.items()}

    def init(self, start: SavedRun | None = None) -> State:
        self._check_room()
        if BASE in self.lent:
            _spaces.check_same(self.lent[BASE], self.agent.spec, self.config.env.name)
        scaled = self.config.normalize.observations or self.pixels.divides_bytes
        if holds_whole_bytes(self.simulator.seen) and not scaled:
            log.info(
                f"The observations of {self.config.env.name} are bytes but not images, so they are not divided by 255. "
                "If they are large, as Atari's RAM is, set normalize.observations."
            )
        returns = [_recordings.total(x) for x in self.recorded[0]] or [0]
        first = jax.jit(lambda *inputs: self._placed(self._first_state(*inputs)))
        state = first(self.config.seed, np.array([min(returns), max(returns)], np.float32), self.data[0])
        if BASE in self.lent:
            state = _inheriting.with_base(state, self.lent[BASE], self.config)
        if start:
            state = _inheriting.with_weights(state, start, self.config, self.agent.not_inherited)
        return state | self._first_on_host()

    def _check_room(self) -> None:
        rings = jax.tree.leaves(self._layout.get("replay"))
        size = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in rings)
        room = meshes.whole_memory(self.mesh.local_devices[0])
        require(
            size < room / 2,
            f"The replay buffers would take {size / 1e9:.1f} GB of a device's {room / 1e9:.1f}. "
            "Lower recipe.agent.capacity.",
        )

    def _first_state(self, seed: Array, returns: Array, data: Replay | None) -> State:
        agent = self.agent
        wanted = self.config.normalize
        envs = self.config.rollout.envs

        def alone(own: State) -> State:
            obs = Moments.first(agent.spec.shape) if wanted.observations else None
            scales = Scales(obs, Moments.first() if wanted.rewards else None, self.pixels)
            if data and not agent.online:  # IQL's scale: the returns of the data span 1,000
                span = jnp.where(returns[1] > returns[0], (returns[1] - returns[0]) / 1000, 1.0)
                moments = scales.returns and scales.returns._replace(variance=span**2)
                scales = dataclasses.replace(scales, returns=moments).with_obs(data.steps)
            state: State = {"agent": own, "scales": scales}
            if isinstance(agent, Replaying):
                state["replay"] = Replay.empty(agent.spec, envs, agent.capacity // envs)
            return state | ({"discounted": jnp.zeros(envs)} if agent.online else {})

        # One seed at a time: on a CPU, the batched QR of orthogonal weights can deadlock XLA's threads.
        state = jax.vmap(alone)(jax.lax.map(lambda key: agent.init(key, returns), self.keys(_STARTING, 0, seed)))
        if agent.online and self.simulator.pure:
            state["envs"] = self.arena.start(self.keys(_RESETTING, 0, seed))
        return state

    def _placed(self, state: State) -> State:
        """With the types and shardings that a restored state has, so that one program serves both."""

        def place(x: Array, like: Any) -> Array:
            return jax.lax.with_sharding_constraint(jnp.asarray(x, like.dtype), like.sharding)

        return jax.tree.map(place, state, {name: self._layout[name] for name in state})

    def collect(self, state: State, step: int) -> tuple[State, Batch]:
        """Nothing: acting and learning take turns inside `update`."""
        return state, Batch(None, {}, [])

    def update(self, state: State, data: None, step: int) -> tuple[State, Metrics]:
        own = {name: state[name] for name in self._layout}
        if self.under_way:
            # Each round gives up its arrays to the next. `state` must outlast an error in a later one, to be saved.
            own = jax.device_put(own, may_alias=False)
            keys = self.keys(_RESETTING, step - 1, self.config.seed)
            own["envs"], restarted = self.under_way.take_up(state[UNDER_WAY], keys, step)
            if "replay" in own and restarted.any():
                own["replay"] = own["replay"].cut(restarted)
        own, reports = self._rounds(own, self.data, self.config.seed, step, np.float32(self.optimizer.rate(step)))
        if self.under_way:
            own[UNDER_WAY] = self.under_way.save(own.pop("envs"))
        metrics = _summed_up(meshes.fetch(reports)) | {"learning_rate": self.optimizer.rate(step)}
        env_steps = state["env_steps"] + round(metrics.get("env/steps", 0))
        return state | own | {"env_steps": env_steps}, metrics | {"env_steps": env_steps}

    def _all_rounds(self, state: State, data: Any, seed: Any, step: Any, rate: Any) -> tuple[State, Report]:
        rollout = self.config.rollout

        def one(state: State, inputs: tuple[Any, Any]) -> tuple[State, Report]:
            (number, key_data) = inputs
            state = dict(state)
            fresh = None
            memory = None
            moved = {}
            acting = jax.random.wrap_key_data(key_data[0])
            learning = key_data[1]
            if self.agent.online:
                memory = state["envs"].memory
                env_steps = number.astype(np.float32) * (rollout.envs * rollout.length)
                moved["envs"], fresh = self.arena.play(state, state.pop("envs"), acting, env_steps, rollout.length)
            state, report = self._learn(state, fresh, memory, data, learning, number, rate)
            return state | moved, report

        keys = jax.vmap(lambda key: jax.random.split(key, (rollout.rounds, 2)), out_axes=2)
        numbers = (step - 1) * rollout.rounds + np.arange(rollout.rounds, dtype=np.int32)
        inputs = numbers, jax.random.key_data(keys(self.keys(_TRAINING, step, seed)))
        state, reports = (self.arena.scan if self.agent.online else jax.lax.scan)(one, state, inputs)
        return self._placed(state) if self.simulator.pure else state, reports

    def _all_learn(self, state: State, *inputs: Any) -> tuple[State, Report]:
        split = _SEEDS if self.mesh.size > 1 and self.config.seeds % self.mesh.shape[_SEEDS] == 0 else None
        state, report = jax.vmap(self._one_learns, (0, 0, 0, None, 0, None, None), spmd_axis_name=split)(state, *inputs)
        return self._placed(state), report

    def _one_learns(
        self, state: State, fresh: Any, memory: Any, data: Any, key: Array, number: Array, rate: Array
    ) -> tuple[State, Report]:
        agent, state, scales, counts, rollout = self.agent, dict(state), state["scales"], {}, self.config.rollout
        if fresh:
            fresh, ended = self._shaped(fresh), fresh.ended & fresh.valid
            counts = {"steps": fresh.valid.sum(), "episodes": ended.sum(), "cut": (ended & ~fresh.terminated).sum()}
            counts |= {name: fresh.extras[name].sum(where=ended) for name in ("total", "length")}
            scales, state["discounted"] = scales.with_rewards(fresh, state["discounted"], agent.gamma)
            # The agent learns on the scale that it acted on. One that is built on another run keeps that run's.
            state["scales"] = scales if BASE in self.config.needs else scales.with_obs(fresh)
        if "replay" in state:
            state["replay"] = state["replay"].adding(fresh)
        sources = fresh and scales.of_transitions(fresh), memory, state.get("replay"), data[0], data[1]
        optimizer = self.adam | {"rate": rate}
        experience = Experience(*sources, number, optimizer, scales, agent.gamma, self._shared)

        @jax.jit  # so that it is traced once
        def learn(own: State) -> tuple[State, Report]:
            own, report = agent.learn(own, experience, jax.random.wrap_key_data(key))
            return own, {name: jnp.mean(x, dtype=jnp.float32) for name, x in (report | {"learned": 1}).items()}

        def wait(own: State) -> tuple[State, Report]:
            return own, jax.tree.map(jnp.zeros_like, learn.eval_shape(own)[1])

        waiting = math.ceil(getattr(agent, "warmup", 0) / (rollout.envs * rollout.length)) - 1
        own = state["agent"]
        state["agent"], report = jax.lax.cond(number >= waiting, learn, wait, own) if waiting > 0 else learn(own)
        return state, {"counts": counts, "learning": report}  # type: ignore[dict-item]

    def _shared(self, tree: Any, axis: int) -> Any:
        def split(x: Array) -> Array:
            spec = meshes.spec(self.mesh, x.shape, (*[None] * axis, _ENVS))
            return jax.lax.with_sharding_constraint(x, jax.NamedSharding(self.mesh, spec))

        return jax.tree.map(split, tree) if self.mesh.size > self.mesh.shape[_SEEDS] else tree

    def _shaped(self, steps: Transitions) -> Transitions:
        if not self.config.env.potential:
            return steps
        potential = jax.vmap(jax.vmap(lambda obs: Stage.of(self.config.env.potential)({"obs": obs})))
        both = potential(steps.obs), potential(steps.next_obs)
        return steps._replace(
            reward=advantages.potential_shaping(steps.reward, *both, steps.terminated, gamma=self.agent.gamma)
        )

    def evaluate(self, state: State, step: int) -> Batch:
        """Every evaluation meets the same episodes, unless it records them."""
        return self.trials(state, self.keys(_EVALUATING, step * self.config.eval.record, self.config.seed))

    def film(self, state: State, path: str) -> None:
        """Saves an episode of the first agent as a GIF."""
        self.trials.film(state, self.keys(_EVALUATING, 0, self.config.seed), path)


def _summed_up(reports: Any) -> Metrics:
    """From arrays [rounds, seeds] to a line of the log. Counts are of one agent."""
    counts, learning = (jax.tree.map(lambda x: float(x.sum(dtype=float)), reports[x]) for x in ("counts", "learning"))
    seeds = reports["learning"]["learned"].shape[1]
    learned = learning.pop("learned")
    episodes = counts.get("episodes")
    metrics = {name: x / learned if learned else math.nan for name, x in learning.items()}
    metrics["skipped_updates"] = learning.get("skipped_updates", 0) / max(learned, 1)
    names = {"reward/mean": "total", "length/mean": "length", "env/truncated": "cut"} if counts else {}
    metrics |= {name: counts[key] / episodes if episodes else math.nan for name, key in names.items()}
    return metrics | {f"env/{name}": counts[name] / seeds for name in ("steps", "episodes") if counts}
