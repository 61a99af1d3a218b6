"""LMRL Gym's chess endgames. They need python-chess, which is under the GPL and so is in the extra `chess`."""

import dataclasses
import importlib
import random
import shutil
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from rljax.data.json_rows import Row
from rljax.envs.games._lmrl_score import normalised_score
from rljax.envs.protocol import Step
from rljax.errors import UsageError, require

if TYPE_CHECKING:
    from chess import Board, Move

_TEST_POSITIONS = 645
_TRAIN_POSITIONS = 4096


class State(NamedTuple):
    board: "Board"
    seed: int  # of Black's moves


def _chess() -> ModuleType:
    try:
        return importlib.import_module("chess")
    except ImportError as error:
        raise UsageError(
            "Chess needs python-chess, which is under the GPL. Install rljax with the extra `chess`."
        ) from error


@dataclasses.dataclass(frozen=True, kw_only=True)
class Endgames:
    """LMRL Gym's chess endgames, in which the model plays White against a lone king. They need the extra `chess`.

    The model sees the position in FEN. A mate earns 1, and an illegal move costs 1.

    Attributes:
      engine: a UCI program, such as stockfish, that plays Black for 0.1 s a move. By default, Black moves at random.
      skill: how often `demonstrate` mates or else hems the king in. Otherwise it moves at random.
    """

    engine: str = ""
    skill: float = 0.45

    prompt = "You are White. Mate the king. Reply with a move in algebraic notation.\n"
    words = (prompt,)

    def __post_init__(self) -> None:
        _chess()
        require(not self.engine or shutil.which(self.engine), f"There is no chess engine {self.engine!r}.")

    def tasks(self, split: str) -> list[Row]:
        """Random positions. The first of one fixed sequence are held out, and the next are for training."""
        if split == "test":
            positions = _positions(_TEST_POSITIONS)
        else:
            positions = _positions(_TEST_POSITIONS + _TRAIN_POSITIONS)[_TEST_POSITIONS:]
        return [{"fen": fen} for fen in positions]

    def reset(self, task: Row, seed: int) -> tuple[State, str]:
        board = _chess().Board(task["fen"])
        return State(board, seed), _observation(board)

    def fork(self, state: State) -> State:
        """A replay would ask the engine again."""
        return State(state.board.copy(), state.seed)

    def step(self, state: State, action: str) -> Step:
        board = state.board.copy()
        try:
            move = board.parse_san("".join(action.split()))
        except ValueError:
            move = None
        if not move:  # "--" is parsed as a null move, which is false too
            return Step(state, _observation(board), -1.0, legal=False, solved=False)
        board.push(move)
        won = board.is_checkmate()
        reward = float(won)
        if not board.is_game_over():
            board.push(self._blacks_move(board, random.Random(f"{state.seed} {board.fen()}")))
            if board.is_checkmate():
                reward = -1.0
        return Step(State(board, state.seed), _observation(board), reward, board.is_game_over(), solved=won)

    def demonstrate(self, state: State, rng: random.Random) -> str:
        board = state.board.copy(stack=False)
        shuffled = rng.sample(list(board.legal_moves), board.legal_moves.count())
        if rng.random() < self.skill:
            return board.san(min(shuffled, key=lambda move: _blacks_freedom(board, move)))
        return board.san(shuffled[0])

    def score(self, mean_return: float) -> float:
        return normalised_score(mean_return, worst=-1, average=0.586, best=1)

    def _blacks_move(self, board: "Board", rng: random.Random) -> "Move":
        if not self.engine:
            return rng.choice(list(board.legal_moves))
        uci = importlib.import_module("chess.engine")
        with uci.SimpleEngine.popen_uci(self.engine) as engine:
            return engine.play(board, uci.Limit(time=0.1)).move


def _positions(count: int) -> list[str]:
    """The first `count` different positions of a fixed random sequence, in FEN."""
    chess = _chess()
    rng = random.Random(0)
    positions: dict[str, None] = {}  # an ordered set
    while len(positions) < count:
        board = chess.Board(None)
        pieces = "kK" + rng.choice(("Q", "R", "QR", "RR"))
        for piece, square in zip(pieces, rng.sample(chess.SQUARES, len(pieces)), strict=True):
            board.set_piece_at(square, chess.Piece.from_symbol(piece))
        if board.is_valid() and not board.is_game_over():
            positions[board.fen()] = None
    return list(positions)


def _observation(board: "Board") -> str:
    return board.board_fen() + "\n"


def _blacks_freedom(board: "Board", move: "Move") -> float:
    """A heuristic for how well off Black's king is after White's move. It is lowest for a mate."""
    chess = _chess()
    board.push(move)
    replies = list(board.legal_moves)
    if board.is_checkmate():
        freedom = -1
    elif not replies:  # stalemate
        freedom = 100
    else:
        freedom = len(replies) + chess.square_distance(board.king(chess.WHITE), board.king(chess.BLACK))
        if any(map(board.is_capture, replies)):
            freedom += 50
    board.pop()
    return freedom
