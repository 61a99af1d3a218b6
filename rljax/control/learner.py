"""The learner of control agents, which the runtime's loop calls. `_rounds.py` has the work of a step."""

import dataclasses
import functools
import logging
import math
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax.control import _assets, _inheriting, _recordings, _setup, films
from rljax.control._actor import EVALUATING, RESETTING, Actor
from rljax.control._evaluator import Evaluator
from rljax.control._filming import Camera
from rljax.control._frames import FrameStack
from rljax.control._rounds import Datasets, DeviceState, Rounds
from rljax.control._under_way import UnderWay
from rljax.control.agent import info_keys_of, layers_of
from rljax.control.replay import Replay
from rljax.control.restarts import Restarting
from rljax.control.simulators.making import make_simulator
from rljax.errors import require
from rljax.types import Batch, Memory, Metrics, RunState, Sample, SavedRun, Stored, Transitions

log = logging.getLogger("rljax")

# The names of the runs that an agent may need.
EPISODES = "episodes"
BASE = "base"

UNDER_WAY = "under_way"  # a checkpoint's name for `ControlState.under_way`


@dataclasses.dataclass(frozen=True)
class ControlState:
    """The state of a control run. Acting and learning take turns within `update`, so all of it is `RunState.train`.

    Attributes:
      arrays: the agents, their buffers and gymnax's environments.
      env_steps: how many steps each agent has taken in training.
      under_way: what it takes to resume the episodes of Gymnasium's environments; otherwise None.
    """

    arrays: DeviceState
    env_steps: int = 0
    under_way: Memory | None = None


