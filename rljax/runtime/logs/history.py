"""Reading finished runs, and summing them up over seeds."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from numpy.typing import ArrayLike

from rljax.config import leaves
from rljax.errors import require
from rljax.runtime.workdir import metrics_log
from rljax.runtime.workdir.folder import Workdir, may_change

_LONGEST_LABEL = 80


@dataclasses.dataclass(frozen=True)
class LoggedRun:
    """The settings and the logged metrics of one run."""

    path: str
    variant: str
    settings: dict[str, Any]  # all that decides what it learns, apart from the seed
    lines: list[dict[str, Any]]  # of metrics.jsonl
    config: dict[str, Any]  # the whole of it, as config.json records it

    @classmethod
    def read(cls, workdir: Workdir) -> "LoggedRun":
        header = workdir.header()
        settings = {key: value for key, value in leaves(header["config"]) if key != "seed" and not may_change(key)}
        settings["steps"] = header["config"]["steps"]  # schedules stretch with it
        lines = metrics_log.read(workdir.path)
        return cls(str(workdir.path), header.get("variant") or "", settings, lines, header["config"])

    def metric_names(self) -> list[str]:
        """Returns the names of the logged metrics, in the order in which they first appear."""
        return list(dict.fromkeys(name for line in self.lines for name in line if name != "step"))

    def curve(self, metric: str) -> dict[int, float]:
        """Returns a metric's values by step."""
        return {line["step"]: line[metric] for line in self.lines if line.get(metric) is not None}


def metrics(workdir: epath.PathLike) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns each metric that a run has logged so far, as its steps [N] and its values [N]."""
    run = LoggedRun.read(Workdir(workdir))
    result = {}
    for name in run.metric_names():
        curve = run.curve(name)
        result[name] = (np.array(list(curve), int), np.array(list(curve.values()), float))
    return result


def find(folders: Sequence[epath.PathLike]) -> list[LoggedRun]:
    """Reads the run in each folder, or all the runs below it, as in a sweep."""
    runs = []
    for folder in folders:
        found = _runs_under(Workdir(folder))
        require(found, f"There is no run in {folder}.")
        runs += found
    return runs


def _runs_under(folder: Workdir) -> list[LoggedRun]:
    if (folder.path / "config.json").exists() and (folder.path / "metrics.jsonl").exists():
        return [LoggedRun.read(folder)]
    children = sorted(folder.path.iterdir()) if folder.path.is_dir() else []
    return [run for child in children if child.is_dir() for run in _runs_under(Workdir(child))]


def grouped(runs: Sequence[LoggedRun]) -> dict[str, list[LoggedRun]]:
    """Groups the runs that differ only by seed, each group under a label that tells it from the others.

    The label is the variant and the settings in which the groups differ. Where those would be too long to read, or
    there is only one group, it is the runs' folder.
    """
    groups: dict[str, list[LoggedRun]] = {}
    for run in runs:
        groups.setdefault(_label(run, runs), []).append(run)
    if len(groups) > 1 and all(len(label) <= _LONGEST_LABEL for label in groups):
        return groups

    # As paths from "/", since those on a disk and those in a bucket could not be compared otherwise.
    root = os.path.commonpath([os.path.dirname(f"/{run.path}") for run in runs])
    folders = [_shared_folder_name(group, root) for group in groups.values()]
    if all(folders) and len(set(folders)) == len(folders):
        return dict(zip(folders, groups.values(), strict=True))
    return groups


def _label(run: LoggedRun, runs: Sequence[LoggedRun]) -> str:
    """Returns the run's variant, and each setting in which another run of that variant differs."""
    peers = [other for other in runs if other.variant == run.variant]
    words = [run.variant]
    for key, value in run.settings.items():
        if any(peer.settings.get(key) != value for peer in peers):
            words.append(f"{key}={value}")
    return " ".join(words).strip() or "default"


def _shared_folder_name(runs: Sequence[LoggedRun], root: str) -> str:
    """Returns the start that the runs' paths share, without an ending such as "/seed=" or "-"."""
    shared = os.path.commonprefix([os.path.relpath(f"/{run.path}", root) for run in runs])
    return re.sub(r"[-_/ ]*(seed)?[-_=/ ]*$", "", shared)


def interquartile(values: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the interquartile mean of `values` [..., seeds], and the two ends of its 95% bootstrap interval.

    That is the mean of the middle half, as Agarwal et al. (2021) advise.
    """
    import scipy.stats  # slow to import, and training does not need it

    values = np.asarray(values, float)
    seeds = values.shape[-1]
    draws = np.random.default_rng(0).integers(seeds, size=(2000, seeds))
    resampled_means = scipy.stats.trim_mean(values[..., draws], 0.25, axis=-1)
    low, high = np.percentile(resampled_means, [2.5, 97.5], axis=-1)
    return scipy.stats.trim_mean(values, 0.25, axis=-1), low, high
