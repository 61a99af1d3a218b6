"""The tools that ship with rljax. A tool's docstring is what the model is told about it."""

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
    rounded = math.pow(base, exponent)  # on 9**9**9 this overflows at once, where exact integers would take for ever
    return base**exponent if exponent >= 0 else rounded


def calculator(expression: str) -> str:
    """Does arithmetic."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", expression)  # separators of thousands
    text = text.replace("\N{MULTIPLICATION SIGN}", "*").replace("^", "**")
    operators = simpleeval.DEFAULT_OPERATORS | {ast.Pow: _power}
    try:
        ast.parse(text.strip(), mode="eval")  # of several lines, simpleeval would work out only the first
        result = simpleeval.simple_eval(text, operators, _FUNCTIONS, {"pi": math.pi})
        return str(int(result)) if isinstance(result, int) else f"{result:.12g}"
    except Exception as error:  # whatever it is, the expression is at fault
        raise ValueError(f"{expression[:80]!r} cannot be worked out: {error}") from error


def searcher(folder: str, *, passages: int = 3) -> Callable[[str], str]:
    """Makes the tool `search`, which ranks the paragraphs of a folder's .txt, .md and .rst files by BM25.

    It returns the best `passages` of them. The files must be UTF-8.
    """
    index = _index_paragraphs(folder)
    lock = threading.Lock()

    def search(query: str) -> str:
        """Finds passages in the documents."""
        words = re.findall(r"\w+", query)[:64]
        any_word = " OR ".join(f'"{word}"' for word in words) or '""'  # quoted, so that none is read as an operator
        with lock:
            cursor = index.execute("select * from passages(?) order by rank, rowid limit ?", (any_word, passages))
            found = cursor.fetchall()
        return "\n\n".join(f"[{file}] {text}" for file, text in found) or "Nothing was found."

    return search


def _index_paragraphs(folder: str) -> sqlite3.Connection:
    root = pathlib.Path(folder).expanduser()
    files = sorted(filter(_is_document, root.rglob("*")))
    require(folder and files, f"{folder!r} is not a folder with {', '.join(_SUFFIXES)} files to search.")
    index = sqlite3.connect(":memory:", check_same_thread=False)
    index.execute("create virtual table passages using fts5(file, text, tokenize='porter unicode61')")
    for file in files:
        try:
            paragraphs = re.split(r"\n\s*\n", file.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise UsageError(f"{file} is not UTF-8 text. Convert it to UTF-8.") from error
        rows = [(file.relative_to(root).as_posix(), " ".join(text.split())) for text in paragraphs if text.strip()]
        index.executemany("insert into passages values (?, ?)", rows)
    return index


def _is_document(path: pathlib.Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file() and not path.name.startswith(".")


def python_runner(*, seconds: float = 10.0, megabytes: int = 512, unsafe: bool = False) -> Callable[[str], str]:
    """Makes the tool `python`, which runs each program afresh in the sandbox; or if `unsafe`, without one."""
    sandbox = Sandbox(seconds, megabytes, unsafe)
    sandbox.check()

    def python(code: str) -> str:
        """Runs a Python program, and gives what it prints."""
        _, printed = sandbox.run(code)
        return printed or "It printed nothing."

    python.workers = WORKERS  # type: ignore[attr-defined]
    return python
