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
    from_first_error = wrong.cumsum(-1) > 0
    usable = (has_label | ~step_ends | from_first_error).all(-1)
    if not usable.any():
        last_step_scores = scores[np.arange(len(scores)), step_ends.cumsum(-1).argmax(-1)]
        metrics = separation(last_step_scores, correct)
        return {"score": metrics["accuracy"], **metrics, "tasks": len(scores)}

    labelled = _first_true(wrong)[usable]
    predicted = _first_true(step_ends & (scipy.special.expit(scores) < threshold))[usable]
    is_flawed = labelled >= 0
    flawed, flawed_variance = _accuracy((predicted == labelled)[is_flawed])
    clean, clean_variance = _accuracy((predicted == labelled)[~is_flawed])
    f1 = 0.0
    variance = 0.0
    if flawed + clean != 0:
        f1 = 2 * flawed * clean / (flawed + clean)
        slopes = 2 * np.square([clean, flawed]) / (flawed + clean) ** 2  # of the F1, for the delta method
        variance = np.square(slopes) @ [flawed_variance, clean_variance]
    return {
        "score": f1,
        "stderr": math.sqrt(variance),
        "f1": f1,
        "flawed_accuracy": flawed,
        "clean_accuracy": clean,
        "flawed": int(is_flawed.sum()),
        "tasks": len(labelled),
    }


def _accuracy(right: np.ndarray) -> tuple[float, float]:
    """Returns the share that is right and the variance of that share. Both are NaN if there are no cases."""
    if not len(right):
        return math.nan, math.nan
    share = float(right.mean())
    return share, share * (1 - share) / len(right)


def squared_error(values: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> Metrics:
    """Returns the mean squared error over `mask`. The score is its negative, so that higher is better."""
    rows = mask.any(-1)
    if not rows.any():
        return {"score": math.nan, "stderr": math.nan, "tasks": 0}
    metrics = ratio("squared_error", np.square(values - targets).sum(-1, where=mask)[rows], mask.sum(-1)[rows])
    return {"score": -metrics["squared_error"], **metrics, "tasks": int(rows.sum())}


def error_of_steps(scores: np.ndarray, step_labels: np.ndarray, has_label: np.ndarray) -> Metrics:
    """Returns the `squared_error` of the steps' probabilities, for labels that are probabilities or values."""
    return squared_error(scipy.special.expit(scores), step_labels, has_label)


def _first_true(marks: np.ndarray) -> np.ndarray:
    """Returns the index of each row's first true value, or -1 if it has none."""
    return np.where(marks.any(-1), marks.argmax(-1), -1)
