"""Scoring a batch in many processes: each takes some whole groups, and all learn every score."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from rljax import hosts
from rljax.rewards._calling import Columns, Scores
from rljax.rewards.failures import Failure
from rljax.rewards.scorer import Scorer, TrainerState


def score_in_shares(scorer: Scorer, columns: Columns, state: TrainerState, group_size: int) -> Scores:
    """Returns what `scorer(columns, state, group_size)` would. All the group's processes must call it alike."""
    if hosts.count() == 1:
        return scorer(columns, state, group_size)

    def score_and_gather(rows: list[int]) -> list[Scores]:
        """Scores these rows here, and returns every process's scores of its own."""
        share = {name: [values[row] for row in rows] for name, values in columns.items()}
        gathered = hosts.gather_results(lambda: vars(scorer(share, state, group_size)))
        return list(map(_from_json, gathered))

    all_rows = list(range(len(columns["completions"])))
    if scorer.uses_models or scorer.has_whole_set_rewards:
        # A model lies on all the group's devices, and a set cannot be split. So every process runs every row, and the
        # first one's scores count.
        return _concatenate(score_and_gather(all_rows)[:1])
    groups = np.reshape(all_rows, (-1, group_size))
    shares = [share.ravel().tolist() for share in np.array_split(groups, hosts.count())]
    parts = score_and_gather(shares[hosts.index()])
    for process, (rows, part) in enumerate(zip(shares, parts, strict=True)):
        _check_not_broken(process, rows, part, group_size, score_and_gather)
    return _concatenate(parts)


def _check_not_broken(
    process: int, rows: list[int], part: Scores, group_size: int, score_and_gather: Callable[[list[int]], list[Scores]]
) -> None:
    """Stops the run if a reward fails in one process on rows that another can score.

    A process that failed on all of its rows has met bad rows or bad luck, or it is broken, as by a missing package.
    To tell which, it and the next process both score its first group again.
    """
    suspects = [name for name, failures in part.failures.items() if rows and len(failures) == len(rows)]
    if not suspects:
        return
    other = (process + 1) % hosts.count()
    again = score_and_gather(rows[:group_size] if hosts.index() in (process, other) else [])
    for name in suspects:
        fails_again = len(again[process].failures[name]) == group_size
        if fails_again and len(again[other].failures[name]) < group_size:
            raise hosts.SharedError(
                f"The reward {name!r} failed on every row in process {hosts.process_at(process)}, though process "
                f"{hosts.process_at(other)} can score them. The first: {part.failures[name][0].cause}"
            )


def _from_json(fields: dict[str, Any]) -> Scores:
    """Undoes what JSON does to `Scores`: it makes lists of arrays and tuples, and strings of row numbers."""
    values = {name: np.array(scores, np.float32) for name, scores in fields["values"].items()}
    failures = {}
    for name, by_row in fields["failures"].items():
        failures[name] = {int(row): Failure(*failure) for row, failure in by_row.items()}
    return Scores(values, failures, fields["metrics"], fields["extras"])


def _concatenate(parts: list[Scores]) -> Scores:
    """Joins the scores of consecutive shares of a batch."""
    names = list(parts[0].values)
    whole = Scores(
        values={name: np.concatenate([part.values[name] for part in parts]) for name in names},
        failures={name: {} for name in names},
        metrics=collections.defaultdict(list),
        extras=[],
    )
    for part in parts:
        first_row = len(whole.extras)
        for name in names:
            whole.failures[name] |= {first_row + row: failure for row, failure in part.failures[name].items()}
        for name, logged in part.metrics.items():
            whole.metrics[name] += logged
        whole.extras.extend(part.extras)
    return whole
