"""Which of a run's checkpoints is the best. Its log decides that, so a run of any format has one."""

from collections.abc import Collection
from typing import NamedTuple

from etils import epath

from rljax.runtime.workdir import metrics_log


class Scored(NamedTuple):
    """A step, and its eval/score."""

    step: int
    score: float


def logged_scores(workdir: epath.Path) -> list[Scored]:
    """Returns every finite eval/score in a run's log, in the order of their steps."""
    evaluated = [line for line in metrics_log.read(workdir) if line.get("eval/score") is not None]
    return [Scored(line["step"], line["eval/score"]) for line in evaluated]


def highest(scores: Collection[Scored]) -> Scored | None:
    """Returns the highest of scores that are in the order of their steps. Of equals, that is the earliest."""
    return max(scores, key=lambda scored: scored.score, default=None)
