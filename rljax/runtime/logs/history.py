"""Reading finished runs, and summing them up over seeds."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from rljax.config import leaves
from rljax.errors import require
from rljax.runtime.workdir.folder import Workdir, may_change

_LONGEST_LABEL = 80


@dataclasses.dataclass(frozen=True)
class Run:
    path: str
    variant: str
    settings: dict[str, Any]  # all that decides what it learns, apart from the seed
    lines: list[dict[str, Any]]

    @classmethod
    def read(cls, workdir: Workdir) -> "Run":
        header = workdir.header()
        file = workdir.path / "metrics.jsonl"
        settings = {k: v for k, v in leaves(header["config"]) if k != "seed" and not may_change(k)}
        settings["steps"] = header["config"]["steps"]  # schedules stretch with it
        whole = file.read_text().split("\n")[:-1] if file.exists() else []  # a live run may be in mid-line
        return cls(str(workdir.path), header.get("variant") or "", settings, list(map(json.loads, whole)))

    def curve(self, metric: str) -> dict[int, float]:
        return {line["step"]: line[metric] for line in self.lines if line.get(metric) is not None}


def metrics(workdir: epath.PathLike) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each metric that a run has logged so far, as its steps [N] and its values [N]."""
    run = Run.read(Workdir(workdir))
    curves = {name: run.curve(name) for name in {name: 0 for line in run.lines for name in line if name != "step"}}
    return {name: (np.array([*curve], int), np.array([*curve.values()], float)) for name, curve in curves.items()}


def find(folders: Sequence[epath.PathLike]) -> list[Run]:
    """The runs at or, as in a sweep, under each folder."""

    def under(workdir: Workdir) -> list[Run]:
        if (workdir.path / "config.json").exists() and (workdir.path / "metrics.jsonl").exists():
            return [Run.read(workdir)]
        inside = sorted(workdir.path.iterdir()) if workdir.path.is_dir() else []
        return [run for path in inside if path.is_dir() for run in under(Workdir(path))]

    found = [under(Workdir(folder)) for folder in folders]
    for folder, runs in zip(folders, found, strict=True):
        require(runs, f"There is no run in {folder}.")
    return [run for runs in found for run in runs]


def grouped(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Runs that differ only by seed, under a label that tells them from the rest.

    That is their variant and the settings in which they differ; or their folder, where those would be too many to read.
    """
    groups: dict[str, list[Run]] = {}
    for run in runs:
        rivals = [other.settings for other in runs if other.variant == run.variant]
        own = [f"{key}={value}" for key, value in run.settings.items() if any(x.get(key) != value for x in rivals)]
        groups.setdefault(" ".join([run.variant, *own]).strip() or "default", []).append(run)
    if len(groups) > 1 and all(len(label) <= _LONGEST_LABEL for label in groups):
        return groups
    root = os.path.commonpath([os.path.dirname(run.path) for run in runs])
    names = [os.path.commonprefix([os.path.relpath(run.path, root) for run in own]) for own in groups.values()]
    names = [re.sub(r"[-_/ ]*(seed)?[-_=/ ]*$", "", name) for name in names]
    usable = all(names) and len(set(names)) == len(names)
    return dict(zip(names, groups.values(), strict=True)) if usable else groups


def interquartile(values: Any) -> tuple[Any, Any, Any]:
    """The mean of the middle half of `values` [..., seeds], and its 95% bootstrap interval (Agarwal et al. 2021)."""
    import scipy.stats  # slow to import, and training does not need it

    values = np.asarray(values, float)
    draws = np.random.default_rng(0).integers(values.shape[-1], size=(2000, values.shape[-1]))
    low, high = np.percentile(scipy.stats.trim_mean(values[..., draws], 0.25, axis=-1), [2.5, 97.5], axis=-1)
    return scipy.stats.trim_mean(values, 0.25, axis=-1), low, high
