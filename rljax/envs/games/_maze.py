"""LMRL Gym's maze."""

import dataclasses
import functools
import random
from typing import Any

from rljax.envs.protocol import Step, normalised

Cell = tuple[int, int]

_MAP = (
    "#############",
    "#.....#.....#",
    "###.#####.###",
    "###.#####.###",
    "###.#####.###",
    "###.......###",
    "######.######",
    "######.######",
    "######.######",
    "#############",
)
_CELLS = [(row, column) for row, line in enumerate(_MAP) for column, mark in enumerate(line) if mark == "."]
_GOAL = (8, 6)
_MOVES = {"move right": (0, 1), "move left": (0, -1), "move up": (-1, 0), "move down": (1, 0)}
_SIDES = dict(zip(_MOVES, ("right", "left", "above", "below"), strict=True))


def _moved(cell: Cell, action: str) -> Cell:
    row = cell[0] + _MOVES[action][0]
    column = cell[1] + _MOVES[action][1]
    return (row, column) if _MAP[row][column] == "." else cell


@functools.cache
def _described(cell: Cell) -> tuple[str, str, str]:
    walls = ", ".join(side for action, side in _SIDES.items() if _moved(cell, action) == cell)
    return f"Row {cell[0]}, ", f"column {cell[1]}. ", f"Walls: {walls}.\n"


@functools.cache
def _distances() -> dict[Cell, int]:
    found = {_GOAL: 0}
    queue = [_GOAL]
    for cell in queue:
        for near in (near for action in _MOVES if (near := _moved(cell, action)) not in found):
            found[near] = found[cell] + 1
            queue.append(near)
    return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class Maze:
    """A move costs 1, the one that reaches the goal nothing, and any other text 4. The limit is 101 turns.

    Attributes:
      partial: shows only the walls, and not the place.
      skill: how often `demonstrate` takes the shortest path. Otherwise it moves at random.
    """

    partial: bool = False
    skill: float = 0.01

    prompt = "Reach row 8, column 6. Reply move left, move right, move up or move down.\n"
    fixed_tasks = True  # the published score is over all of them
    words = (
        prompt,
        *(f"{move}\n" for move in _MOVES),
        *dict.fromkeys(part for cell in _CELLS for part in _described(cell)),
    )

    def tasks(self, split: str) -> list[dict[str, Any]]:
        """Every start, in both splits."""
        return [{"row": row, "column": column} for row, column in _CELLS if (row, column) != _GOAL]

    def reset(self, task: dict[str, Any], seed: int) -> tuple[Cell, str]:
        cell = int(task["row"]), int(task["column"])
        if cell not in _CELLS:
            raise ValueError(f"{cell} is not an open cell of the maze")
        return cell, self._seen(cell)

    def step(self, state: Cell, action: str) -> Step:
        if (action := action.strip()) not in _MOVES:
            return Step(state, self._seen(state), -4.0, legal=False, solved=False)
        cell = _moved(state, action)
        return Step(cell, self._seen(cell), 0.0 if cell == _GOAL else -1.0, cell == _GOAL, solved=cell == _GOAL)

    def demonstrate(self, state: Cell, rng: random.Random) -> str:
        if rng.random() < self.skill:
            return min(_MOVES, key=lambda action: _distances()[_moved(state, action)])
        return rng.choice(list(_MOVES))

    def score(self, mean_return: float) -> float:
        return normalised(mean_return, -101, -83, -25.75 if self.partial else -6.84)

    def _seen(self, cell: Cell) -> str:
        return "".join(_described(cell)[2 * self.partial :])
