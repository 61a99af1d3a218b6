"""Scoring a batch in many processes: each takes some whole groups, and all learn every score."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from rljax import hosts
from rljax.rewards.failures import Failure
from rljax.rewards.scorer import Scorer, Scores, TrainerState


def score_in_shares(scorer: Scorer, columns: Mapping[str, list[Any]], state: TrainerState, group_size: int) -> Scores:
    if jax.process_count() == 1:
        return scorer(columns, state, group_size)
    everything = list(range(len(columns["completions"])))

    def score(rows: list[int]) -> list[dict[str, Any]]:
        mine = {name: [values[i] for i in rows] for name, values in columns.items()}
        return hosts.gather_results(lambda: vars(scorer(mine, state, group_size)))

    if scorer.uses_models:
        # They lie on all devices, so every process must run every row. The first one's scores count.
        return _joined([everything], score(everything)[:1])
    groups = np.array_split(np.reshape(everything, (-1, group_size)), jax.process_count())
    shares = [share.ravel().tolist() for share in groups]
    parts = score(shares[jax.process_index()])
    # A process that failed on all its rows has met bad rows or bad luck, or is broken. It tries again beside another.
    for process, (rows, part) in enumerate(zip(shares, parts, strict=True)):
        if names := [name for name, failures in part["failures"].items() if rows and len(failures) == len(rows)]:
            other = (process + 1) % len(shares)
            again = score(rows[:group_size] if jax.process_index() in (process, other) else [])
            for name in names:
                if len(again[other]["failures"][name]) < len(again[process]["failures"][name]) == group_size:
                    raise hosts.SharedError(
                        f"The reward {name!r} failed on every row in process {process}, though process {other} can "
                        f"score them. The first: {Failure(*part['failures'][name]['0']).cause}"
                    )
    return _joined(shares, parts)


def _joined(shares: list[list[int]], parts: list[dict[str, Any]]) -> Scores:
    """From each share's scores as JSON has them."""
    names = list(parts[0]["values"])
    values = {name: np.array([x for part in parts for x in part["values"][name]], np.float32) for name in names}
    scores = Scores(values, {name: {} for name in names}, collections.defaultdict(list), [])
    for rows, part in zip(shares, parts, strict=True):
        for name in names:
            scores.failures[name] |= {rows[int(i)]: Failure(*x) for i, x in part["failures"][name].items()}
        scores.extras.extend(part["extras"])
        for name, logged in part["metrics"].items():
            scores.metrics[name] += logged
    return scores
