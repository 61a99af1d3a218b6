"""Drives reasoning-gym's generators, and guards its scorers. It runs as a `Worker`."""

import ast
import decimal
import fractions
import functools
import json
import math
import random
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from reasoning_gym.factory import CURRICULA, DATASETS

from rljax import serving
from rljax.errors import UsageError, require, unknown

_REFUSED = {
    "codeio": "it makes its puzzles by running model-written programs",
    "composite": "it is a mixture, and those are written as 'countdown:3,maze:1'",
}
# These scorers pass an answer to `eval`, to read a Python list.
_READ_LISTS = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
# SymPy's parser ends in `eval` too. With no quotes, attributes or other names, an answer can only do sums.
_ARITHMETIC = re.compile(r"(?!.*(?:\*\*|//))[-+*/() 0-9]+")
_ALGEBRA = re.compile(r"(?:[-+*/() ]|\d+(?:\.\d+)?|\b(?:[A-Za-z]|a?(?:sin|cos|tan)h?|exp|log|ln|sqrt|Abs|pi)\b)++")
# Where tasks with many right answers keep one.
_EXAMPLES = ("possible_answer", "example_answer", "example_correct_answer")


def _prepare() -> None:
    for task in _READ_LISTS:
        dataset_class, _ = DATASETS[task]
        vars(sys.modules[dataset_class.__module__])["eval"] = ast.literal_eval


def _answer(verb: str, *arguments: Any) -> tuple[object, str]:
    """Serves a request to "make" or to "score". Returns (the result, ""), or (None, the reason for refusing)."""
    try:
        with decimal.localcontext():  # one task changes the precision
            result = _make(*arguments) if verb == "make" else _score(*arguments)
    except UsageError as error:
        return None, str(error)
    return result, ""


def _dataset(task: str, level: int, size: int, seed: int) -> Any:
    require(task not in _REFUSED, f"The task {task!r} is refused: {_REFUSED.get(task)}.")
    if task not in DATASETS:
        raise unknown("reasoning-gym task", task, set(DATASETS) - set(_REFUSED))
    dataset, config = DATASETS[task]
    try:
        if task not in CURRICULA or task == "knight_swap":  # its curriculum fails its own validation
            return dataset(config(size=size, seed=seed))
        curriculum = CURRICULA[task]()
        curriculum.set_global_level(level)
        return dataset(curriculum.generate_configuration({"size": size, "seed": seed}))
    except Exception as error:
        raise UsageError(f"reasoning-gym cannot set up {task} at level {level}: {error!r}.") from error


@functools.cache
def _scorer(task: str, level: int) -> Callable[[str, dict[str, Any]], float]:
    return _dataset(task, level, 1, 0).score_answer


def _make(task: str, level: int, count: int, seed: int, time_limit: float) -> list[dict[str, Any]]:
    tries = 4 * count + 20
    dataset = _dataset(task, level, tries, seed)
    rows = []
    failure = ""
    for index in range(tries):
        serving.limit(time_limit)
        random.seed(seed + index)  # one task draws from the global generator
        try:
            rows.append(_row(task, level, dataset[index], time_limit))
        except Exception as error:  # Generators give up on some seeds.
            failure = repr(error)
        if len(rows) == count:
            return rows
    raise UsageError(f"reasoning-gym made {len(rows)} of {count} {task} puzzles of level {level}. It said: {failure}.")


def _row(task: str, level: int, item: dict[str, Any], time_limit: float) -> dict[str, Any]:
    """Turns a generated puzzle into a row. It raises if the puzzle's own answer does not get full marks."""
    answer = _literal(item["answer"])
    metadata = _literal(item["metadata"])
    answer = answer.strip() if isinstance(answer, str) else answer
    if task == "time_intervals":  # these hold today's date, and its scorer does not read them
        del metadata["start_time"], metadata["end_time"]
    # A Python literal, since scorers count on the tuples, sets and whole-number keys that JSON would lose.
    entry = repr({"answer": answer, "metadata": metadata})
    row = {"question": item["question"], "task": task, "level": level, "entry": entry}
    candidates = [answer, *map(metadata.get, _EXAMPLES)]
    solution = next((candidate for candidate in candidates if candidate is not None), None)
    if solution is not None:
        text = solution if isinstance(solution, str) else json.dumps(solution)
        require(text and _score(task, level, entry, text, time_limit) == 1, "its own answer is scored as wrong")
        row["solution"] = f"<answer>{text}</answer>"  # a whole reply, since some methods imitate it
    return row


def _literal(value: Any) -> Any:
    """Converts a value to types whose `repr` can be read back by `ast.literal_eval`. Any other becomes a string."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {_literal(key): _literal(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_literal, value))
    plain = value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
    return value if plain else str(value)


def _score(task: str, level: int, entry: str, answer: str, time_limit: float) -> float:
    scorer = _scorer(task, level)
    try:
        puzzle = ast.literal_eval(entry)
    except (ValueError, SyntaxError) as error:
        raise UsageError(f"The entry of a {task} puzzle is not a Python literal: {str(entry)[:80]!r}.") from error
    serving.limit(time_limit)
    try:
        score = float(scorer(answer, puzzle)) if _admitted(task, answer, puzzle) else 0.0
    except Exception:  # Some scorers raise on an answer that they cannot read. Left unscored, it would cost nothing.
        return 0.0
    return min(score, 1.0) if score > 0 else 0.0  # which also turns NaN into 0


def _admitted(task: str, answer: str, puzzle: dict[str, Any]) -> bool:
    """Keeps from a scorer the answers that it would run as code, and wrong ones that it gives full marks."""
    match task:
        case "countdown":
            return bool(_ARITHMETIC.fullmatch(answer))
        case "simple_integration" | "intermediate_integration" | "polynomial_multiplication":
            return bool(_ALGEBRA.fullmatch(answer))
        case "puzzle24":  # takes any four numbers
            numbers = sorted(map(int, re.findall(r"\d+", answer)))
            return bool(_ARITHMETIC.fullmatch(answer)) and numbers == sorted(puzzle["metadata"]["numbers"])
        case "game_of_life_halting":  # takes any text
            return answer.lower() == puzzle["answer"].lower()
        case "propositional_logic":  # takes a premise for a conclusion
            premises = [re.sub(r"[()\s]", "", premise) for premise in puzzle["metadata"]["premises"]]
            return re.sub(r"[()\s]", "", answer) not in premises
        case "coin_flip":  # takes any prefix, such as "0"
            return math.isclose(fractions.Fraction(answer), fractions.Fraction(puzzle["answer"]), abs_tol=1e-4)
        case "complex_arithmetic" | "number_sorting":  # find NaN close to everything
            return "nan" not in answer.lower()
    return True


if __name__ == "__main__":
    serving.serve(_answer, _prepare)
