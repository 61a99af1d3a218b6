"""Rows from an Excel workbook, as they would be from its sheet saved as CSV."""

import datetime
import itertools
import warnings
import zipfile
from collections.abc import Collection, Iterator
from typing import IO, Any

from rljax.data import _tables
from rljax.data.json_rows import Row
from rljax.errors import UsageError, require

# What zipfile, the XML parsers and openpyxl raise for a damaged workbook. They have no common error of their own.
_DAMAGE = (zipfile.BadZipFile, RuntimeError, SyntaxError, LookupError, ValueError, TypeError, OverflowError)
_MOST_ROWS = 1 << 20  # of a sheet in Excel. openpyxl fills any gap between row numbers with empty rows.


def size(path: str, file: IO[bytes]) -> int:
    """Returns the number of bytes that the workbook unpacks to."""
    try:
        archive = zipfile.ZipFile(file)
    except _DAMAGE as error:
        raise UsageError(f"{path} is not a whole workbook: {error}.") from error
    require(
        "xl/workbook.xml" in archive.namelist(),
        f"{path} is a zip archive, and no .xlsx workbook. Unpack it, or save it as CSV.",
    )
    return sum(member.file_size for member in archive.infolist())


def rows(path: str, file: IO[bytes], known: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Yields the rows of the only sheet that has cells, or else of the only one whose header has a `known` name."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        headers = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs record them wrongly, and rows would be lost
            sample = list(itertools.islice(_records(path, sheet), _tables.SAMPLE_SIZE))
            if sample:
                headers[sheet.title] = _tables.find_header(sample, known)
        named = [title for title, header in headers.items() if header.known_names]
        titles = named or list(headers)
        require(
            len(titles) <= 1,
            f"{path} has tables in several sheets: {', '.join(titles)}. Save the one to use by itself, or as CSV.",
        )
        for title in titles:
            records = itertools.islice(_records(path, book[title]), headers[title].position, None)
            yield from _tables.rows_under_header(path, records, known)
    except UsageError:
        raise
    except _DAMAGE as error:
        raise UsageError(f"{path} is not a whole workbook: {error}.") from error


def _records(path: str, sheet: Any) -> Iterator[_tables.Record]:
    for line, row in enumerate(sheet.iter_rows(), 1):
        if line > _MOST_ROWS:
            raise UsageError(f"{path} is damaged: {sheet.title!r} has a row number beyond Excel's {_MOST_ROWS:,}.")
        if not row:
            continue
        for cell in row:
            if cell.data_type == "e":
                raise UsageError(f"{path}, cell {cell.coordinate} of {sheet.title!r} holds the error {cell.value}.")
        cells = [_text(cell.value) for cell in row]
        if "".join(cells).strip():
            yield line, cells


def _text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel shows
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)
