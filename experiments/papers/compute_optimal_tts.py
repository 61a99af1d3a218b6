"""Can 1B LLM Surpass 405B LLM? Rethinking Compute-Optimal Test-Time Scaling, arXiv:2502.06703."""

import functools
from collections.abc import Sequence

import numpy as np

from rljax import sampling
from rljax.claims import Arm, Beats, Claim, Trial
from rljax.experiments.papers.tasks import sums
from rljax.types import Metrics

BEST_OF_N = functools.partial(sampling.best_of_n, budget=4)
SEARCHES = [BEST_OF_N, *(functools.partial(fn, budget=4, width=2) for fn in (sampling.beam_search, sampling.dvts))]


def solved(trial: Trial, split: str, searches: Sequence[sums.Search]) -> tuple[np.ndarray, np.ndarray]:
    """Whether each search solves each of some sums, [searches, N]; and their levels of difficulty, from 0 to 3."""
    rows = sums.some_problems(trial, split)
    outcomes = sums.solved(rows, searches, trial.paths["policy"], trial.paths["verifier"], trial.seed)
    return outcomes, np.array([min(sums.difficulty(row["terms"]), 3) for row in rows])


def best_for_each_level(trial: Trial) -> Metrics:
    """Chooses a search for each level on training sums, and scores those choices on held-out ones."""
    outcomes, levels = solved(trial, "train", SEARCHES)
    choices = np.array([outcomes[:, levels == level].sum(-1).argmax() for level in range(4)])
    outcomes, levels = solved(trial, "test", SEARCHES)
    chosen = outcomes[choices[levels], np.arange(len(levels))]
    return {"eval/score": chosen.mean(), "beam": outcomes[1].mean(), "dvts": outcomes[2].mean()}


def best_of_n(trial: Trial) -> Metrics:
    return {"eval/score": solved(trial, "test", [BEST_OF_N])[0].mean()}


MODELS = {"policy": sums.START, "verifier": sums.VERIFIER}

CLAIM = Claim(
    paper="Compute-optimal TTS",
    statement=(
        "Choosing the search method to suit the policy, the verifier and the problem's difficulty solves more than "
        "best-of-N with the same budget."
    ),
    task="Sums of five digits with up to five hard steps. On the hardest sums, a whole sample is unlikely to be right.",
    arms=[
        Arm("The best search for each level", uses=MODELS, measure=best_for_each_level),
        Arm("Best-of-N", uses=MODELS, measure=best_of_n),
    ],
    figure="Held-out accuracy with a budget of 4",
    rule=Beats(0.05),
    shows=["beam", "dvts"],
    note=(
        "A script gives each sum's difficulty, and labels the verifier's steps. There is one policy and one verifier, "
        "so the paper's finding that small models can beat large ones is not reproduced."
    ),
)
