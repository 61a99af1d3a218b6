"""The normalised score of LMRL Gym (Abdulhai et al. 2023, arXiv:2311.18232)."""


def normalised_score(mean_return: float, *, worst: float, average: float, best: float) -> float:
    """Maps a mean return to 0 at `worst`, 50 at the data set's `average` and 100 at `best`. It is not clipped."""
    span = average - worst if mean_return < average else best - average
    return 50 + 50 * (mean_return - average) / span
