"""Which curves a report shows, and their points. page/curves.js draws them."""

import math
from collections.abc import Sequence

import numpy as np

from rljax.reporting._runs import Curve, ReportedRun

_MOST_POINTS = 400_000  # of all curves together
_MOST_POINTS_OF_A_CURVE = 2_500
_FEWEST_POINTS_OF_A_CURVE = 20


def first_metrics(runs: Sequence[ReportedRun]) -> list[str]:
    """Returns the metrics that are drawn when the page opens. The reader can add any other."""
    logged = {name for run in runs for name in run.curves}
    sets = list(dict.fromkeys(name for run in runs for name in run.sets))
    rewards = list(dict.fromkeys(f"rewards/{name}" for run in runs for name in run.rewards))
    wanted = ["eval/score", *(f"eval/score/{name}" for name in sets), "reward/mean"]
    if len(sets) > 1:
        wanted += [f"reward/mean/{name}" for name in sets]
    if len(rewards) > 1:  # a single one is the reward itself
        wanted += rewards
    for run in runs:
        if run.is_denoiser:
            wanted += ["eval/spread", "eval/loss", *_only_held_out(run)]
    if any("reward/mean" not in run.curves for run in runs):
        wanted += ["loss", "grad_norm"]
    wanted += ["entropy", "length/mean", "length/truncated", "kl/reference"]
    return [name for name in dict.fromkeys(wanted) if name in logged]


def _only_held_out(run: ReportedRun) -> list[str]:
    """Returns the held-out rewards that no other curve shows, as in a run that learns from data."""
    held_out = [name for name in run.curves if name.startswith("eval/rewards/")]
    untrained = [name for name in held_out if name.removeprefix("eval/") not in run.curves]
    return [name for name in untrained if run.curve(name) != run.curve("eval/score")]


def points_of_a_curve(runs: Sequence[ReportedRun]) -> int:
    """Returns the most points that any curve may have, so that all of them fit."""
    count = max(sum(len(run.curves) for run in runs), 1)
    return max(min(_MOST_POINTS // count, _MOST_POINTS_OF_A_CURVE), _FEWEST_POINTS_OF_A_CURVE)


def shown_curves(run: ReportedRun, most_points: int) -> list[dict[str, object]]:
    """Returns a run's curves for the page."""
    return [{"metric": name, **_thinned(curve, most_points)} for name, curve in run.curves.items()]


def _thinned(curve: Curve, most_points: int) -> dict[str, list[int] | list[float]]:
    """Returns a curve's steps and values. In a long one, a point is the mean of some neighbours, at the last's step."""
    steps = np.array(list(curve))
    values = np.array(list(curve.values()), float)
    starts = np.arange(0, len(steps), math.ceil(len(steps) / most_points))
    ends = np.append(starts[1:], len(steps))
    means = np.add.reduceat(values, starts) / (ends - starts)
    return {"steps": steps[ends - 1].tolist(), "values": [float(f"{mean:.5g}") for mean in means]}


def longest(runs: Sequence[ReportedRun]) -> int:
    """Returns the number of points in the longest curve."""
    return max((len(curve) for run in runs for curve in run.curves.values()), default=0)
