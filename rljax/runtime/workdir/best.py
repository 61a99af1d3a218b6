"""Which of a run's checkpoints is the best. Its log decides that, so a run of any format has one."""

import json
from collections.abc import Collection
from typing import NamedTuple

from etils import epath


class Scored(NamedTuple):
    """A step, and its eval/score."""

    step: int
    score: float


def logged_scores(workdir: epath.Path) -> list[Scored]:
    """Returns every finite eval/score in a run's log, in the order of their steps."""
    file = workdir / "metrics.jsonl"
    text = file.read_text() if file.exists() else ""
    whole_lines = text.split("\n")[:-1]  # a live run may be in the middle of its last
    evaluated = [json.loads(line) for line in whole_lines if '"eval/score"' in line]
    return [Scored(line["step"], line["eval/score"]) for line in evaluated if line["eval/score"] is not None]


def highest(scores: Collection[Scored]) -> Scored | None:
    """Returns the highest of scores that are in the order of their steps. Of equals, that is the earliest."""
    return max(scores, key=lambda scored: scored.score, default=None)
