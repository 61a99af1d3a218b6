"""Reading users' files. The contents, not the name, say what format a file has."""

import bz2
import contextlib
import dataclasses
import glob
import gzip
import io
import json
import lzma
import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

from etils import epath

from rljax.data import _tables, _workbooks, json_rows
from rljax.data.json_rows import Row
from rljax.errors import UsageError, require

_CHUNK = 1 << 24  # bytes that are read at a time

# The bytes with which each format begins.
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_COLUMNAR = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)
_ZIP = b"PK\x03\x04"
_COMPRESSIONS: dict[tuple[bytes, ...], Any] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
}
_UNSUPPORTED = {
    b"version https://git-lfs.": "is a Git LFS pointer, and not the data. Run `git lfs pull`, or download the file",
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Excel workbook. Save it as .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it with `unzstd`",
}


@dataclasses.dataclass(frozen=True)
class Limits:
    """Limits on the size of one split, all of whose rows are held in memory. 0 means no limit."""

    max_rows: int = 2_000_000
    max_bytes: int = 2_000_000_000  # once unpacked

    def check(self, name: str, rows: int = 0, size: int = 0) -> None:
        """Raises UsageError if the data called `name` has too many rows, or too great a `size` in bytes."""
        if self.max_rows and rows > self.max_rows:
            raise _too_large(name, f"{self.max_rows:,} rows", "max_rows")
        if self.max_bytes and size > self.max_bytes:
            raise _too_large(name, f"{self.max_bytes:,} bytes once unpacked", "max_bytes")


NO_LIMITS = Limits(0, 0)


def _too_large(name: str, limit: str, key: str) -> UsageError:
    return UsageError(
        f"{name} has more than {limit}, the limit for data that is held in memory. Use a part of it, "
        f"or raise data.{key} (--{key}) if this machine has the memory."
    )


def located_rows(
    path: epath.PathLike, encoding: str = "utf-8", known: Collection[str] = (), limits: Limits = NO_LIMITS
) -> Iterator[tuple[str, Row]]:
    """Yields each row of a file or glob with its place, for errors. `known` column names help to find a header."""
    for place, row, _, _ in rows_of_all([os.fspath(path)], os.path.expanduser(path), encoding, known, limits):
        yield place, row


def rows_of_all(
    paths: Sequence[str], name: str, encoding: str, known: Collection[str], limits: Limits
) -> Iterator[tuple[str, Row, str, str]]:
    """As `located_rows`, with each row's path and file. The limits hold for all together, called `name`."""
    files = [
        (path, _File(file, encoding, known, limits)) for path in paths for file in matching(os.path.expanduser(path))
    ]
    if limits != NO_LIMITS:
        _check_size(name, [file for _, file in files], limits)
    count = 0
    for path, file in files:
        before = count
        for place, row in file.rows():
            count += 1
            if 0 < limits.max_rows < count:  # the estimate was too low
                limits.check(name, rows=count)
            yield f"{file.path}, {place}", row, path, file.path
        require(count > before, f"{file.path} is empty: it has no rows.")


def _check_size(name: str, files: list["_File"], limits: Limits) -> None:
    """Refuses data that is over the limits before any row is kept, so that this takes little time and memory."""
    size = 0
    estimate = 0
    for file in files:
        for more_bytes, more_rows in file.chunk_sizes():
            size += more_bytes
            estimate += more_rows
            limits.check(name, size=size)
    if not limits.max_rows or estimate <= limits.max_rows:
        return
    count = 0  # the estimate may be too high, so only an exact count can refuse
    for file in files:
        for more_rows in file.row_counts():
            count += more_rows
            limits.check(name, rows=count)


def matching(path: str) -> list[str]:
    """Returns the files that a path names: itself, the matches of a glob, or the files of a saved data set."""
    location = epath.Path(path)
    if location.is_dir():
        return _saved_by_datasets(location)
    if location.exists() or not glob.has_magic(path):
        return [path]
    if "://" in path:
        files = sorted(map(str, location.parent.glob(location.name)))
    else:
        files = sorted(glob.glob(path, recursive=True))
    require(files, f"No file matches {path}.")
    return files


def _saved_by_datasets(folder: epath.Path) -> list[str]:
    """The files of a folder that `datasets.Dataset.save_to_disk` wrote, without the caches that may lie among them."""
    try:
        if (folder / "dataset_dict.json").exists():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            require(
                len(splits) == 1,
                f"{folder} holds the splits {', '.join(splits)}. Name the folder of one, such as {folder / splits[0]}, "
                "and give any held-out one as data.eval_path.",
            )
            folder = folder / splits[0]
        require(
            (folder / "state.json").exists(),
            f"{folder} is a folder. Name a file, or a glob such as '{folder / '*.jsonl'}'.",
        )
        state = json.loads((folder / "state.json").read_bytes())
        return [str(folder / file["filename"]) for file in state["_data_files"]]
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise UsageError(f"{folder} is not a whole data set as `datasets` saves one ({error!r}).") from error


