"""Open RL Benchmark: Comprehensive Tracked Experiments for Reinforcement Learning, arXiv:2402.03046."""

import functools
import random

import numpy as np

import rljax
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments import toy
from rljax.experiments.papers.tasks.small import SMALL
from rljax.runtime import saved_config
from rljax.types import Metrics


def measure(trial: Trial, tracked: bool) -> Metrics:
    """Trains a run, makes it again, and compares their curves."""
    rng = random.Random(trial.seed)
    sizes = {"steps": 2 if trial.smoke else 20, "eval.every": 0, "eval.tasks": 8}
    reported = SMALL | sizes | {"seed": trial.seed, "optimizer.learning_rate": rng.choice([1e-3, 3e-3])}
    details = {"optimizer.b2": rng.choice([0.9, 0.98]), "optimizer.eps": rng.choice([1e-5, 1e-6])}
    first = trial.folder / "first"
    again = trial.folder / "again"
    origin = {"experiment": "toy", "variant": "", "overrides": {}}
    rljax.train(rljax.config.override(toy.get_config(), reported | details), first, origin=origin)
    if tracked:
        rljax.train(saved_config.revived(str(first), trusted=False), again)
    else:
        rljax.train(rljax.config.override(toy.get_config(), reported), again)
    (_, theirs), (_, ours) = (rljax.runtime.metrics(folder)["grad_norm"] for folder in (first, again))
    return {"same": float(np.mean(theirs == ours)), "largest_gap": float(np.abs(theirs - ours).max())}


CLAIM = Claim(
    paper="Open RL Benchmark",
    statement=(
        "A run whose every setting was recorded can be repeated exactly, and a run with only its main settings "
        "reported cannot."
    ),
    task="Repeat 20 steps of GRPO, in which two optimizer settings that papers seldom report were changed.",
    arms=[
        Arm("From its record", measure=functools.partial(measure, tracked=True)),
        Arm("From its sizes, seed and rate", measure=functools.partial(measure, tracked=False)),
    ],
    figure="Fraction of steps whose gradient norm is bit-identical",
    metric="same",
    rule=Beats(0.5),
    shows=["largest_gap"],
    note="The paper's collection of runs is not reproduced. Both repeats use the same machine and packages.",
)
