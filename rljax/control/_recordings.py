"""Recorded episodes of a gym environment: reading them from Minari or from rows, and making such rows."""

import dataclasses
import functools
import hashlib
import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from numpy.typing import DTypeLike

from rljax.control import _saved_states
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

    Attributes:
      info_keys: the numbers of `info` that `read` requires. It leaves out any others, which so change no fingerprint.
      reads_states: whether `read` requires the environment's states, and puts them into the extras.
    """

    simulator: Simulator
    frames: FrameStack = dataclasses.field(default_factory=FrameStack)
    info_keys: Sequence[str] = ()
    reads_states: bool = False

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
        row = {
            "observations": self.simulator.encoder.to_row(self.frames.newest(obs, axis=1)).tolist(),
            "actions": [_listed(actions, time) for time in range(len(episode.reward))],
            "rewards": episode.reward.tolist(),
            "terminated": bool(episode.terminated[-1]),
        }
        for column, arrays in (("info", episode.info), ("states", _saved_states.in_extras(episode.extras))):
            if arrays:
                row[column] = {name: values.tolist() for name, values in arrays.items()}
        return row

    def _episode(self, place: str, row: Row) -> Transitions:
        hint = " A run records its evaluations only if eval.record is set." if "seed" in row else ""
        for name in _COLUMNS:
            require(row.get(name) is not None, f"{place} has no {name!r}. An episode has {', '.join(_COLUMNS)}.{hint}")
        rewards = _numbers(place, "rewards", row["rewards"])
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
            extras={"to_go": to_go, "time": time} | self._states(place, row, count),
            info={name: _info_values(place, row, name, count) for name in self.info_keys},
        )
        return Transitions(**fields)

    @functools.cached_property
    def _state_layout(self) -> dict[str, jax.ShapeDtypeStruct]:
        return _saved_states.layout(self.simulator)

    def _states(self, place: str, row: Row, steps: int) -> dict[str, np.ndarray]:
        """The extras [steps] with the states in which the actions were taken, if those are to be read."""
        if not self.reads_states:
            return {}
        given = _by_path(row.get("states"))
        require(
            given,
            f"{place} has no 'states' to start episodes from. `rljax eval --record` writes them for an environment "
            f"that is compiled with the agent, and whose state has at most {_saved_states.MOST_NUMBERS} numbers.",
        )
        require(
            given.keys() == self._state_layout.keys(),
            f"{place} has states of {sorted(given)}, and {self.simulator.name} has {sorted(self._state_layout)}.",
        )
        arrays = {}
        for name, like in self._state_layout.items():
            # float32 would round a large integer, such as a random key's.
            values = _shaped(place, f"the states' {name!r}", given[name], (steps, *like.shape), steps, np.float64)
            arrays[name] = values.astype(like.dtype)
        return _saved_states.as_extras(arrays)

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


def _by_path(column: object) -> dict[str, Any]:
    """The entries of a dict, where one in a nested dict is named "outer/inner". Parquet has None for an absent one."""
    entries: dict[str, Any] = {}
    for name, value in column.items() if isinstance(column, Mapping) else ():
        if isinstance(value, Mapping):
            entries |= {f"{name}/{inner}": values for inner, values in _by_path(value).items()}
        elif value is not None:
            entries[name] = value
    return entries


def _info_values(place: str, row: Row, name: str, steps: int) -> np.ndarray:
    """One number of `info` [steps]. It is NaN on a step that has null."""
    given = _by_path(row.get("info"))
    require(
        name in given,
        f"The agent learns from info[{name!r}], which {place} does not have. Its info has "
        f"{', '.join(given) or 'nothing'}. Record the episodes again, or give each one a column such as "
        f'"info": {{"{name}": [a number for each step]}}.',
    )
    wanted = f"{place}: info[{name!r}] must be a list with a finite number or null for each of the {steps} rewards."
    try:
        values = np.asarray(given[name], np.float32)
    except (ValueError, TypeError) as error:
        raise UsageError(wanted) from error
    require(values.shape[:1] == (steps,) and values.size == steps and not np.isinf(values).any(), wanted)
    return values.reshape(steps)


def _numbers(place: str, name: str, values: Any, dtype: DTypeLike = np.float32) -> np.ndarray:
    try:
        array = np.asarray(values, dtype)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{place}: {name} must be an array of numbers.") from error
    require(np.isfinite(array).all(), f"{place} has a number that is not finite.")
    return array


def _shaped(
    place: str, name: str, values: Any, shape: tuple[int, ...], steps: int, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """A column as an array of this shape. A bare number may stand for each array of one."""
    array = _numbers(place, name, values, dtype)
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
        raise UsageError(f"Reading {path} needs Minari. Install rljax with the extra `minari`.") from error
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
            "info": {name: _without_reset(values, len(episode)) for name, values in _by_path(episode.infos).items()},
        }
        yield f"{path}, episode {episode.id}", row


def _without_reset(values: Any, steps: int) -> Any:
    """Minari's collector keeps the reset's `info` ahead of the steps'. A data set made from buffers may not."""
    return values[1:] if np.shape(values)[:1] == (steps + 1,) else values


def with_same_info(chunks: Sequence[Transitions]) -> list[Transitions]:
    """Gives each chunk of steps every number of `info` that any has, as NaN where none of its steps reported it."""
    names = sorted({name for chunk in chunks for name in chunk.info})

    def filled(chunk: Transitions) -> Transitions:
        absent: Any = np.full(chunk.valid.shape, np.nan, np.float32)
        return chunk._replace(info={name: chunk.info.get(name, absent) for name in names})

    return [filled(chunk) for chunk in chunks]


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
