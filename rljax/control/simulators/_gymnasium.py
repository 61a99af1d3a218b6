"""Gymnasium's environments, which are Python objects and so run on the host."""

import atexit
import copy
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode
from jax import Array
from ml_collections import ConfigDict

from rljax.control import _info
from rljax.control.simulators import _pictures
from rljax.control.simulators._gymnasium_wrappers import Copying, Replayable
from rljax.control.simulators._spaces import ObservationEncoder, action_spec
from rljax.control.simulators.protocol import Episodes, Outcome
from rljax.control.specs import Spec, map_parts, parts_of
from rljax.errors import UsageError, require
from rljax.extras import making
from rljax.types import Tree


class Gymnasium:
    """Implements `HostSimulator`, with a vector environment for each agent.

    `make` gives one copy of the user's own environment. Without it, copies are made by `settings.name`.
    `making.make_simulator` describes the other arguments.
    """

    pure = False

    def __init__(
        self,
        settings: ConfigDict,
        make: Callable[[], gymnasium.Env] | None,
        *,
        resumable: bool,
        flattens: bool,
        draws: bool,
    ):
        self.name: str = settings.name
        self._settings = settings
        self._make = make
        self._draws = draws
        self.vectors: list[Any] = []
        probe = self._new_vector(1, replayable=False)
        registration = probe.get_attr("spec")[0] if make else probe.unwrapped.spec
        probe.close()
        self.why_no_replay = _why_no_replay(settings, registration)
        self._replayable = resumable and not self.why_no_replay
        self._mode = AutoresetMode(probe.metadata.get("autoreset_mode") or AutoresetMode.NEXT_STEP)
        self.encoder = ObservationEncoder(self.name, probe.single_observation_space, flattens)
        self.action_space = probe.single_action_space
        self.spec = Spec(self.encoder.spec, action_spec(self.name, self.action_space))
        self._metadata = probe.metadata

    def reset(self, keys: Array) -> tuple[np.ndarray, Tree]:
        self._open(keys)
        observations = []
        for vector, agent_keys in zip(self.vectors, keys, strict=True):
            obs, _ = vector.reset(seed=int(agent_keys[0, 0]))
            observations.append(self.encoder.encode(obs))
        return np.zeros(keys.shape[:2], bool), _stacked(observations)

    def reset_seeds(self, keys: Array) -> np.ndarray | None:
        if self._settings.vector == "vector_entry_point":  # its copies share one generator
            return None
        first_seeds = np.asarray(keys, np.int64)[:, :1, 0]
        return first_seeds + np.arange(keys.shape[1])  # a vector environment counts up from the seed that it is given

    def step(self, state: np.ndarray, keys: Array, action: Tree) -> tuple[np.ndarray, Outcome]:
        actions = self.spec.action.to_env(map_parts(np.asarray, action))
        results = []
        infos = []
        for agent, vector in enumerate(self.vectors):
            result, info = self._step_vector(vector, map_parts(lambda array, agent=agent: array[agent], actions))
            results.append(result)
            infos.append(info)
        obs, next_obs, reward, terminated, truncated = map(_stacked, zip(*results, strict=True))
        if not all(np.isfinite(array).all() for array in parts_of((reward, next_obs))):
            raise UsageError(f"{self.name} gave a reward or an observation that is not finite.")
        valid: Any = ~state if self._mode == AutoresetMode.NEXT_STEP else np.ones_like(state)
        outcome = Outcome(obs, next_obs, reward, terminated, truncated, valid, _info.stacked(infos))
        return terminated | truncated, outcome

    def _step_vector(self, vector: Any, action: Tree) -> tuple[tuple[Any, ...], dict[str, np.ndarray]]:
        obs, reward, terminated, truncated, info = vector.step(action)
        # An environment that is a vector of its own may reuse any of its arrays, in the reset below too.
        next_obs = self.encoder.encode(obs)
        reward = np.array(reward, np.float32)
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        numbers = _numbers_by_copy(info, len(reward))
        ended = terminated | truncated
        obs = next_obs
        if ended.any() and self._mode == AutoresetMode.SAME_STEP:
            # Those copies have been reset already, and what their step gave is under "final_obs" and "final_info".
            last_obs = self.encoder.encode_each(info["final_obs"][ended])
            next_obs = jax.tree.map(functools.partial(_with_rows, ended), obs, last_obs)
            last_numbers = _numbers_by_copy(info.get("final_info", {}), len(reward))
            numbers = {
                name: np.where(ended, last_numbers.get(name, np.nan), numbers.get(name, np.nan)).astype(np.float32)
                for name in numbers | last_numbers
            }
        if ended.any() and self._mode == AutoresetMode.DISABLED:
            obs = self.encoder.encode(vector.reset(options={"reset_mask": ended})[0])
        return (obs, next_obs, reward, terminated, truncated), numbers

    def picture(self, state: np.ndarray, obs: Tree) -> np.ndarray:
        with _pictures.drawing(self.name):
            return copy.copy(self.vectors[0].render()[0])  # it may draw every frame on one array

    def frame_rate(self) -> float:
        return _pictures.frame_rate(self._metadata)

    def episodes(self) -> Episodes:
        if not self._replayable:
            return []
        return [list(vector.call("episode")) for vector in self.vectors]

    def replay(self, episodes: Episodes, keys: Array) -> tuple[Tree, np.ndarray]:
        self._open(keys)
        for vector, agent_episodes in zip(self.vectors, episodes, strict=True):
            vector.set_attr("to_replay", agent_episodes)
        _, obs = self.reset(keys)
        return obs, ~np.array([vector.get_attr("replayed") for vector in self.vectors])

    def close(self) -> None:
        while self.vectors:
            self.vectors.pop().close()

    def _open(self, keys: Array) -> None:
        if not self.vectors:
            agents, copies = keys.shape[:2]
            self.vectors = [self._new_vector(copies, self._replayable) for _ in range(agents)]

    def _new_vector(self, copies: int, replayable: bool) -> Any:
        options = {}
        wrappers: list[type] = []
        if self._settings.vector != "vector_entry_point":  # that has a mode of its own, and no copies to wrap
            options["autoreset_mode"] = AutoresetMode[self._settings.autoreset.upper()]
            wrappers.append(Copying)
        if replayable:
            wrappers.append(Replayable)
        with making(self.name):
            if self._make:
                vector = self._vector_of_users_copies(self._make, copies, options, wrappers)
            else:
                vector = self._registered_vector(copies, options, wrappers)
        # Forked workers inherit a run's handler of SIGTERM. Gymnasium ends them by that signal when a vector is
        # collected, as Python does at exit, and both would wait for ever. So they are asked to close before either.
        atexit.register(weakref.finalize(self, _close, vector, os.getpid()))
        return vector

    def _registered_vector(self, copies: int, options: dict[str, Any], wrappers: Sequence[type]) -> Any:
        args = self._settings.args.to_dict()
        if self._draws:
            args["render_mode"] = "rgb_array"
        if self._settings.max_steps:
            args["max_episode_steps"] = self._settings.max_steps
        return gymnasium.make_vec(self.name, copies, self._settings.vector, options, wrappers, **args)

    def _vector_of_users_copies(
        self, make: Callable[[], gymnasium.Env], copies: int, options: dict[str, Any], wrappers: Sequence[type]
    ) -> Any:
        kind = self._settings.vector
        require(kind != "vector_entry_point", f"{self.name} makes single copies, so env.vector must be sync or async.")
        make_copy = functools.partial(_users_copy, make, self._settings.max_steps, self._draws, wrappers)
        vector = gymnasium.vector.SyncVectorEnv if kind == "sync" else gymnasium.vector.AsyncVectorEnv
        return vector([make_copy] * copies, **options)


