"""Xiangqi-R1: Enhancing Spatial Strategic Reasoning in LLMs for Chinese Chess via RL, arXiv:2507.12215.

Tic-tac-toe stands in for chess. A prompt such as "Ae=" lists the squares that are taken: "A" to "I" for those of the
player to move, and "a" to "i" for the other's. A reply judges the position and names a square, as in "+7".
"""

import functools
import random
import re

import rljax
from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments.papers.tasks import small, staged
from rljax.rewards import weighted

_GAME = rljax.envs.TicTacToe()
_EMPTY = "123456789"
_JUDGEMENTS = {1: "+", 0: "=", -1: "-"}


@functools.cache
def _values(board: str) -> dict[str, int]:
    """The engine: for each legal move, whether it wins, draws or loses under perfect play, as 1, 0 or -1."""
    values = {}
    for square in filter(str.isdigit, board):
        step = _GAME.step(board, square)
        values[square] = int(bool(step.rewards)) if step.done else -max(_values(step.state).values())
    return values


@functools.cache
def _boards() -> list[str]:
    """Every position that can arise, and in which some moves are better than others."""
    boards: list[str] = []
    level = {_EMPTY}
    while level:
        boards += sorted(level)
        steps = [_GAME.step(board, square) for board in level for square in _values(board)]
        level = {str(step.state) for step in steps if not step.done}
    return [board for board in boards if len(set(_values(board).values())) > 1]


def _prompt(board: str) -> str:
    mover = "X" if board.count("X") == board.count("O") else "O"
    taken = [(letter, mark) for letter, mark in zip("abcdefghi", board, strict=True) if not mark.isdigit()]
    return "".join(letter.upper() if mark == mover else letter for letter, mark in taken) + "="


def _best(board: str) -> list[str]:
    values = _values(board)
    return [square for square, value in values.items() if value == max(values.values())]


def _judgement(board: str) -> str:
    return _JUDGEMENTS[max(_values(board).values())]


def positions(split: str, *, validation: bool = False) -> list[Row]:
    return [
        {"prompt": _prompt(board), "board": board} for board in _boards() if small.belongs(board, split, validation)
    ]


def games(split: str, *, annotated: bool = False, validation: bool = False) -> list[Row]:
    """Any legal move. Or, if `annotated`, a true judgement and then a move that is chosen with care half the time."""
    rng = random.Random(split)
    rows = []
    for row in positions(split, validation=validation):
        board = row["board"]
        moves = _best(board) if annotated and rng.random() < 0.5 else list(_values(board))
        judgement = _judgement(board) if annotated else ""
        rows.append({"prompt": row["prompt"], "completion": judgement + rng.choice(moves)})
    return rows


def legal(completions: list[str], board: list[str]) -> list[float]:
    return [float(reply[-1:] in _values(each)) for reply, each in zip(completions, board, strict=True)]


def good(completions: list[str], board: list[str]) -> list[float]:
    """1 for a move that does not lose."""
    return [float(_values(each).get(reply[-1:], -1) >= 0) for reply, each in zip(completions, board, strict=True)]


def best(completions: list[str], board: list[str]) -> list[float]:
    return [float(reply[-1:] in _best(each)) for reply, each in zip(completions, board, strict=True)]


def judged(completions: list[str], board: list[str]) -> list[float]:
    return [float(reply[:1] == _judgement(each)) for reply, each in zip(completions, board, strict=True)]


def well_formed(completions: list[str]) -> list[float]:
    return [float(bool(re.fullmatch(r"[-+=]\d", reply))) for reply in completions]


_REWARDS = {reward.__name__: weighted(reward) for reward in (best, good, legal, judged, well_formed)}
ALL_THREE = staged.arm(
    "Then GRPO",
    shared=2,
    legal=staged.sft(games, 150),
    annotated=staged.sft(rljax.bind(games, annotated=True), 300),
    rl=staged.rl("grpo", positions, _REWARDS, {"steps": 40, "eval.tasks": 256}),
)

CLAIM = Claim(
    paper="Xiangqi-R1",
    statement=(
        "Each stage makes the model stronger: SFT on legal moves, SFT on annotated moves, and GRPO with rewards for "
        "the move, the position's evaluation and the format."
    ),
    task="Positions of tic-tac-toe in which the move matters, with an exact solver as the engine.",
    arms=[
        ALL_THREE,
        staged.as_it_is("Then annotated moves", ALL_THREE.shared, ALL_THREE),
        staged.as_it_is("Legal moves", ALL_THREE.shared.shared, ALL_THREE),
    ],
    figure="Held-out positions in which a best move is played",
    rule=Beats(0.03),
    shows=["eval/rewards/legal", "eval/rewards/judged"],
    note=(
        "Chinese chess is not reproduced, and a script writes the annotations. The abstract does not give the rewards, "
        "so their equal weights are our choice. The two SFT stages are trained once, so their seeds vary only the "
        "evaluation. A held-out position may be a rotation of a training position."
    ),
)
