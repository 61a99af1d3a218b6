"""Making and scoring reasoning-gym's puzzles, in a worker process.

Its generators iterate over sets and seed global state, so they need a hash seed and a process of their own. Its scorers
can stall on an answer such as 9**9**9, and only a process can be stopped for sure.
"""

import functools
import importlib.metadata
import math
from collections.abc import Callable, Sequence
from typing import Any

from rljax.data.json_rows import Row
from rljax.data.values import Text
from rljax.errors import UsageError, require
from rljax.marks import checks_rows
from rljax.rewards._reply_text import answer_text
from rljax.rewards._workers import Died, Worker

_VERSION = "0.1.25"  # the worker's guards cover its scorers, and no others
_SECONDS_TO_MAKE = 60.0
_WORKER = Worker("_puzzles_worker.py", "reasoning-gym")


def _check_rows(rows: Sequence[Row], *, time_limit: float = 5.0, **_: object) -> None:
    """Scores a reply to one puzzle of each task and level, so that one which has no scorer is refused."""
    examples = {(row.get("task"), row.get("level")): row["entry"] for row in rows if row.get("entry")}
    for (task, level), entry in examples.items():
        puzzle_answer(["<answer>0</answer>"], [task], [level], [entry], time_limit=time_limit)


@checks_rows(_check_rows)
def puzzle_answer(
    completions: Sequence[Text],
    task: Sequence[str | None],
    level: Sequence[int | None],
    entry: Sequence[str | None],
    *,
    time_limit: float = 5.0,
    log_metric: Callable[[str, float], None] | None = None,
    **_: object,
) -> list[float | None]:
    """Scores what a reply has in its last <answer></answer> with its reasoning-gym task's own scorer, from 0 to 1.

    Args:
        completions: Strings, or lists of chat messages of which the last assistant message is graded.
        task: For each reply, the name of its task.
        level: For each reply, its level in the task's curriculum.
        entry: For each reply, what the scorer needs to know of the puzzle, as the `puzzles` experiment writes it.
        time_limit: CPU seconds for one answer. One that needs more scores 0.0, as does a reply without an answer.
        log_metric: Receives this call's count of time-outs.

    Returns:
        One score a reply, or None where a row has no entry.
    """
    require(0 < time_limit < math.inf, f"`time_limit` must be a positive number of seconds, got {time_limit}.")
    scores: list[float | None] = []
    timeouts = 0
    for completion, row_task, row_level, row_entry in zip(completions, task, level, entry, strict=True):
        if not row_entry:
            scores.append(None)
            continue
        answer = tagged_answer(completion)
        if not answer:
            scores.append(0.0)
            continue
        try:
            scores.append(_ask("score", row_task, row_level, row_entry, answer, time_limit))
        except TimeoutError:
            scores.append(0.0)
            timeouts += 1
        except Died:  # The answer crashed the scorer, as one that fills its memory can.
            scores.append(0.0)
    if log_metric is not None:
        log_metric("puzzle_answer/timeouts", float(timeouts))
    return scores


def tagged_answer(completion: Text) -> str:
    """Returns the text in a reply's last <answer></answer>, or "" if it has none."""
    before, _, _ = answer_text(completion).rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return answer.strip() if opened else ""


def make_puzzles(task: str, level: int, count: int, seed: int) -> list[Row]:
    """Makes rows with `question`, the columns that `puzzle_answer` takes, and `solution` where there is one."""
    try:
        return _ask("make", task, level, count, seed, _SECONDS_TO_MAKE)
    except TimeoutError as error:
        raise UsageError(
            f"A {task} puzzle of level {level} takes over {_SECONDS_TO_MAKE:.0f} s to make. Choose lower levels."
        ) from error


def _ask(*request: object) -> Any:
    _check_version()
    result, error = _WORKER.ask(*request)
    require(not error, error)
    return result


@functools.cache
def _check_version() -> None:
    try:
        found = importlib.metadata.version("reasoning-gym")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    require(
        found == _VERSION,
        f"Puzzles need reasoning-gym {_VERSION}, and found {found}. Install rljax with the extra `puzzles`.",
    )
