"""Rows from CSV and its relatives. Every cell stays text, unless it is a whole list of chat messages."""

import ast
import collections
import contextlib
import csv
import io
import itertools
import json
import re
import tokenize
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from rljax.chat.json_values import too_deep
from rljax.data.json_rows import MOST_CHARACTERS, TOO_LONG, Row
from rljax.errors import UsageError

Record = tuple[int, list[str]]  # the number of the line on which a record begins, and its cells

SAMPLE_SIZE = 50  # records from which the separator and the header are found
_HEADER_SEARCH = 20  # the header is among this many first records
NOT_A_LIST = (
    "is not a whole list as JSON or Python writes one. A spreadsheet may have cut it short, or pandas printed an array "
    "without its commas. Save the data as JSON Lines or Parquet"
)
_SEPARATORS = ",\t;|"
_CHAT_START = re.compile(r"""\[\s*\{(?:.*?,)??\s*["'](?:role|content|from|value)["']\s*:""", re.DOTALL)


class Header(NamedTuple):
    """A record that could be a table's header. The fields are in order of importance: the greatest is the best."""

    known_names: int
    has_several_columns: bool
    share_of_equal_width: float  # among the records from the header on
    earliness: int  # minus its index, so that the first of equals wins

    @property
    def position(self) -> int:
        """Its index among the sample's records."""
        return -self.earliness


def plain_name(name: str) -> str:
    """A column's name in lower case, with underscores for spaces."""
    return "_".join(name.lower().split())


def parse_list(text: str) -> list[Any] | None:
    """Parses a list that is written as JSON or as a Python literal. Returns None for any other text."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text)
        return value if isinstance(value, list) and not too_deep(value) else None
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        value = ast.literal_eval(text.strip())
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        tokens = tokenize.generate_tokens(io.StringIO(text.strip()).readline)
        kinds = [token.type for token in tokens if token.type != tokenize.NL]
        lacks_commas = (tokenize.STRING, tokenize.STRING) in itertools.pairwise(kinds)
        if isinstance(value, list) and not lacks_commas and not too_deep(value):
            return value
    return None


def rows(path: str, file: TextIO, known: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Yields each row with its place, such as "line 3". `known` column names help to find separator and header."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    samples = {separator: _sample(path, file, separator) for separator in _SEPARATORS}
    headers = {separator: find_header(sample, known) for separator, sample in samples.items() if sample}
    if not headers:
        list(_records(path, file))  # the file is empty, or this raises what is wrong with it
        return
    separator = max(headers, key=lambda candidate: headers[candidate])
    (header_line, header), *body = samples[separator][headers[separator].position :]

    # A table may be written as "a, b, c", with spaces that are no part of the cells.
    spaced = _spaced_share([header]) == 1 and _spaced_share([cells for _, cells in body]) > 0.5
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced, "strict": True}
    lines = itertools.islice(_lines(path, file), header_line - 1, None)
    if all(line.count(separator) == len(header) - 1 for line in lines if line.strip()):
        dialect["quoting"] = _quoting(path, file, header_line, dialect)
    yield from rows_under_header(path, _records(path, file, header_line, **dialect), known, separator)


def _sample(path: str, file: TextIO, separator: str) -> list[Record]:
    """Returns the first records, as far as they can be read with this separator."""
    sample = []
    with contextlib.suppress(UsageError):
        for record in itertools.islice(_records(path, file, delimiter=separator), SAMPLE_SIZE):
            sample.append(record)
    return sample


def find_header(sample: list[Record], known: Collection[str]) -> Header:
    """Returns the record of a sample that reads best as the header of those below it."""
    candidates = []
    searched = sample[:1] if _has_no_header(known) else sample[:_HEADER_SEARCH]
    for i, (line, cells) in enumerate(searched):
        known_names = sum(plain_name(cell) in known for cell in cells)
        # What lies above a header is a title: it is narrower than the header, or set apart by an empty line.
        above = [other for _, other in sample[:i] if not other[0].startswith("#")]
        is_widest = all(_count_filled(other) < _count_filled(cells) for other in above)
        is_set_apart = i == 1 and line > sample[0][0] + 1
        if is_widest or (is_set_apart and known_names):
            equal_width = sum(len(other) == len(cells) for _, other in sample[i:]) / len(sample[i:])
            candidates.append(Header(known_names, _count_filled(cells) > 1, equal_width, earliness=-i))
    return max(candidates)


def rows_under_header(
    path: str, records: Iterator[Record], known: Collection[str], separator: str = ""
) -> Iterator[tuple[str, Row]]:
    """Yields records as rows, named by the first record; or by "1", "2" and so on if the table has no header."""
    header_line, header = next(records)
    if _has_no_header(known):
        records = itertools.chain([(header_line, header)], records)
        header = [str(i + 1) for i in range(len(header))]
    names = [plain_name(cell) for cell in header]
    for name, count in collections.Counter(names).items():
        if name and count > 1:
            raise UsageError(f"{path}, line {header_line} has two columns named {name!r}. Rename one.")
    width = max(i for i, name in enumerate(names, 1) if name)
    for line, cells in records:
        if cells == header and not _has_no_header(known):  # the header again, where files were joined
            continue
        whole = "".join(cells)
        if len(whole) > MOST_CHARACTERS:
            raise UsageError(f"{path}, line {line} {TOO_LONG}.")
        too_few = separator and len(cells) < width  # a workbook has no separator, and omits its empty last cells
        too_many = len(cells) > width and _count_filled(cells[width:])
        if too_few or too_many:
            advice = f" Text with {separator!r} or a line break in it must be in double quotes." if separator else ""
            raise UsageError(f"{path}, line {line} has {len(cells)} cells, but line {header_line} has {width}.{advice}")
        row: Row = {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}
        if "[" in whole:
            row = {name: _chat_or_text(cell, f"{path}, line {line}: {name!r}") for name, cell in row.items()}
        yield f"line {line}", row


def _chat_or_text(cell: str, place: str) -> Any:
    if not _CHAT_START.match(cell):
        return cell
    chat = parse_list(cell)
    if chat is None:
        raise UsageError(f"{place} begins like a chat, but {NOT_A_LIST}.")
    return chat


def _quoting(path: str, file: TextIO, first_line: int, dialect: dict[str, Any]) -> Any:
    """Chooses how to read quotes in a file whose every line could be a row, where a quote may be ordinary text."""
    try:
        records = _records(path, file, first_line, **dialect)
        joining = [line for line, cells in records if re.search(r"[\r\n]", "".join(cells).rstrip())]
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
    """Yields the file's lines from its start, without a byte order mark."""
    file.seek(0)
    for number in itertools.count(1):
        line = file.readline(MOST_CHARACTERS + 1)
        if len(line) > MOST_CHARACTERS:
            raise UsageError(f"{path}, line {number} {TOO_LONG}.")
        if not line:
            return
        yield line.removeprefix("\ufeff") if number == 1 else line


def _records(path: str, file: TextIO, first_line: int = 1, **dialect: Any) -> Iterator[Record]:
    """Yields the records from `first_line` on that are not empty."""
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
    """Whether `data.columns` names columns by their numbers, as in "prompt=1"."""
    return any(name.isdigit() for name in known)


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _spaced_share(rows: Iterable[list[str]]) -> float:
    """The share of the separators that are followed by a space."""
    after = [cell[0] == " " and cell[-1] != " " for cells in rows for cell in cells[1:] if cell]
    return sum(after) / max(len(after), 1)
