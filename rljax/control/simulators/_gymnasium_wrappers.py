"""The wrappers that go around each copy of a Gymnasium environment, inside its vector environment."""

import array
import copy
import random
import zlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import jax
import numpy as np

from rljax.control import _info
from rljax.control.simulators._spaces import structure_of

_GENERATORS = {np.random.Generator, np.random.RandomState, random.Random}


class Copying(gymnasium.Wrapper):
    """Copies each observation, and keeps only the numbers of each step's `info`, as floats.

    An environment may write its next observation into the same array, and a vector environment keeps an episode's last
    one while it resets, without copying it. It also gives each entry of `info` the type that the first copy reported,
    so a 0 there would turn another copy's 0.5 into 0.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, _ = self.env.reset(seed=seed, options=options)
        return _copied(obs), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if info:
            info = {name: float(np.asarray(value).item()) for name, value in _info.numbers_in(info)}
        return _copied(obs), reward, terminated, truncated, info


def _copied(obs: Any) -> Any:
    return obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)  # the first is much faster


class Replayable(gymnasium.Wrapper):
    """Keeps what it takes to play the episode under way again, in another process.

    That is the seed, the random generators as the episode began, the actions, and a checksum of each result.

    Attributes:
      to_replay: an `episode()` that the next reset plays again. If a result differs, that reset begins a new one.
      replayed: whether the last reset got to the end of such an episode.
    """

    def __init__(self, env: gymnasium.Env):
        super().__init__(env)
        self.to_replay: dict[str, Any] | None = None
        self.replayed = False
        self._seed: int | None = None
        self._ended = False
        parts = structure_of(env.action_space)
        self._action_spaces = jax.tree.leaves(parts)
        self._action_structure: Any = jax.tree.structure(parts)
        self._actions: list[bytearray] = []  # for each array of an action, its bytes at every step
        self._checksums = array.array("I")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        episode = self.to_replay
        self.to_replay = None
        obs = self._replay(episode) if episode else None
        self.replayed = obs is not None
        if self.replayed:
            return obs, {}
        return self._begin(seed, options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._ended:  # a replay got this far, so the vector environment does not know that this step only resets
            obs, info = self._begin()
            return obs, 0.0, False, False, info
        self._note(action)  # first, since the environment may change it
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._ended = bool(terminated or truncated)
        self._checksums.append(self._checksum(obs, reward, terminated, truncated))
        return obs, reward, terminated, truncated, info

    def _note(self, action: Any) -> None:
        is_nested = isinstance(action, (dict, tuple))
        self._last_action = jax.tree.leaves(action) if is_nested else [action]
        for place, part in enumerate(self._last_action):
            self._actions[place] += part.tobytes()

    def episode(self) -> dict[str, Any]:
        """The episode under way, as plain data that later steps leave alone."""
        actions = [
            np.frombuffer(bytes(kept), last.dtype).reshape(-1, *last.shape)
            for kept, last in zip(self._actions, self._last_action, strict=True)
        ]
        return {
            "seed": self._seed,
            "was_seeded": self._was_seeded,
            "generators": self._first_generators,
            "actions": self._action_structure.unflatten(actions),
            "checksums": np.array(self._checksums, np.uint32),
        }

    def _begin(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._was_seeded = seed is not None
        if self._was_seeded:
            self._seed = seed
        self._first_generators = {name: _state_of(generator) for name, generator in self._generators()}
        obs, info = self.env.reset(seed=seed, options=options)
        self._ended = False
        self._last_action = [np.zeros(space.shape or ()) for space in self._action_spaces]
        self._actions = [bytearray() for _ in self._action_spaces]
        self._checksums = array.array("I", [self._checksum(obs)])
        return obs, info

    def _replay(self, episode: dict[str, Any]) -> Any:
        """Plays an episode again. Returns its last observation, or None at the first result that differs."""
        obs, _ = self._begin(episode["seed"])  # for whatever the environment draws only when it is seeded
        if not episode["was_seeded"]:
            for name, generator in self._generators():
                if name in episode["generators"]:
                    _set_state(generator, episode["generators"][name])
            obs, _ = self._begin()
        if self._checksums[-1] != episode["checksums"][0]:
            return None
        actions = [part.copy() for part in jax.tree.leaves(episode["actions"])]
        for time, checksum in enumerate(episode["checksums"][1:]):
            obs = self.step(self._action_structure.unflatten([part[time] for part in actions]))[0]
            if self._checksums[-1] != checksum:
                return None
        return obs

    def _generators(self) -> Iterator[tuple[str, Any]]:
        """`np_random`, and any other that the environment or one of its wrappers has as an attribute."""
        layers = [self.env]
        while isinstance(layers[0], gymnasium.Wrapper):
            layers.insert(0, layers[0].env)
        for depth, layer in enumerate(layers):
            for name, value in vars(layer).items():
                if type(value) in _GENERATORS:
                    yield f"{depth}.{name}", value

    def _checksum(self, obs: Any, reward: Any = 0.0, terminated: Any = False, truncated: Any = False) -> int:
        if not isinstance(obs, np.ndarray):
            obs = np.asarray(gymnasium.spaces.flatten(self.observation_space, obs))
        outcome = np.asarray(reward).tobytes() + bytes([bool(terminated), bool(truncated)])
        return zlib.crc32(outcome, zlib.crc32(obs.tobytes()))


def _state_of(generator: Any) -> dict[str, Any]:
    if isinstance(generator, np.random.Generator):
        return dict(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return dict(generator.get_state(legacy=False))
    version, words, next_gaussian = generator.getstate()
    return {"version": version, "words": list(words), "next_gaussian": next_gaussian}


def _set_state(generator: Any, state: dict[str, Any]) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state["version"], tuple(state["words"]), state["next_gaussian"]))
