"""The wrappers that go around each copy of a Gymnasium environment, inside its vector environment."""

import array
import copy
import random
import zlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

_GENERATORS = {np.random.Generator, np.random.RandomState, random.Random}


class Copying(gymnasium.Wrapper):
    """Copies each observation, since an environment may write its next one into the same array.

    A vector environment keeps an episode's last observation while it resets, and does not copy it.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return _copied(obs), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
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
        self._actions = bytearray()
        self._checksums = array.array("I")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        episode = self.to_replay
        self.to_replay = None
        obs = self._replay(episode) if episode else None
        self.replayed = obs is not None
        return (obs, {}) if self.replayed else self._begin(seed, options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._ended:  # a replay got this far, so the vector environment does not know that this step only resets
            obs, info = self._begin()
            return obs, 0.0, False, False, info
        self._last_action = np.asarray(action)
        self._actions += self._last_action.tobytes()  # first, since the environment may change it
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._ended = bool(terminated or truncated)
        self._checksums.append(self._checksum(obs, reward, terminated, truncated))
        return obs, reward, terminated, truncated, info

    def episode(self) -> dict[str, Any]:
        """The one under way, as plain data that later steps leave alone."""
        actions = np.frombuffer(bytes(self._actions), self._last_action.dtype)
        return {
            "seed": self._seed,
            "was_seeded": self._was_seeded,
            "generators": self._first_generators,
            "actions": actions.reshape(-1, *self._last_action.shape),
            "checksums": np.array(self._checksums, np.uint32),
        }

    def _begin(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._was_seeded = seed is not None
        if self._was_seeded:
            self._seed = seed
        self._first_generators = {name: _state_of(generator) for name, generator in self._generators()}
        obs, info = self.env.reset(seed=seed, options=options)
        self._ended = False
        self._last_action = np.zeros(self.action_space.shape or ())
        self._actions = bytearray()
        self._checksums = array.array("I", [self._checksum(obs)])
        return obs, info

    def _replay(self, episode: dict[str, Any]) -> Any:
        """Its last observation, or None at the first result that differs."""
        obs, _ = self._begin(episode["seed"])  # for whatever the environment draws only when it is seeded
        if not episode["was_seeded"]:
            for name, generator in self._generators():
                if name in episode["generators"]:
                    _set_state(generator, episode["generators"][name])
            obs, _ = self._begin()
        if self._checksums[-1] != episode["checksums"][0]:
            return None
        for action, checksum in zip(episode["actions"].copy(), episode["checksums"][1:], strict=True):
            obs = self.step(action)[0]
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
