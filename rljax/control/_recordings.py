"""Recorded episodes of a gym environment: reading them from Minari or from rows, and making such rows."""

import dataclasses
import hashlib
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from rljax.control._frames import FrameStack
from rljax.control.replay import Replay
from rljax.control.simulators.protocol import Simulator
from rljax.control.specs import ActionPart, ArraySpec, map_parts, stack_as
from rljax.data.files import located_rows
from rljax.data.json_rows import Row
from rljax.errors import UsageError, require
from rljax.types import Transitions

_COLUMNS = ("observations", "actions", "rewards", "terminated")


@dataclasses.dataclass(frozen=True)
class Recordings:
    """Converts between rows, which hold single frames and the environment's own actions, and an agent's transitions.

    An episode is `Transitions` [T] on the host. Its `extras` have the return "to_go" and the "time".
    """

    simulator: Simulator
    frames: FrameStack = dataclasses.field(default_factory=FrameStack)

    def read(self, path: str) -> list[Transitions]:
        """Reads the episodes of `minari:ID`, a Minari folder, a run's workdir, or a file or glob."""
        folder = epath.Path(os.path.expanduser(path))
        if path.startswith("minari:") or (folder / "data/metadata.json").exists():
            rows = _minari_rows(path)
        elif (folder / "config.json").exists():
            rows = located_rows(folder / "samples.jsonl", known=_COLUMNS)
        else:
            rows = located_rows(path, known=_COLUMNS)
        episodes = [self._episode(place, row) for place, row in rows]
        require(episodes, f"{path} has no episodes.")
        return episodes

    def row_of(self, episode: Transitions) -> dict[str, Any]:
        """The row that `read` would turn into this episode."""
        obs = jax.tree.map(lambda seen, later: np.concatenate([seen, later[-1:]]), episode.obs, episode.next_obs)
        actions = self.simulator.spec.action.to_env(episode.action)
        return {
            "observations": self.simulator.encoder.to_row(self.frames.newest(obs, axis=1)).tolist(),
            "actions": [_listed(actions, time) for time in range(len(episode.reward))],
            "rewards": episode.reward.tolist(),
            "terminated": bool(episode.terminated[-1]),
        }

    def _episode(self, place: str, row: Row) -> Transitions:
        hint = " A run records its evaluations only if eval.record is set." if "seed" in row else ""
        for name in _COLUMNS:
            require(row.get(name) is not None, f"{place} has no {name!r}. An episode has {', '.join(_COLUMNS)}.{hint}")
        rewards = _numbers(place, row["rewards"])
        count = rewards.size
        require(rewards.shape == (count,) and count, f"{place}: rewards must be a list of at least one number.")
        require(row["terminated"] in (True, False), f"{place}: terminated must be true or false.")
        obs = self.frames.of_episode(self._observations(place, row["observations"], count))
        time = np.arange(count, dtype=np.int32)
        is_last = time == count - 1
        to_go = rewards[::-1].cumsum(dtype=np.float64)[::-1].astype(np.float32)
        fields: dict[str, Any] = dict(
            obs=jax.tree.map(lambda array: array[:-1], obs),
            action=self._actions(place, row["actions"], count),
            reward=rewards,
            next_obs=jax.tree.map(lambda array: array[1:], obs),
            terminated=is_last & bool(row["terminated"]),
            truncated=is_last & (not row["terminated"]),
            valid=np.ones(count, bool),
            extras={"to_go": to_go, "time": time},
        )
        return Transitions(**fields)

    def _observations(self, place: str, values: Any, steps: int) -> Any:
        """The frames [steps + 1]. Each of a Dict or a Tuple is nested as the environment's is, or else flattened."""
        encoder = self.simulator.encoder
        if encoder.is_nested and _is_nested(values):
            try:
                values = encoder.rows_of(values)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise UsageError(f"{place}: observations do not fit the environment's space: {error}.") from error
        shape = encoder.spec.shape if isinstance(encoder.spec, ArraySpec) else (encoder.flat_size,)
        rows = _shaped(place, "observations", values, (steps + 1, *shape), steps)

        def typed(spec: ArraySpec, array: np.ndarray) -> np.ndarray:
            fits = spec.dtype != np.uint8 or (array == array.round().clip(0, 255)).all()
            require(fits, f"{place}: observations must be whole numbers from 0 to 255, as this environment's are.")
            return array.astype(spec.dtype)

        return map_parts(typed, encoder.spec, encoder.from_row(rows))

    def _actions(self, place: str, values: Any, steps: int) -> Any:
        """The agent's actions [steps], from the environment's."""
        action = self.simulator.spec.action
        if not isinstance(action.parts, ActionPart):
            try:
                values = map_parts(lambda part, *each: stack_as(part.low.shape, each), action.parts, *values)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise UsageError(f"{place}: actions do not fit the environment's space: {error}.") from error

        def checked(part: ActionPart, values: Any) -> np.ndarray:
            array = _shaped(place, "actions", values, (steps, *part.low.shape), steps)
            bounds = f"from {part.low} to {part.high}"
            if part.is_discrete:
                legal = (array == array.round().clip(part.low, part.high)).all()
                require(legal, f"{place}: actions must be whole numbers {bounds}.")
            else:
                # An unbounded policy's actions are often recorded before they were clipped, but most are not far out.
                span = part.high - part.low
                near = (part.low - span <= array) & (array <= part.high + span)
                require(near.mean() >= 0.5, f"{place}: most actions are far outside this environment's, {bounds}.")
            return array

        return action.from_env(map_parts(checked, action.parts, values))


