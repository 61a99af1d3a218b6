"""How well the scores of steps agree with their labels. Arrays are [N, T] or [N], and `scores` are log-odds."""

import math

import numpy as np
import scipy.special

from rljax.evaluation.accuracy import ratio, separation
from rljax.types import Metrics


def first_error(
    scores: np.ndarray,
    step_ends: np.ndarray,
    step_labels: np.ndarray,
    has_label: np.ndarray,
    correct: np.ndarray,
    *,
    threshold: float = 0.5,
) -> Metrics:
    """ProcessBench's F1 (Zheng et al. 2024, arXiv:2412.06559): the harmonic mean of two accuracies.

    A flawed solution counts if its first wrong step is the first whose probability is below `threshold`, and a clean
    one if it has none below. A label above 0 is a sound step. Solutions with an unlabelled step before any wrong one
    are left out. If that leaves none, the score is the chance that a correct one's last step outscores a wrong one's.
    """
    wrong = has_label & (step_labels <= 0)
    rows = (has_label | ~step_ends | (wrong.cumsum(-1) > 0)).all(-1)
    if not rows.any():
        last = scores[np.arange(len(scores)), step_ends.cumsum(-1).argmax(-1)]
        metrics = separation(last, correct)
        return {"score": metrics["accuracy"], **metrics, "tasks": len(scores)}
    truth = _first(wrong)[rows]
    right = _first(step_ends & (scipy.special.expit(scores) < threshold))[rows] == truth
    sides = [right[truth >= 0], right[truth < 0]]
    a, b = (float(side.mean()) if len(side) else math.nan for side in sides)
    f1, slopes = (2 * a * b / (a + b), 2 * np.square([b, a]) / (a + b) ** 2) if a + b else (0.0, np.zeros(2))
    variances = [x * (1 - x) / max(len(side), 1) for x, side in zip((a, b), sides, strict=True)]
    metrics = {"score": f1, "stderr": math.sqrt(np.square(slopes) @ variances), "f1": f1}
    return metrics | {"flawed_accuracy": a, "clean_accuracy": b, "flawed": len(sides[0]), "tasks": len(truth)}


def squared_error(values: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> Metrics:
    """The mean over `mask`. The score is its negative, so that higher is better."""
    rows = mask.any(-1)
    if not rows.any():
        return {"score": math.nan, "stderr": math.nan, "tasks": 0}
    metrics = ratio("squared_error", np.square(values - targets).sum(-1, where=mask)[rows], mask.sum(-1)[rows])
    return {"score": -metrics["squared_error"], **metrics, "tasks": int(rows.sum())}


def error_of_steps(scores: np.ndarray, step_labels: np.ndarray, has_label: np.ndarray) -> Metrics:
    """For labels that are probabilities or values."""
    return squared_error(scipy.special.expit(scores), step_labels, has_label)


def _first(marks: np.ndarray) -> np.ndarray:
    return np.where(marks.any(-1), marks.argmax(-1), -1)