def _users_copy(
    make: Callable[[], gymnasium.Env], max_steps: int, draws: bool, wrappers: Sequence[type]
) -> gymnasium.Env:
    env = make()
    if draws:
        env.unwrapped.render_mode = "rgb_array"
    if max_steps:
        env.set_wrapper_attr("_max_episode_steps", max_steps, force=False)  # or its own TimeLimit could end it sooner
        env = gymnasium.wrappers.TimeLimit(env, max_steps)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def _numbers_by_copy(info: dict[str, Any], copies: int) -> dict[str, np.ndarray]:
    """The numbers [E] in a vector environment's `info`, where the mask "_NAME" says which copies reported NAME."""
    numbers: dict[str, np.ndarray] = {}
    for name, value in info.items():
        if name.startswith("_") or name in ("final_obs", "final_info"):
            continue
        if isinstance(value, dict):
            numbers |= {f"{name}/{inner}": array for inner, array in _numbers_by_copy(value, copies).items()}
        elif isinstance(value, np.ndarray) and value.shape == (copies,) and value.dtype.kind in "biuf":
            numbers[name] = np.where(info.get(f"_{name}", True), value, np.nan).astype(np.float32)
    return numbers


def _stacked(trees: Sequence[Any]) -> Any:
    if isinstance(trees[0], np.ndarray):  # this runs at every step, and most are plain arrays
        return np.array(trees)
    return jax.tree.map(lambda *arrays: np.array(arrays), *trees)


def _with_rows(chosen: np.ndarray, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    array = array.copy()
    array[chosen] = rows
    return array


def _close(vector: Any, owner: int) -> None:
    if os.getpid() == owner:  # and not a worker that was forked later
        vector.close()


def _why_no_replay(settings: ConfigDict, registration: Any) -> str:
    if not settings.replay:
        return "env.replay is off"
    if registration is not None and registration.nondeterministic:
        return "it is registered as nondeterministic"
    if settings.vector == "vector_entry_point":
        return "the copies of a vector_entry_point cannot be replayed one by one"
    return ""
