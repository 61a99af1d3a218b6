"""Making preference pairs from the scores of sampled responses."""

import numpy as np


def best_over_worst(scores: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Returns `beats` [P, G, G], with one pair for each group whose valid `scores` [P, G] are not all equal."""
    best = np.where(valid, scores, -np.inf).argmax(-1)
    worst = np.where(valid, scores, np.inf).argmin(-1)
    beats = np.zeros((*valid.shape, valid.shape[1]), bool)
    beats[np.arange(len(scores)), best, worst] = best != worst
    return beats
