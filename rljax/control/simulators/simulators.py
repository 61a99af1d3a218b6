"""Many copies of a gym environment at once: gymnax's on the devices, and Gymnasium's on the host.

Arrays are [agents, environments, ...]. Continuous actions lie in [-1, 1], and are clipped to it.
"""

import atexit
import dataclasses
import math
import os
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rljax.errors import UsageError, require, unknown
from rljax.extras import library, making

_AUTORESET = {"same_step": "SameStep", "next_step": "NextStep", "disabled": "Disabled"}
_VECTORS = ("sync", "async", "vector_entry_point")


@dataclasses.dataclass(frozen=True)
class Spec:
    """What an agent sees and does. Observations that are not a box are flattened, with categories one-hot."""

    shape: tuple[int, ...]  # of an observation
    dtype: Any  # uint8 or float32
    discrete: bool
    actions: int  # how many there are, or how many numbers make one
    low: np.ndarray  # the environment's own action for -1, or for 0 if they are discrete
    high: np.ndarray

    @classmethod
    def of(cls, name: str, obs: Any, space: Any) -> "Spec":
        dtype = np.uint8 if obs.dtype == np.uint8 else np.float32
        if type(space).__name__ == "Discrete":
            first = np.asarray(getattr(space, "start", 0), np.int32)
            return cls(obs.shape, dtype, True, int(space.n), first, first + int(space.n) - 1)
        supported = type(space).__name__ == "Box" and np.dtype(space.dtype).kind == "f"
        require(supported, f"{name} has the action space {space}. Only Discrete and a Box of floats are supported.")
        low, high = (np.broadcast_to(np.asarray(x, np.float32), space.shape) for x in (space.low, space.high))
        require(np.isfinite([low, high]).all(), f"{name} has the action space {space}, which needs finite bounds.")
        return cls(obs.shape, dtype, False, math.prod(space.shape), low, high)

    def to_env(self, action: Any) -> Any:
        """In the environment's own units. It works on NumPy and JAX arrays."""
        if self.discrete:
            return action + self.low
        action = action.clip(-1, 1).reshape(*action.shape[:-1], *self.low.shape)
        return (self.low + (action + 1) / 2 * (self.high - self.low)).clip(self.low, self.high)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """The inverse, for actions [N, ...]."""
        if self.discrete:
            return (actions - self.low).astype(np.int32)
        low = self.low.ravel()
        span = np.maximum(self.high - self.low, 1e-30).ravel()
        return (2 * (actions.reshape(len(actions), -1) - low) / span - 1).clip(-1, 1).astype(np.float32)


class Outcome(NamedTuple):
    obs: Any  # the next one to act on, which may begin another episode
    next_obs: Any  # the one that this action led to
    reward: Any
    terminated: Any
    truncated: Any
    valid: Any  # false for a step that only resets


def simulator(settings: ConfigDict, resumable: bool = False) -> "Gymnax | Gymnasium":
    """gymnax's environment of `config.env`'s name if it has one, and otherwise Gymnasium's."""
    require(settings.max_steps >= 0, f"env.max_steps must be at least 0, not {settings.max_steps}.")
    for key, known in (("autoreset", _AUTORESET), ("vector", _VECTORS)):
        if settings[key] not in known:
            raise unknown(f"env.{key}", settings[key], known)
    pure = library("gymnax").registered_envs
    registry = library("gymnasium").registry
    if ":" not in settings.name and settings.name not in (*pure, *registry):
        raise unknown("environment", settings.name, {*pure, *registry})
    return Gymnax(settings) if settings.name in pure else Gymnasium(settings, resumable)


