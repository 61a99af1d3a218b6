"""Recorded episodes of a gym environment: reading them from Minari or from rows, and making such rows."""

import hashlib
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from rljax.control.replay import Replay
from rljax.control.simulators.simulators import Spec, flattened
from rljax.data.files import located_rows
from rljax.data.json_rows import Row
from rljax.errors import UsageError, require
from rljax.types import Transitions

_COLUMNS = ("observations", "actions", "rewards", "terminated")


def read(path: str, spec: Spec) -> list[Transitions]:
    """Each episode of `minari:ID`, a Minari folder, a run's workdir, or a file or glob. `extras` has "to_go"."""
    at = epath.Path(os.path.expanduser(path))
    if path.startswith("minari:") or (at / "data/metadata.json").exists():
        rows = _minari(path)
    else:
        rows = located_rows(at / "samples.jsonl" if (at / "config.json").exists() else path, known=_COLUMNS)
    episodes = [_episode(place, row, spec) for place, row in rows]
    require(episodes, f"{path} has no episodes.")
    return episodes


def _minari(path: str) -> Iterator[tuple[str, Row]]:
    try:
        import minari

        name = path.removeprefix("minari:")
        data = (
            minari.load_dataset(name)
            if name != path
            else minari.MinariDataset(pathlib.Path(path).expanduser() / "data")
        )
    except ImportError as error:
        raise UsageError(f"Reading {path} needs Minari: pip install 'rljax[minari]'.") from error
    except FileNotFoundError as error:
        raise UsageError(f"There is no Minari data set {name} on this machine. Run: minari download {name}") from error
    from gymnasium.vector import utils

    for episode in data.iterate_episodes():
        seen = utils.iterate(utils.batch_space(data.observation_space, len(episode) + 1), episode.observations)
        values = flattened(data.observation_space, seen), episode.actions, episode.rewards, episode.terminations[-1]
        yield f"{path}, episode {episode.id}", dict(zip(_COLUMNS, values, strict=True))


def _episode(place: str, row: Row, spec: Spec) -> Transitions:
    for name in _COLUMNS:
        hint = " A run records its evaluations only if eval.record is set." if "seed" in row else ""
        require(row.get(name) is not None, f"{place} has no {name!r}. An episode has {', '.join(_COLUMNS)}.{hint}")
    try:
        obs, actions, rewards = (np.asarray(row[name], np.float32) for name in _COLUMNS[:3])
    except (ValueError, TypeError) as error:
        raise UsageError(f"{place}: observations, actions and rewards must each be an array of numbers.") from error
    count = rewards.size
    require(rewards.shape == (count,) and count, f"{place}: rewards must be a list of at least one number.")
    shapes = {"observations": (obs, (count + 1, *spec.shape)), "actions": (actions, (count, *spec.low.shape))}
    for name, (x, shape) in shapes.items():
        fits = x.shape == shape or (x.shape[:1] == shape[:1] and x.size == np.prod(shape) == shape[0])
        require(
            fits, f"{place}: {name} have the shape {x.shape}. With {count} rewards, this environment needs {shape}."
        )
    require(all(np.isfinite(x).all() for x in (obs, actions, rewards)), f"{place} has a number that is not finite.")
    require(row["terminated"] in (True, False), f"{place}: terminated must be true or false.")
    obs = obs.reshape(count + 1, *spec.shape)
    actions = actions.reshape(count, *spec.low.shape)
    legal = not spec.discrete or np.isin(actions, spec.low + np.arange(spec.actions)).all()
    require(legal, f"{place}: actions must be whole numbers from {spec.low} to {spec.high}.")
    # An unbounded policy's actions are often recorded before they were clipped, but most of them are not far out.
    span = spec.high - spec.low
    near = spec.discrete or ((spec.low - span <= actions) & (actions <= spec.high + span)).mean() >= 0.5
    require(near, f"{place}: most actions are far outside this environment's, from {spec.low} to {spec.high}.")
    if spec.dtype == np.uint8:
        are_bytes = (obs == obs.round().clip(0, 255)).all()
        require(are_bytes, f"{place}: observations must be whole numbers from 0 to 255, as this environment's are.")
    obs = obs.astype(spec.dtype)
    time = np.arange(count, dtype=np.int32)
    ends = (time == count - 1) & bool(row["terminated"]), (time == count - 1) & (not row["terminated"])
    extras = {"to_go": rewards[::-1].cumsum(dtype=np.float64)[::-1].astype(np.float32), "time": time}
    return Transitions(obs[:-1], spec.from_env(actions), rewards, obs[1:], *ends, time >= 0, extras)


def total(episode: Transitions) -> float:
    return float(episode.extras["to_go"][0])


def joined(episodes: Sequence[Transitions]) -> Replay:
    steps = jax.tree.map(lambda *x: np.concatenate(x)[None], *episodes)
    return Replay(steps, np.zeros(1, np.int32), np.array([steps.reward.size], np.int32))  # type: ignore[arg-type]


def fingerprint(episodes: Sequence[Transitions]) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(episodes):
        digest.update(array.tobytes())
    return digest.hexdigest()


def row_of(episode: Transitions, spec: Spec) -> dict[str, Any]:
    """The inverse of reading one."""
    seen = np.concatenate([episode.obs, episode.next_obs[-1:]])
    values = seen, spec.to_env(episode.action), episode.reward, episode.terminated[-1]
    return {name: x.tolist() for name, x in zip(_COLUMNS, values, strict=True)}