def _is_nested(observations: Any) -> bool:
    """Whether a row's observations have parts of their own, rather than being vectors of numbers."""
    if not isinstance(observations, list) or not observations:
        return False
    first = observations[0]
    if isinstance(first, list):
        return any(isinstance(part, list | dict) for part in first)
    return isinstance(first, dict)


def _numbers(place: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values, np.float32)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{place}: observations, actions and rewards must each be an array of numbers.") from error
    require(np.isfinite(array).all(), f"{place} has a number that is not finite.")
    return array


def _shaped(place: str, name: str, values: Any, shape: tuple[int, ...], steps: int) -> np.ndarray:
    """A column as an array of this shape. A bare number may stand for each array of one."""
    array = _numbers(place, values)
    are_single_numbers = array.shape[:1] == shape[:1] and array.size == np.prod(shape) == shape[0]
    require(
        array.shape == shape or are_single_numbers,
        f"{place}: {name} have the shape {array.shape}. With {steps} rewards, this environment needs {shape}.",
    )
    return array.reshape(shape)


def _listed(actions: Any, time: int) -> Any:
    """One step's action as JSON values."""
    return map_parts(lambda array: array[time].tolist(), actions)


def _minari_rows(path: str) -> Iterator[tuple[str, Row]]:
    name = path.removeprefix("minari:")
    try:
        import minari

        if name != path:
            data = minari.load_dataset(name)
        else:
            data = minari.MinariDataset(pathlib.Path(path).expanduser() / "data")
    except ImportError as error:
        raise UsageError(f"Reading {path} needs Minari: pip install 'rljax[minari]'.") from error
    except FileNotFoundError as error:
        raise UsageError(f"There is no Minari data set {name} on this machine. Run: minari download {name}") from error
    from rljax.control.simulators._spaces import ObservationEncoder  # it imports Gymnasium, which is optional

    encoder = ObservationEncoder(path, data.observation_space)
    for episode in data.iterate_episodes():
        actions = episode.actions
        if isinstance(actions, dict | tuple):
            actions = [_listed(actions, time) for time in range(len(episode))]
        row = {
            "observations": encoder.to_row(encoder.encode(episode.observations)),
            "actions": actions,
            "rewards": episode.rewards,
            "terminated": episode.terminations[-1],
        }
        yield f"{path}, episode {episode.id}", row


def episode_return(episode: Transitions) -> float:
    return float(episode.extras["to_go"][0])


def joined(episodes: Sequence[Transitions]) -> Replay:
    """All the episodes as one full ring."""
    steps = jax.tree.map(lambda *arrays: np.concatenate(arrays)[None], *episodes)
    return Replay(steps, np.zeros(1, np.int32), np.array([steps.reward.size], np.int32))  # type: ignore[arg-type]


def fingerprint(episodes: Sequence[Transitions]) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(episodes):
        digest.update(array.tobytes())
    return digest.hexdigest()
