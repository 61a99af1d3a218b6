"""An evaluation of several data sets: each one's own score, and the one score that stands for the run."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from rljax.data import sets
from rljax.types import Metrics

Summarise = Callable[[np.ndarray], Metrics]  # the metrics of the tasks at some places, among them "score" and "stderr"

_OF_EACH_SET = ("score", "stderr", "tasks", "failures", "unscored")  # and pass@k
_AVERAGED = ("score", "return")  # and pass@k


@dataclasses.dataclass(frozen=True)
class SetScores:
    """Summarises an evaluation set by set.

    Each set adds "score/NAME" and the like. The metrics without a name are those of the sets that are `trained` on, or
    of all if none of those was evaluated. In their "score" each of these sets counts equally, as "weight/NAME" says.

    Attributes:
      trained: the names of the sets that get a share of training.
      pooled: makes the metrics without a name those of all the tasks together, as for a run of format 1.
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

        # A set that cannot be scored is left out. One that an outage has cost is not, or the mean would jump.
        scored = [name for name, each in by_set.items() if not math.isnan(each["score"]) or each.get("unavailable")]
        counted = [name for name in scored if name in self.trained] or scored or list(by_set)
        metrics = summarise(np.flatnonzero([name in counted for name in names]))
        for key in metrics:
            if key in _AVERAGED or key.startswith("pass@"):
                metrics[key] = float(np.mean([by_set[name].get(key, math.nan) for name in counted]))
        metrics["stderr"] = math.hypot(*(by_set[name]["stderr"] for name in counted)) / len(counted)
        return metrics | own | {f"weight/{name}": float(name in counted) / len(counted) for name in by_set}
