"""LMRL Gym's chess endgames. They need python-chess, which is under the GPL and so is an extra: rljax[chess]."""

import dataclasses
import importlib
import random
import shutil
from typing import Any

from rljax.envs.protocol import Step, normalised
from rljax.errors import UsageError, require

State = tuple[Any, int]  # the board, and the seed of Black's moves


def _chess() -> Any:
    try:
        return importlib.import_module("chess")
    except ImportError as error:
        raise UsageError("Chess needs python-chess, which is under the GPL: pip install 'rljax[chess]'.") from error


@dataclasses.dataclass(frozen=True, kw_only=True)
class Endgames:
    """White plays a lone king, and sees the position in FEN. A mate earns 1, and an illegal move costs 1.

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

    def tasks(self, split: str) -> list[dict[str, Any]]:
        chess = _chess()
        rng = random.Random(0)
        found = dict[str, None]()
        while len(found) < (645 if split == "test" else 645 + 4096):
            board = chess.Board(None)
            pieces = "kK" + rng.choice(("Q", "R", "QR", "RR"))
            for piece, square in zip(pieces, rng.sample(chess.SQUARES, len(pieces)), strict=True):
                board.set_piece_at(square, chess.Piece.from_symbol(piece))
            if board.is_valid() and not board.is_game_over():
                found[board.fen()] = None
        return [{"fen": fen} for fen in list(found)[0 if split == "test" else 645 :]]

    def reset(self, task: dict[str, Any], seed: int) -> tuple[State, str]:
        board = _chess().Board(task["fen"])
        return (board, seed), board.board_fen() + "\n"

    def step(self, state: State, action: str) -> Step:
        board = state[0].copy()
        seed = state[1]
        try:
            move = board.parse_san("".join(action.split()))
        except ValueError:
            move = None
        if not move:  # "--" is read as a pass
            return Step(state, board.board_fen() + "\n", -1.0, legal=False, solved=False)
        board.push(move)
        won = board.is_checkmate()
        if not board.is_game_over():
            board.push(self._reply(board, random.Random(f"{seed} {board.fen()}")))
        reward = 1.0 if won else -1.0 if board.is_checkmate() else 0.0
        return Step((board, seed), board.board_fen() + "\n", reward, board.is_game_over(), solved=won)

    def demonstrate(self, state: State, rng: random.Random) -> str:
        board = state[0].copy(stack=False)
        moves = rng.sample(list(board.legal_moves), board.legal_moves.count())
        return board.san(min(moves, key=lambda x: _freedom(board, x)) if rng.random() < self.skill else moves[0])

    def score(self, mean_return: float) -> float:
        return normalised(mean_return, -1, 0.586, 1)

    def _reply(self, board: Any, rng: random.Random) -> Any:
        if not self.engine:
            return rng.choice(list(board.legal_moves))
        uci = importlib.import_module("chess.engine")
        with uci.SimpleEngine.popen_uci(self.engine) as engine:
            return engine.play(board, uci.Limit(time=0.1)).move


def _freedom(board: Any, move: Any) -> float:
    """How well off Black's king is after the move."""
    board.push(move)
    replies = list(board.legal_moves)
    if replies:
        apart = _chess().square_distance(board.king(True), board.king(False))
        result = len(replies) + apart + 50 * any(map(board.is_capture, replies))
    else:
        result = -1 if board.is_check() else 100
    board.pop()
    return result
