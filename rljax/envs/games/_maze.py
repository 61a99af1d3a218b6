"""LMRL Gym's maze."""

import dataclasses
import functools
import random

from rljax.data.json_rows import Row
from rljax.envs.games._lmrl_score import normalised_score
from rljax.envs.protocol import Step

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
    """The cell after a move, which is the same one if a wall is in the way."""
    down, right = _MOVES[action]
    row = cell[0] + down
    column = cell[1] + right
    return (row, column) if _MAP[row][column] == "." else cell


@functools.cache
def _described(cell: Cell) -> tuple[str, str, str]:
    """The three phrases of an observation: the row, the column and the walls."""
    walls = ", ".join(side for action, side in _SIDES.items() if _moved(cell, action) == cell)
    return f"Row {cell[0]}, ", f"column {cell[1]}. ", f"Walls: {walls}.\n"


@functools.cache
def _distances() -> dict[Cell, int]:
    """The moves from each cell to the goal, by breadth-first search."""
    distances = {_GOAL: 0}
    queue = [_GOAL]
    for cell in queue:
        for action in _MOVES:
            neighbour = _moved(cell, action)
            if neighbour not in distances:
                distances[neighbour] = distances[cell] + 1
                queue.append(neighbour)
    return distances


@dataclasses.dataclass(frozen=True, kw_only=True)
class Maze:
    """LMRL Gym's maze, in which the model walks to a goal.

    A move costs 1, the one that reaches the goal nothing, and any other text 4. The limit is 101 turns.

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

    def tasks(self, split: str) -> list[Row]:
        """A task for each starting cell, in either split."""
        return [{"row": row, "column": column} for row, column in _CELLS if (row, column) != _GOAL]

    def reset(self, task: Row, seed: int) -> tuple[Cell, str]:
        cell = int(task["row"]), int(task["column"])
        if cell not in _CELLS:
            raise ValueError(f"{cell} is not an open cell of the maze")
        return cell, self._observation(cell)

    def step(self, state: Cell, action: str) -> Step:
        move = action.strip()
        if move not in _MOVES:
            return Step(state, self._observation(state), -4.0, legal=False, solved=False)
        cell = _moved(state, move)
        won = cell == _GOAL
        return Step(cell, self._observation(cell), 0.0 if won else -1.0, done=won, solved=won)

    def demonstrate(self, state: Cell, rng: random.Random) -> str:
        if rng.random() < self.skill:
            return min(_MOVES, key=lambda action: _distances()[_moved(state, action)])
        return rng.choice(list(_MOVES))

    def score(self, mean_return: float) -> float:
        return normalised_score(mean_return, worst=-101, average=-83, best=-25.75 if self.partial else -6.84)

    def _observation(self, cell: Cell) -> str:
        row, column, walls = _described(cell)
        return walls if self.partial else row + column + walls