class Gymnax:
    pure = True

    def __init__(self, settings: ConfigDict):
        gymnax = library("gymnax")
        args = settings.args.to_dict()
        fields = [field.name for field in dataclasses.fields(gymnax.make(settings.name)[1])]
        with making(settings.name):
            self.env, params = gymnax.make(settings.name, **{k: x for k, x in args.items() if k not in fields})
        limit = {"max_steps_in_episode": settings.max_steps} if settings.max_steps else {}
        self.name = settings.name
        self.params = params.replace(**{k: args[k] for k in fields if k in args} | limit)
        self.seen = self.env.observation_space(self.params)
        obs = jax.eval_shape(self.env.reset, jax.random.key(0), self.params)[0]
        require(hasattr(obs, "shape"), f"{self.name} has observations of several arrays, which is not supported.")
        self.spec = Spec.of(self.name, jax.eval_shape(self._encoded, obs), self.env.action_space(self.params))

    def reset(self, keys: Any) -> tuple[Any, jax.Array]:
        obs, state = jax.vmap(jax.vmap(lambda key: self.env.reset(jax.random.wrap_key_data(key), self.params)))(keys)
        return state, self._encoded(obs)

    def step(self, state: Any, keys: Any, action: jax.Array) -> tuple[Any, Outcome]:
        def one(state: Any, key: jax.Array, action: jax.Array) -> tuple[Any, Outcome]:
            result = self.env.step(jax.random.wrap_key_data(key), state, self.spec.to_env(action), self.params)
            obs, state, reward, terminated, truncated, info = result
            flags = (jnp.asarray(x, bool).reshape(()) for x in (terminated, truncated, True))
            seen = self._encoded(obs), self._encoded(info["final_observation"])
            return state, Outcome(*seen, jnp.asarray(reward, jnp.float32).reshape(()), *flags)

        return jax.vmap(jax.vmap(one))(state, keys, action)

    def _encoded(self, obs: jax.Array) -> jax.Array:
        if type(self.seen).__name__ == "Discrete":
            return jax.nn.one_hot(obs, self.seen.n)
        return obs if obs.dtype == jnp.uint8 else obs.astype(jnp.float32)


