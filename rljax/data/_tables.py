"""Rows from CSV and its relatives. Every cell stays text, unless it is a whole list of chat messages."""

import ast
import contextlib
import csv
import io
import itertools
import json
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TextIO

from rljax.data.json_rows import MOST_CHARACTERS, TOO_LONG, Row
from rljax.errors import UsageError

Record = tuple[int, list[str]]  # the line on which it begins, and its cells

SAMPLE = 50  # records from which the separator and the header are found
NOT_A_LIST = (
    "is not a whole list as JSON or Python writes one. A spreadsheet may have cut it short, or pandas printed an array "
    "without its commas. Save the data as JSON Lines or Parquet"
)
_SEPARATORS = ",\t;|"
_CHAT = re.compile(r"""\[\s*\{(?:.*?,)??\s*["'](?:role|content|from|value)["']\s*:""", re.DOTALL)


def plain_name(name: str) -> str:
    return "_".join(name.lower().split())


def listed(text: str) -> Any:
    """A list as JSON or Python writes it, or None."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text)
        return value if isinstance(value, list) else None
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        value = ast.literal_eval(text.strip())
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        tokens = tokenize.generate_tokens(io.StringIO(text.strip()).readline)
        kinds = [token.type for token in tokens if token.type != tokenize.NL]
        if isinstance(value, list) and (tokenize.STRING, tokenize.STRING) not in itertools.pairwise(kinds):
            return value
    return None


def rows(path: str, file: TextIO, known: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Each row with its line. The `known` names of columns help to find the separator and the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    choices = []
    for separator in _SEPARATORS:
        sample = []
        with contextlib.suppress(UsageError):
            for record in itertools.islice(_records(path, file, delimiter=separator), SAMPLE):
                sample.append(record)
        if sample:
            choices.append((*header_of(sample, known), separator, sample))
    if not choices:
        list(_records(path, file))  # it is empty, or this says what is wrong with it
        return
    _, first, separator, sample = max(choices, key=lambda choice: choice[0])
    line, header = sample[first]
    spaced = _spaced([header]) == 1 and _spaced([cells for _, cells in sample[first + 1 :]]) > 0.5
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced, "strict": True}
    lines = itertools.islice(_lines(path, file), line - 1, None)
    if all(x.count(separator) == len(header) - 1 for x in lines if x.strip()):
        dialect["quoting"] = _quoting(path, file, line, dialect)
    yield from under_header(path, _records(path, file, line, **dialect), known, separator)


def header_of(sample: list[Record], known: Collection[str]) -> tuple[tuple[Any, ...], int]:
    """How well a sample reads as a table, and its header's place: the most known names, then rows of one width."""
    choices = []
    for i, (line, cells) in enumerate(sample[: 1 if _has_no_header(known) else 20]):
        # What lies above a header is a title, and must not look like a row.
        above = [other for _, other in sample[:i] if not other[0].startswith("#")]
        set_apart = i == 1 and line > sample[0][0] + 1
        names = sum(plain_name(cell) in known for cell in cells)
        if all(_filled(other) < _filled(cells) for other in above) or (set_apart and names):
            even = sum(len(other) == len(cells) for _, other in sample[i:]) / len(sample[i:])
            choices.append(((names, _filled(cells) > 1, even, -i), i))
    return max(choices)


def under_header(
    path: str, records: Iterator[Record], known: Collection[str], separator: str = ""
) -> Iterator[tuple[str, Row]]:
    """The first of the records is the header, unless the known names count columns."""
    header_line, header = next(records)
    if _has_no_header(known):
        records = itertools.chain([(header_line, header)], records)
        header = [str(i + 1) for i in range(len(header))]
    names = [plain_name(cell) for cell in header]
    for name in (name for name in names if name and names.count(name) > 1):
        raise UsageError(f"{path}, line {header_line} has two columns named {name!r}. Rename one.")
    width = max(i for i, name in enumerate(names, 1) if name)
    for line, cells in records:
        if cells == header and not _has_no_header(known):  # where files were joined
            continue
        whole = "".join(cells)
        if len(whole) > MOST_CHARACTERS:
            raise UsageError(f"{path}, line {line} {TOO_LONG}.")
        if len(cells) != width and ((separator and len(cells) < width) or _filled(cells[width:])):
            advice = f" Text with {separator!r} or a line break in it must be in double quotes." if separator else ""
            raise UsageError(f"{path}, line {line} has {len(cells)} cells, but line {header_line} has {width}.{advice}")
        row: Row = {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}
        if "[" in whole:
            row = {name: _chat_or_text(cell, f"{path}, line {line}: {name!r}") for name, cell in row.items()}
        yield f"line {line}", row


def _chat_or_text(cell: str, place: str) -> Any:
    if not _CHAT.match(cell):
        return cell
    chat = listed(cell)
    if chat is None:
        raise UsageError(f"{place} begins like a chat, but {NOT_A_LIST}.")
    return chat


def _quoting(path: str, file: TextIO, first_line: int, dialect: dict[str, Any]) -> Any:
    """For a file in which every line could be a row by itself, so that a quote may be a character like any other."""
    try:
        records = _records(path, file, first_line, **dialect)
        joining = [line for line, cells in records if re.search(r"[\r\n].*\S", "".join(cells), re.DOTALL)]
    except UsageError:
        if dialect["delimiter"] == "\t":  # many programs write TSV with no quoting at all
            return csv.QUOTE_NONE
        raise
    if joining:
        raise UsageError(
            f"{path}, line {joining[0]} opens a quote that joins several lines, though each could be a row by itself. "
            "If the quote is a part of the text, double it and put the cell in quotes. Or save the data as JSON Lines."
        )
    return csv.QUOTE_MINIMAL


def _lines(path: str, file: TextIO) -> Iterator[str]:
    file.seek(0)
    for number in itertools.count(1):
        line = file.readline(MOST_CHARACTERS + 1)
        if len(line) > MOST_CHARACTERS:
            raise UsageError(f"{path}, line {number} {TOO_LONG}.")
        if not line:
            return
        yield line.removeprefix("\ufeff") if number == 1 else line


def _records(path: str, file: TextIO, first_line: int = 1, **dialect: Any) -> Iterator[Record]:
    """Those that are not empty."""
    reader = csv.reader(itertools.islice(_lines(path, file), first_line - 1, None), **dialect)
    line = first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        cause = TOO_LONG if "limit" in str(error) else f"has a quote that is not closed or not doubled ({error})"
        raise UsageError(f"{path}, line {line} {cause}.") from error


def _has_no_header(known: Collection[str]) -> bool:
    return any(name.isdigit() for name in known)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _spaced(rows: Iterable[list[str]]) -> float:
    """The share of separators that a space follows."""
    after = [cell[0] == " " and cell[-1] != " " for cells in rows for cell in cells[1:] if cell]
    return sum(after) / max(len(after), 1)
