"""A calculator, search over a folder, and a Python runner."""

import ast
import math
import pathlib
import re
import sqlite3
import threading
from collections.abc import Callable

import simpleeval

from rljax.errors import UsageError, require
from rljax.rewards.sandbox import WORKERS, Sandbox

_SUFFIXES = (".txt", ".md", ".rst")
_FUNCTIONS = {"sqrt": math.sqrt, "log": math.log, "exp": math.exp, "abs": abs}


def _power(base: float, exponent: float) -> float:
    rounded = math.pow(base, exponent)  # which overflows at once, where whole numbers would take for ever
    return base**exponent if exponent >= 0 else rounded


def calculator(expression: str) -> str:
    """Does arithmetic."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", expression).translate({ord("\u00d7"): "*", ord("^"): "**"})
    operators = simpleeval.DEFAULT_OPERATORS | {ast.Pow: _power}
    try:
        result = simpleeval.simple_eval(text, operators, _FUNCTIONS, {"pi": math.pi})
        return str(result + 0) if isinstance(result, int) else f"{result:.12g}"
    except Exception as error:  # whatever it is, the expression is at fault
        raise ValueError(f"{expression[:80]!r} cannot be worked out: {error}") from error


def searcher(folder: str, *, passages: int = 3) -> Callable[[str], str]:
    """The tool `search`, over the paragraphs of a folder's .txt, .md and .rst files, by BM25. They must be UTF-8."""
    root = pathlib.Path(folder).expanduser()
    files = sorted(x for x in root.rglob("*") if x.suffix.lower() in _SUFFIXES and x.is_file() and x.name[0] != ".")
    require(folder and files, f"{folder!r} is not a folder with {', '.join(_SUFFIXES)} files to search.")
    index = sqlite3.connect(":memory:", check_same_thread=False)
    lock = threading.Lock()
    index.execute("create virtual table passages using fts5(file, text, tokenize='porter unicode61')")
    for file in files:
        try:
            paragraphs = re.split(r"\n\s*\n", file.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise UsageError(f"{file} is not UTF-8 text. Save it as that.") from error
        rows = [(file.relative_to(root).as_posix(), " ".join(text.split())) for text in paragraphs if text.strip()]
        index.executemany("insert into passages values (?, ?)", rows)

    def search(query: str) -> str:
        """Finds passages in the documents."""
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:64]) or '""'
        with lock:
            found = index.execute(
                "select * from passages(?) order by rank, rowid limit ?", (words, passages)
            ).fetchall()
        return "\n\n".join(f"[{file}] {text}" for file, text in found) or "Nothing was found."

    return search


def python_runner(*, seconds: float = 10.0, megabytes: int = 512, unsafe: bool = False) -> Callable[[str], str]:
    """The tool `python`, which runs each program afresh in the sandbox; or if `unsafe`, without one."""
    sandbox = Sandbox(seconds, megabytes, unsafe)
    sandbox.check()

    def python(code: str) -> str:
        """Runs a Python program, and gives what it prints."""
        return sandbox.run(code)[1] or "It printed nothing."

    python.workers = WORKERS  # type: ignore[attr-defined]
    return python