class Gymnasium:
    """It holds a vector environment for each agent, so its `state` is only which episodes have just ended.

    One that is `resumable` keeps its `episodes` for a `replay`, unless `why_no_replay` gives a reason.
    """

    pure = False

    def __init__(self, settings: ConfigDict, resumable: bool = False, **args: Any):
        self.name = settings.name
        self.settings = settings
        self.args = settings.args.to_dict() | args
        self.args |= {"max_episode_steps": settings.max_steps} if settings.max_steps else {}
        self.gym = library("gymnasium")
        self.vectors = list[Any]()
        probe = self._vector(1, replayable=False)
        probe.close()
        self.why_no_replay = _why_no_replay(settings, probe.unwrapped.spec)
        self.replayable = resumable and not self.why_no_replay
        self.seen = probe.single_observation_space
        self.mode = probe.metadata.get("autoreset_mode")
        self.mode = self.gym.vector.AutoresetMode(self.mode or "NextStep").value
        require(self.seen.is_np_flattenable and "Text" not in repr(self.seen), self._unsupported(self.seen))
        self.spec = Spec.of(self.name, flattened(self.seen, [self.seen.sample()])[0], probe.single_action_space)

    def reset(self, keys: Any) -> tuple[np.ndarray, np.ndarray]:
        self._open(keys)
        obs = [self._encoded(x, x.reset(seed=int(own[0, 0]))[0]) for x, own in zip(self.vectors, keys, strict=True)]
        return np.zeros(keys.shape[:2], bool), np.stack(obs)

    def episodes(self) -> list[list[dict[str, Any]]]:
        """Those under way, by agent and environment. It is empty unless they can be replayed."""
        return [list(vector.call("episode")) for vector in self.vectors] if self.replayable else []

    def replay(self, episodes: list[list[dict[str, Any]]], keys: Any) -> tuple[np.ndarray, np.ndarray]:
        """Plays them again. Gives the observations, and which went otherwise, and were reset by `keys` instead."""
        self._open(keys)
        for vector, own in zip(self.vectors, episodes, strict=True):
            vector.set_attr("to_replay", own)
        _, obs = self.reset(keys)
        return obs, ~np.array([vector.get_attr("replayed") for vector in self.vectors])

    def close(self) -> None:
        """The next reset makes new environments."""
        while self.vectors:
            self.vectors.pop().close()

    def step(self, state: np.ndarray, keys: Any, action: Any) -> tuple[np.ndarray, Outcome]:
        results = map(self._step, self.vectors, self.spec.to_env(np.asarray(action)))
        obs, next_obs, reward, terminated, truncated = map(np.stack, zip(*results, strict=True))
        if not (np.isfinite(reward).all() and np.isfinite(next_obs).all()):
            raise UsageError(f"{self.name} gave a reward or an observation that is not finite.")
        valid = ~(state & (self.mode == "NextStep"))
        return terminated | truncated, Outcome(obs, next_obs, reward.astype(np.float32), terminated, truncated, valid)

    def _step(self, vector: Any, action: np.ndarray) -> tuple[np.ndarray, ...]:
        obs, reward, terminated, truncated, info = vector.step(action)
        # An environment that is a vector of its own may reuse any of its arrays, in the reset below too.
        obs = self._encoded(vector, obs)
        reward = np.array(reward)
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        next_obs = obs.copy()
        ended = terminated | truncated
        if ended.any() and self.mode == "SameStep":
            next_obs[ended] = flattened(self.seen, info["final_obs"][ended])
        if ended.any() and self.mode == "Disabled":
            obs = self._encoded(vector, vector.reset(options={"reset_mask": ended})[0])
        return obs, next_obs, reward, terminated, truncated

    def _open(self, keys: Any) -> None:
        self.vectors = self.vectors or [self._vector(len(own), self.replayable) for own in keys]

    def _vector(self, count: int, replayable: bool) -> Any:
        from rljax.control.simulators import _gymnasium_wrappers

        options = {}
        wrappers: list[type] = []
        if self.settings.vector != "vector_entry_point":  # that has a mode of its own, and no copies to wrap
            options["autoreset_mode"] = self.gym.vector.AutoresetMode(_AUTORESET[self.settings.autoreset])
            wrappers.append(_gymnasium_wrappers.Copying)
        if replayable:
            wrappers.append(_gymnasium_wrappers.Replayable)
        with making(self.name):
            vector = self.gym.make_vec(self.name, count, self.settings.vector, options, wrappers, **self.args)
        # Forked workers inherit a run's handler of SIGTERM. Gymnasium ends them by that signal when a vector is
        # collected, as Python does at exit, and both would wait for ever. So they are asked to close before either.
        atexit.register(weakref.finalize(self, _close, vector, os.getpid()))
        return vector

    def _encoded(self, vector: Any, obs: Any) -> np.ndarray:
        whole = isinstance(self.seen, self.gym.spaces.Box)
        rows = obs if whole else self.gym.vector.utils.iterate(vector.observation_space, obs)
        return np.array(flattened(self.seen, rows), self.spec.dtype)

    def _unsupported(self, space: Any) -> str:
        advice = "For text, use the experiment text_game."
        return f"{self.name} has the observation space {space}, which is not made of arrays of fixed size. {advice}"


def _close(vector: Any, owner: int) -> None:
    if os.getpid() == owner:  # and not a worker that was forked later
        vector.close()


def _why_no_replay(settings: ConfigDict, registration: Any) -> str:
    if not settings.replay:
        return "env.replay is off"
    if registration.nondeterministic:
        return "it is registered as nondeterministic"
    if settings.vector == "vector_entry_point":
        return "the copies of a vector_entry_point cannot be replayed one by one"
    return ""


def flattened(space: Any, observations: Any) -> np.ndarray:
    """[N, ...] for N observations of a Gymnasium space."""
    if type(space).__name__ == "Box":
        return observations if getattr(observations, "ndim", 0) > 1 else np.stack(list(observations))
    return np.array([library("gymnasium").spaces.flatten(space, x) for x in observations], np.float32)