@dataclasses.dataclass
class _File:
    """One file of data. It is read more than once: for its size, for a table's header, and for its rows."""

    path: str
    encoding: str
    known: Collection[str]
    limits: Limits
    piped: bytes | None = None  # what a pipe gave, which can be read only once

    def chunk_sizes(self) -> Iterator[tuple[int, int]]:
        """Yields, for each chunk of the file, its unpacked size in bytes and an estimate of its rows."""
        with self._opened() as (file, start):
            if start.startswith(_ZIP):
                size = _workbooks.size(self.path, file)
                yield size, size // 50  # a row takes more XML than that
            elif start.startswith(_COLUMNAR):
                for batch in self._batches(file, start):
                    yield batch.nbytes, batch.num_rows
            else:
                while chunk := file.read(_CHUNK):
                    yield len(chunk), chunk.count(b"\n") or chunk.count(b"\r") or chunk.count(b"{")

    def row_counts(self) -> Iterator[int]:
        """Yields numbers that add up to the file's exact number of rows, so that counting can stop early."""
        with self._opened() as (file, start):
            if start.startswith(_COLUMNAR):
                yield from (batch.num_rows for batch in self._batches(file, start))
            else:
                yield from (1 for _ in self.rows())

    def rows(self) -> Iterator[tuple[str, Row]]:
        with self._opened() as (file, start):
            if start.startswith(_ZIP):
                _workbooks.size(self.path, file)  # raises if the archive is no workbook
                yield from _workbooks.rows(self.path, file, self.known)
            elif start.startswith(_COLUMNAR):
                rows = (row for batch in self._batches(file, start, as_rows=True) for row in batch)
                for number, row in enumerate(rows, 1):
                    yield f"row {number}", row
            else:
                yield from self._text_rows(file)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], bytes]]:
        """Opens the file, decompressed, and gives it together with its first bytes."""
        try:
            with contextlib.ExitStack() as stack:
                file: Any = stack.enter_context(epath.Path(self.path).open("rb")) if self.piped is None else None
                if file and not file.seekable():
                    self.piped = file.read(self.limits.max_bytes + 1 if self.limits.max_bytes else -1)
                if self.piped is not None:
                    file = io.BytesIO(self.piped)
                for signatures, open_compressed in _COMPRESSIONS.items():
                    if _first_bytes(file).startswith(signatures):
                        file = stack.enter_context(open_compressed(file))
                start = _first_bytes(file)
                for signature, cause in _UNSUPPORTED.items():
                    require(not start.startswith(signature), f"{self.path} {cause}.")
                yield file, start
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UsageError(f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}.") from error
        except MemoryError as error:  # a damaged length makes a reader ask for any amount
            raise UsageError(f"{self.path} is damaged, or has a part that does not fit in memory.") from error

    def _batches(self, file: IO[bytes], start: bytes, as_rows: bool = False) -> Iterator[Any]:
        """Yields the record batches of a Parquet or Arrow file; or `as_rows`, a list of rows for each."""
        import pyarrow
        import pyarrow.parquet

        try:
            if start.startswith(_PARQUET):
                batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(1024)
            elif start.startswith(_ARROW_FILE):
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for batch in batches:
                batch.validate(full=True)  # a damaged offset would have pyarrow read outside its buffers, and crash
                yield batch.to_pylist() if as_rows else batch
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            kind = "Parquet" if start.startswith(_PARQUET) else "Arrow"
            raise UsageError(f"{self.path} is not a whole {kind} file: {error}") from error

    def _text_rows(self, file: IO[bytes]) -> Iterator[tuple[str, Row]]:
        advice = "Save it as UTF-8, or name its encoding with data.encoding (--encoding), such as cp1252 or utf-16."
        try:
            text = io.TextIOWrapper(file, self.encoding, newline="")
        except LookupError as error:
            raise UsageError(f"Unknown text encoding {self.encoding!r}.") from error
        try:
            start = text.read(1 << 16)
            require("\0" not in start[:1000], f"{self.path} is not {self.encoding.upper()} text. {advice}")
            text.seek(0)
            if json_rows.START.match(start):
                yield from json_rows.rows(self.path, text)
            else:
                yield from _tables.rows(self.path, text, self.known)
        except UnicodeDecodeError as error:
            # The error's offset is within the last bytes that were read, and those end where the file now stands.
            line = _line_at(file, file.tell() - len(error.object) + error.start)
            raise UsageError(f"{self.path}, line {line} is not {self.encoding.upper()}. {advice}") from error
        except UnicodeError as error:
            raise UsageError(f"{self.path} is not {self.encoding.upper()} text ({error}). {advice}") from error


def _line_at(file: IO[bytes], offset: int) -> int:
    """Returns the number of the line that holds the byte at `offset`."""
    file.seek(0)
    line = 1
    for remaining in range(offset, 0, -_CHUNK):
        line += file.read(min(_CHUNK, remaining)).count(b"\n")
    return line


def _first_bytes(file: IO[bytes]) -> bytes:
    start = file.read(64)
    file.seek(0)
    return start
