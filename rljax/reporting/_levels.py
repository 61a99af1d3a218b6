"""Telling a real change in a curve from its noise."""

import dataclasses
import math

import numpy as np

from rljax.reporting._runs import Curve, ReportedRun

# A change is real from so many standard errors. The largest of many, such as a fall from a peak, needs more.
REAL = 2.0
SURE = 3.0
LARGE_SHARE = 0.2  # of a curve's range or of a run's steps

_WINDOW_SHARE = 0.05  # of a curve's steps, over which its level is averaged
_SHORTEST_WINDOW = 5


@dataclasses.dataclass(frozen=True)
class Level:
    """A metric's value at a step, and the standard error of that value."""

    step: int
    value: float
    error: float

    def exceeds(self, other: "Level", errors: float) -> bool:
        """Whether this is higher than the other by more than so many standard errors of their difference."""
        return self.value - other.value > errors * math.hypot(self.error, other.error)

    def __str__(self) -> str:
        return f"{shown(self.value)} ± {shown(self.error)}" if self.error else shown(self.value)


def shown(value: float) -> str:
    """Returns a number with about three digits, as the page shows it."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if abs(value) >= 0.001:
        value = round(value, 3)
    return f"{value:.3g}"


def held_out_scores(run: ReportedRun, data_set: str = "") -> list[Level]:
    """Returns the held-out score at each evaluation, of one set or of the whole run."""
    errors = run.curve("eval/stderr", data_set)
    return [Level(step, score, errors.get(step, 0.0)) for step, score in run.curve("eval/score", data_set).items()]


class TrainingCurve:
    """A metric that is logged at every training step, and so is noisy. Its levels are means over a few steps."""

    def __init__(self, curve: Curve):
        self.steps = np.array(list(curve), int)
        self.values = np.array(list(curve.values()), float)
        self.window = min(len(curve), max(_SHORTEST_WINDOW, round(_WINDOW_SHARE * len(curve))))

    @property
    def has_trend(self) -> bool:
        """Whether the curve is long enough for its start to be compared with its end."""
        return len(self.steps) >= 2 * _SHORTEST_WINDOW

    def at(self, step: int) -> Level:
        """Returns the mean of the window that is nearest to a step."""
        centred = int(np.searchsorted(self.steps, step)) - self.window // 2
        first = min(max(centred, 0), len(self.steps) - self.window)
        values = self.values[first : first + self.window]
        noise = max(_noise(values), _noise(self.values))  # a few steps may be calm by chance
        return Level(step, float(values.mean()), noise / math.sqrt(len(values)))

    def start(self) -> Level:
        return self.at(int(self.steps[0]))

    def end(self) -> Level:
        return self.at(int(self.steps[-1]))

    def smoothed(self) -> np.ndarray:
        """Returns the mean of each window. The one at index i ends at `steps[i + window - 1]`."""
        return np.convolve(self.values, np.ones(self.window) / self.window, "valid")


def _noise(values: np.ndarray) -> float:
    """Returns the standard deviation of a curve's noise. It comes from neighbours, so that a trend does not count."""
    return math.sqrt(np.mean(np.diff(values) ** 2) / 2) if len(values) > 1 else 0.0
