"""An evaluation of several data sets: each one's own score, and the one score that stands for the run."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from rljax.data import sets
from rljax.types import Metrics

Summarise = Callable[[np.ndarray], Metrics]  # the metrics of the tasks at some places, among them "score" and "stderr"

_OF_EACH_SET = ("score", "stderr", "tasks", "failures", "unscored")  # and pass@k


@dataclasses.dataclass(frozen=True)
class SetScores:
    """Summarises an evaluation set by set.

    Each set adds "score/NAME" and the like. The metrics without a name are those of all the tasks of the sets that are
    `trained` on, or of every set if none of those has a score. "in_score/NAME" says which sets these are.

    Attributes:
      trained: the names of the sets that get a share of training.
      pooled: makes the metrics without a name those of every set, as for a run of format 1.
    """

    trained: Collection[str]
    pooled: bool = False

    def __call__(self, summarise: Summarise, names: Sequence[str]) -> Metrics:
        """Returns the metrics of the tasks whose sets have these `names`, one for each task."""
        of_task = np.array(names, object)
        by_set = {name: summarise(np.flatnonzero(of_task == name)) for name in sorted(set(names) - {sets.UNNAMED})}
        own = {
            f"{key}/{name}": value
            for name, metrics in by_set.items()
            for key, value in metrics.items()
            if key in _OF_EACH_SET or key.startswith("pass@")
        }
        if self.pooled or not by_set:
            return summarise(np.arange(len(names))) | own

        scored = [name for name, metrics in by_set.items() if not math.isnan(metrics["score"])]
        # If an outage has cost the trained sets their scores, the others must not choose the best checkpoint.
        trained = [name for name in by_set if name in self.trained]
        counts = any(name in scored or by_set[name].get("unavailable") for name in trained)
        counted = trained if counts else list(by_set)
        metrics = summarise(np.flatnonzero([name in counted for name in names]))
        return metrics | own | {f"in_score/{name}": int(name in counted) for name in by_set}
