"""Runs a method as `smoke`, and then again from each of its checkpoints, for methods.py."""

import importlib
import json
import math
import pathlib
import shutil
from typing import Any

import jax
import numpy as np

import rljax

COLUMNS = ["Gradient norm", "Resumed", "Beside the first release"]
_RELEASED = pathlib.Path(__file__).parents[2] / "tests/stored/format_1/methods.jsonl"
_SETTINGS = {"checkpoint.every": 1, "checkpoint.keep": 3, "eval.every": 2}

Lines = list[dict[str, Any]]


def row(method: str, folder: pathlib.Path, settings: dict[str, Any]) -> list[str]:
    """A control agent is named as in "control:ppo"."""
    kind, _, name = method.rpartition(":")
    experiment = importlib.import_module(f"rljax.experiments.{kind or rljax.recipes.METHODS[name].experiment}")
    config = rljax.config.override(experiment.get_config(f"{name},smoke"), _SETTINGS | settings)
    whole = folder / method.replace(":", "_") / "whole"
    weights = _weights(rljax.train(config, whole))
    metrics = _metrics(whole)

    differences = []
    for step in range(1, config.steps):
        stopped = _stopped_copy(whole, step)
        resumed = _weights(rljax.train(config, stopped))
        differences += _differing(_metrics(stopped), metrics, tolerance=0.0)
        if not all(np.array_equal(a, b) for a, b in zip(resumed, weights, strict=True)):
            differences.append("weights")
        shutil.rmtree(stopped)

    norms = [line.get("grad_norm", 0) for line in metrics[1:]]
    return [
        f"{max(norms):.2g}" if None not in norms and max(norms) > 0 else f"FAILED: {norms}",
        f"FAILED: {', '.join(sorted(set(differences)))}" if differences else "The same",
        _beside_release(method, metrics),
    ]


def _stopped_copy(whole: pathlib.Path, step: int) -> pathlib.Path:
    """A workdir whose last checkpoint is that step's, as a kill leaves it."""
    stopped = whole.with_name(f"from_step_{step}")
    shutil.rmtree(stopped, ignore_errors=True)
    shutil.copytree(whole, stopped)
    for checkpoint in (stopped / "checkpoints").iterdir():
        if checkpoint.name.isdigit() and int(checkpoint.name) > step:
            shutil.rmtree(checkpoint)
    return stopped


def _weights(state: dict[str, Any]) -> list[np.ndarray]:
    arrays = [x for x in jax.tree.leaves(state) if isinstance(x, jax.Array)]
    return [np.asarray(x) for x in arrays if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)]


def _metrics(workdir: pathlib.Path) -> Lines:
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if not name.startswith("time/")} for line in lines]


def _differing(found: Lines, expected: Lines, tolerance: float) -> list[str]:
    """The names of the expected metrics that were not found."""
    names = set()
    for ours, theirs in zip(found, expected, strict=True):
        for name, value in theirs.items():
            own = ours.get(name)
            if own is None or value is None:
                same = own is value
            else:
                same = math.isclose(own, value, rel_tol=tolerance, abs_tol=tolerance / 100)
            if not same:
                names.add(name)
    return sorted(names)


def _beside_release(method: str, metrics: Lines) -> str:
    for stored in map(json.loads, _RELEASED.read_text().splitlines()):
        if stored["method"] == method:
            names = _differing(metrics, stored["metrics"], tolerance=1e-3)
            return f"Differs in {', '.join(names)}" if names else "The same"
    return "New"
