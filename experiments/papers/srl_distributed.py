"""SRL: Scaling Distributed Reinforcement Learning to Over Ten Thousand Cores, arXiv:2306.16688."""

import functools
import statistics
import time
from typing import Any

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments import toy
from rljax.experiments.papers.tasks.small import SMALL
from rljax.types import Metrics

# Several epochs make the update the larger part of the work, as it is for a large model.
SETTINGS = SMALL | {"recipe.epochs": 4, "rollout.prompts": 8, "eval.every": 0, "eval.tasks": 8}


def slow_environment(completions: list[str], *, seconds: float = 0.0, **_: Any) -> list[float]:
    """Waits, as for a simulator on another machine. Its rewards differ within each group, so no row is skipped."""
    time.sleep(seconds)
    return [float(index % 2) for index in range(len(completions))]


def median_seconds(trial: Trial, name: str, part: str, changes: dict[str, object]) -> float:
    config = toy.get_config()
    config.rewards.slow = rljax.rewards.weighted(slow_environment)
    config = rljax.config.override(config, SETTINGS | {"seed": trial.seed, "steps": 3 if trial.smoke else 14} | changes)
    rljax.train(config, trial.folder / name)
    _, seconds = rljax.runtime.metrics(trial.folder / name)[f"time/{part}"]
    return statistics.median(seconds[2:])  # the first steps compile


def measure(trial: Trial, staleness: int) -> Metrics:
    """Times an update first, and counts in that unit, so that the figure does not follow the machine's speed."""
    update = median_seconds(trial, "alone", "update", {})
    step = median_seconds(trial, "waiting", "step", {"rewards.slow.seconds": update, "staleness": staleness})
    return {"busy": update / step, "steps_a_second": 1 / step}


CLAIM = Claim(
    paper="SRL (distributed)",
    statement="When separate workers generate samples and train, neither waits for the other, and throughput rises.",
    task="Train a tiny language model, whose environment takes as long to respond as an update takes.",
    arms=[
        Arm("Side by side", measure=functools.partial(measure, staleness=1)),
        Arm("In turn", measure=functools.partial(measure, staleness=0)),
    ],
    figure="Steps completed in the time of one update, at most 1",
    metric="busy",
    rule=Beats(0.1),
    shows=["steps_a_second"],
    note="The paper's throughput on a cluster is not reproduced. The two workers are threads here, and a reward that "
    "sleeps stands in for the simulator. This is a timing, so run it on an idle machine.",
)
