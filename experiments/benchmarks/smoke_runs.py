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
from rljax.recipes.denoiser_defaults import DENOISER_METHODS
from rljax.runtime import phases
from rljax.types import RunState

COLUMNS = ["Gradient norm", "Resumed", "Beside the first release"]
_RELEASED = pathlib.Path(__file__).parents[2] / "tests/stored/format_1/methods.jsonl"
_SETTINGS = {"checkpoint.every": 1, "checkpoint.keep": 3, "eval.every": 2}

Lines = list[dict[str, Any]]


def row(method: str, folder: pathlib.Path, settings: dict[str, Any]) -> list[str]:
    """Runs a method in `folder`, and returns its cells under `COLUMNS`. A control agent is named like "control:ppo"."""
    kind, _, name = method.rpartition(":")
    methods = rljax.recipes.METHODS | DENOISER_METHODS
    experiment = importlib.import_module(f"rljax.experiments.{kind or methods[name].experiment}")
    config = experiment.get_config(f"{name},smoke")
    if phases.has_phases(config):  # the method's own phase, from a new network
        config = config.phases.rl
    config = rljax.config.override(config, {**_SETTINGS, **settings})
    whole = folder / method.replace(":", "_") / "whole"
    weights = _weights(rljax.train(config, whole))
    metrics = _metrics(whole)

    differences = []
    for step in range(1, config.steps):
        stopped = _stopped_copy(whole, step)
        resumed = _weights(rljax.train(config, stopped))
        differences += _differing(_metrics(stopped), metrics, tolerance=0.0)
        if not all(np.array_equal(found, expected) for found, expected in zip(resumed, weights, strict=True)):
            differences.append("weights")
        shutil.rmtree(stopped)

    norms = [line.get("grad_norm", 0) for line in metrics[1:]]
    has_gradient = None not in norms and max(norms) > 0
    return [
        f"{max(norms):.2g}" if has_gradient else f"FAILED: {norms}",
        f"FAILED: {', '.join(sorted(set(differences)))}" if differences else "The same",
        _beside_release(method, metrics),
    ]


def _stopped_copy(whole: pathlib.Path, step: int) -> pathlib.Path:
    """Makes a copy of a workdir whose last checkpoint is that step's, as a kill would have left it."""
    stopped = whole.with_name(f"from_step_{step}")
    shutil.rmtree(stopped, ignore_errors=True)
    shutil.copytree(whole, stopped)
    for checkpoint in (stopped / "checkpoints").iterdir():
        if checkpoint.name.isdigit() and int(checkpoint.name) > step:
            shutil.rmtree(checkpoint)
    return stopped


def _weights(state: RunState) -> list[np.ndarray]:
    """Returns all the device arrays that updates change, except for random keys."""
    train = getattr(state.train, "arrays", state.train)  # a control run's state is no pytree
    arrays = [leaf for leaf in jax.tree.leaves(train) if isinstance(leaf, jax.Array)]
    assert arrays, "The state has no arrays, so any two runs would compare as equal."
    return [np.asarray(array) for array in arrays if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)]


def _metrics(workdir: pathlib.Path) -> Lines:
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if not name.startswith("time/")} for line in lines]


def _differing(found: Lines, expected: Lines, tolerance: float) -> list[str]:
    """Returns the names of the expected metrics that are missing, or differ, at some step."""
    names = set()
    for found_line, expected_line in zip(found, expected, strict=True):
        for name, expected_value in expected_line.items():
            value = found_line.get(name)
            if value is None or expected_value is None:
                same = value is expected_value
            else:
                same = math.isclose(value, expected_value, rel_tol=tolerance, abs_tol=tolerance / 100)
            if not same:
                names.add(name)
    return sorted(names)


def _beside_release(method: str, metrics: Lines) -> str:
    """Says how a method's metrics compare with those that the first release stored for it."""
    for stored in map(json.loads, _RELEASED.read_text().splitlines()):
        if stored["method"] == method:
            names = _differing(metrics, stored["metrics"], tolerance=1e-3)
            return f"Differs in {', '.join(names)}" if names else "The same"
    return "New"