class Control:
    """Implements `types.Learner` for `config.seeds` agents at once.

    `earlier` is the run whose agents it takes up: to resume it, to evaluate it, or to start from it.
    """

    def __init__(self, config: ConfigDict, earlier: SavedRun | None = None):
        _setup.check_config(config)
        self.config = config
        self.lent: dict[str, SavedRun] = {}
        devices = jax.device_count() // (config.mesh.tp or 1)
        devices_per_seed = max(devices // math.gcd(config.seeds, devices), 1)
        self.mesh = meshes.make(config.mesh.fsdp or devices_per_seed, config.mesh.tp or 1)
        self._earlier = earlier
        self._build(_assets.conventions_of(earlier) if earlier else None)
        if earlier:
            _assets.check_same_spaces(earlier, self.agent.spec, config.env.name)
            _inheriting.check_same_agent(earlier, config)
            require(earlier.config["seeds"] == config.seeds, f"That run has seeds={earlier.config['seeds']}.")

    def _build(self, inherited: _assets.Conventions | None) -> None:
        """Makes the environments and the agent. Weights from another run read observations as they were trained to."""
        config = self.config
        flattens = inherited is not None and inherited.flattens
        self.simulator = make_simulator(config.env, resumable=True, flattens=flattens)
        self._conventions = inherited or _assets.Conventions(self.simulator.encoder.pixels())
        frames = FrameStack(config.env.frames)
        self.agent = _setup.make_agent(config, frames.spec(self.simulator.spec))
        _setup.check_agent(self.agent, self.simulator, config)
        actor = Actor(self.agent, self.simulator, frames, config.rollout.envs, explore=True, restarts=True)
        self._rounds = Rounds(config, actor, self.mesh, self._conventions, fixed_obs_scale=self.uses(BASE))
        self._evaluator = Evaluator(self.agent, config, flattens)
        self._under_way = UnderWay(actor) if self._rounds.method.online and not self.simulator.pure else None

    def close(self) -> None:
        """Closes the environments on the host, and ends their workers. A later step or evaluation makes new ones."""
        if self._under_way:
            self._under_way.close()
        self._evaluator.simulator.close()

    def uses(self, name: str) -> bool:
        if name == BASE:
            return BASE in self.config.needs and bool(layers_of(self.agent)[-1].from_base())
        return name != EPISODES or not self.config.data.path

    def lend(self, name: str, source: SavedRun) -> None:
        self.lent[name] = source
        if name == BASE and not self._earlier:
            self._build(dataclasses.replace(_assets.conventions_of(source), keeps_extras=True))

    @functools.cached_property
    def _recorded(self) -> tuple[list[Transitions], list[Transitions]]:
        """The episodes to learn from, and the expert's. An evaluation reads neither."""
        method = self._rounds.method
        path = self.config.data.path
        if not path and EPISODES in self.lent:
            path = str(self.lent[EPISODES].path)
        require(path or not method.needs_data, "This method learns from recorded episodes. Set data.path.")
        if not path:
            return [], []
        reads_states = any(isinstance(layer, Restarting) and layer.needs_data for layer in layers_of(self.agent))
        frames = self._rounds.actor.frames
        recordings = _recordings.Recordings(self.simulator, frames, info_keys_of(self.agent), reads_states)
        episodes = recordings.read(path)
        returns = [_recordings.episode_return(episode) for episode in episodes]
        steps = sum(len(episode.reward) for episode in episodes)
        spread = f"mean {np.mean(returns):.4g}, from {min(returns):.4g} to {max(returns):.4g}"
        log.info(f"{path} has {len(episodes)} episodes and {steps} steps. Their returns: {spread}.")
        if self.config.data.expert_path:
            return episodes, recordings.read(self.config.data.expert_path)
        expert_count = math.ceil(getattr(method, "expert_share", 0) * len(episodes))
        return episodes, sorted(episodes, key=_recordings.episode_return, reverse=True)[:expert_count]

    @functools.cached_property
    def _datasets(self) -> Datasets:
        def ring_of(episodes: list[Transitions]) -> Replay | None:
            if not episodes:
                return None
            ring = _recordings.joined(episodes)
            return meshes.put(ring._replace(steps=self._rounds.shaped(ring.steps)), self.mesh)

        episodes, expert = self._recorded
        return Datasets(ring_of(episodes), ring_of(expert))

    def fingerprint(self) -> str:
        episodes, expert = self._recorded
        return _recordings.fingerprint(episodes + expert)

    def save_assets(self, folder: pathlib.Path) -> None:
        _assets.save(folder, self.agent.spec, self._conventions, self.simulator)

    def abstract_state(self) -> RunState[ControlState, None]:
        return self._before_first_step(self._rounds.layout)

    def _before_first_step(self, arrays: DeviceState) -> RunState[ControlState, None]:
        return RunState(ControlState(arrays, under_way=Memory({}) if self._under_way else None), None)

    def stored(self, state: RunState[ControlState, None]) -> Stored:
        train = state.train
        parts: Stored = vars(train.arrays) | {"env_steps": train.env_steps, UNDER_WAY: train.under_way, "frozen": {}}
        return {name: part for name, part in parts.items() if part is not None}

    def restored(self, tree: Stored) -> RunState[ControlState, None]:
        names = [field.name for field in dataclasses.fields(DeviceState)]
        arrays = DeviceState(**{name: tree[name] for name in names if name in tree})
        return RunState(ControlState(arrays, tree["env_steps"], tree.get(UNDER_WAY)), None)

    def init(self, start: SavedRun | None = None) -> RunState[ControlState, None]:
        config = self.config
        if BASE in self.lent:
            _assets.check_same_spaces(self.lent[BASE], self.agent.spec, config.env.name)
        _setup.log_observations(self.agent, self.simulator, self._conventions, config.normalize.observations)
        _setup.warn_if_too_short(self.agent, config)
        episodes, _ = self._recorded
        returns = [_recordings.episode_return(episode) for episode in episodes] or [0.0]
        arrays = self._rounds.first_state(np.array([min(returns), max(returns)], np.float32), self._datasets.data)
        agents = arrays.agents
        if BASE in self.lent:
            agents = _inheriting.with_base(self.agent, agents, self.lent[BASE], config)
        if start:
            agents = _inheriting.with_weights(self.agent, agents, start, config)
        return self._before_first_step(dataclasses.replace(arrays, agent=agents.agent, scales=agents.scales))

    def snapshot(self, train: ControlState, copied: bool = False) -> None:
        """Gives nothing, since acting happens inside `update`."""

    def collect(self, weights: None, actor: None, step: int) -> tuple[None, Batch]:
        return None, Batch(None, {}, [])

    def update(self, train: ControlState, data: None, step: int) -> tuple[ControlState, Metrics]:
        if self._under_way:
            arrays, under_way, metrics = self._step_on_host(self._under_way, train, step)
        else:
            arrays, metrics = self._rounds.step(train.arrays, self._datasets, step)
            under_way = None
        env_steps = train.env_steps + round(metrics.get("env/steps", 0))
        return ControlState(arrays, env_steps, under_way), metrics | {"env_steps": env_steps}

    def _step_on_host(self, episodes: UnderWay, train: ControlState, step: int) -> tuple[DeviceState, Memory, Metrics]:
        """Brings Gymnasium's environments to where `step` begins, runs it, and notes where they then stand."""
        assert train.under_way is not None
        # Each round gives up its arrays to the next. The originals must outlast an error in a later one, to be saved.
        arrays = jax.device_put(train.arrays, may_alias=False)
        reset_keys = self._rounds.keys(RESETTING, step - 1, self.config.seed)
        position, restarted = episodes.take_up(train.under_way, reset_keys, step)
        replay = arrays.replay
        if replay is not None and restarted.any():
            replay = jax.vmap(Replay.cut)(replay, jnp.asarray(restarted))
        arrays = dataclasses.replace(arrays, replay=replay, envs=position)
        arrays, metrics = self._rounds.step(arrays, self._datasets, step)
        assert arrays.envs is not None
        return dataclasses.replace(arrays, envs=None), episodes.save(arrays.envs), metrics

    def evaluate(self, state: RunState[ControlState, None], step: int) -> Batch:
        """Every evaluation meets the same episodes, unless it records them."""
        return self._evaluator.evaluate(state.train.arrays.agents, self._evaluation_keys(step), state.train.env_steps)

    def _evaluation_keys(self, step: int) -> jax.Array:
        return self._rounds.keys(EVALUATING, step if self.config.eval.record else 0, self.config.seed)

    def logged(self, batch: Batch, train: ControlState | None) -> list[Sample]:
        """`log.samples` of an evaluation's episodes, from all over it, so that they are of several seeds."""
        count = self.config.log.samples
        stride = max(len(batch.samples) // max(count, 1), 1)
        return batch.samples[::stride][:count]

    def film(self, state: RunState[ControlState, None], path: str, step: int = 0) -> None:
        """Saves the first episode of the evaluation at `step` as a GIF or an MP4, by the ending of `path`."""
        films.check_name(path)
        first_agent = jax.tree.map(lambda array: array[:1], meshes.fetch(state.train.arrays.agents))
        keys = self._evaluation_keys(step)[:1]
        camera = Camera(self.agent, self.config, self._conventions.flattens)
        max_steps = min(self.config.eval.max_steps, films.LONGEST)
        film = camera.film(first_agent, keys, state.train.env_steps, max_steps, films.LONGEST)
        films.save(film, path)
        played = f"The first {film.length} steps of an episode" if film.length == max_steps else "An episode"
        log.info(f"{played}, with a return of {film.reward:.4g}, can be watched in {path}")
