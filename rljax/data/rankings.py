"""Which responses of a ranking win against which."""

import collections
from typing import Any

from rljax.data.json_rows import Row
from rljax.data.values import brief, sequence


def comparisons(row: Row) -> list[list[int]]:
    """Returns a ranking's [winner, loser] indices: those that it lists, or else every pair with unequal scores."""
    if row.get("comparisons") is not None:
        return row["comparisons"]
    scores = row["scores"]
    return [[i, j] for i, score in enumerate(scores) for j, other in enumerate(scores) if score > other]


def winners_and_losers(row: Row) -> tuple[set[int], set[int]]:
    """Returns the indices of the responses that win any of a ranking's `comparisons`, and of those that lose any."""
    if row.get("comparisons") is not None:
        return {winner for winner, _ in row["comparisons"]}, {loser for _, loser in row["comparisons"]}
    scores = row["scores"]
    lowest = min(scores)
    highest = max(scores)
    winners = {i for i, score in enumerate(scores) if score > lowest}
    losers = {i for i, score in enumerate(scores) if score < highest}
    return winners, losers


def wins_less_losses(pairs: list[list[int]], count: int) -> list[float]:
    """Scores each of `count` responses by some [winner, loser] pairs."""
    wins = collections.Counter(winner for winner, _ in pairs)
    losses = collections.Counter(loser for _, loser in pairs)
    return [float(wins[i] - losses[i]) for i in range(count)]


def read_comparisons(value: Any, count: int) -> list[list[int]]:
    """Reads the column `comparisons` of a row with `count` responses. Raises ValueError."""
    pairs = [] if value in ([], "[]") else sequence(value, "comparisons")
    for pair in pairs:
        is_pair = isinstance(pair, list) and len(pair) == 2 and pair[0] != pair[1]
        if not is_pair or any(index not in range(count) for index in pair):
            raise ValueError(f"'comparisons' must be [winner, loser] places from 0 to {count - 1}, not {brief(pair)}")
    return [[int(winner), int(loser)] for winner, loser in pairs]  # a table may hold 1 as 1.0
