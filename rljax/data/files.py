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
from collections.abc import Collection, Iterator
from typing import IO, Any

from etils import epath

from rljax.data import _tables, _workbooks, json_rows
from rljax.data.json_rows import Row
from rljax.errors import UsageError, require

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ZIP = b"PK\x03\x04"
_COMPRESSIONS: dict[tuple[bytes, ...], Any] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
}
_UNREAD = {
    b"version https://git-lfs.": "is a Git LFS pointer, and not the data. Run `git lfs pull`, or download the file",
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Excel workbook. Save it as .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it with `unzstd`",
}


@dataclasses.dataclass(frozen=True)
class Limits:
    """On the rows of one split, which are all held in memory. 0 is no limit."""

    max_rows: int = 2_000_000
    max_bytes: int = 2_000_000_000  # once unpacked

    def check(self, name: str, rows: int = 0, size: int = 0) -> None:
        for key, count, unit in (("max_rows", rows, "rows"), ("max_bytes", size, "bytes once unpacked")):
            limit = getattr(self, key)
            require(
                not limit or count <= limit,
                f"{name} has more than {limit:,} {unit}, the limit for data that is held in memory. Use a part of it, "
                f"or raise data.{key} (--{key}) if this machine has the memory.",
            )


NO_LIMITS = Limits(0, 0)


def located_rows(
    path: epath.PathLike, encoding: str = "utf-8", known: Collection[str] = (), limits: Limits = NO_LIMITS
) -> Iterator[tuple[str, Row]]:
    """Each row of a file or glob, with its place for error messages. `known` names help to find a header."""
    name = os.path.expanduser(path)
    files = [_File(file, encoding, known, limits) for file in _matching(name)]
    if limits != NO_LIMITS:
        _check_size(name, files, limits)
    count = 0
    for file in files:
        before = count
        for place, row in file.rows():
            count += 1
            if 0 < limits.max_rows < count:  # the estimate was too low
                limits.check(name, rows=count)
            yield f"{file.path}, {place}", row
        require(count > before, f"{file.path} is empty: it has no rows.")


def _check_size(name: str, files: list["_File"], limits: Limits) -> None:
    """Before any row is kept, so that a refusal takes little time and memory."""
    size = 0
    estimate = 0
    for file in files:
        for more_bytes, more_rows in file.parts():
            size += more_bytes
            estimate += more_rows
            limits.check(name, size=size)
    if limits.max_rows and estimate > limits.max_rows:
        count = 0
        for file in files:
            for more_rows in file.counts():
                count += more_rows
                if count > limits.max_rows:
                    limits.check(name, rows=count)


def _matching(path: str) -> list[str]:
    at = epath.Path(path)
    if at.is_dir():
        return _saved_by_datasets(at)
    if at.exists() or not glob.has_magic(path):
        return [path]
    files = sorted(map(str, at.parent.glob(at.name)) if "://" in path else glob.glob(path, recursive=True))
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
    """It is read more than once: for its size, for a table's header, and for its rows."""

    path: str
    encoding: str
    known: Collection[str]
    limits: Limits
    piped: bytes | None = None  # what a pipe gave, which can be read only once

    def parts(self) -> Iterator[tuple[int, int]]:
        """The unpacked bytes of each of its parts, and about how many rows that has."""
        with self._opened() as (file, start):
            if start.startswith(_ZIP):
                size = _workbooks.size(self.path, file)
                yield size, size // 50  # a row takes more XML than that
            elif start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
                for batch in self._batches(file, start):
                    yield batch.nbytes, batch.num_rows
            else:
                while chunk := file.read(1 << 24):
                    yield len(chunk), chunk.count(b"\n") or chunk.count(b"\r") or chunk.count(b"{")

    def counts(self) -> Iterator[int]:
        """Numbers that add up to its rows."""
        with self._opened() as (file, start):
            if start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
                yield from (batch.num_rows for batch in self._batches(file, start))
            else:
                yield from (1 for _ in self.rows())

    def rows(self) -> Iterator[tuple[str, Row]]:
        with self._opened() as (file, start):
            if start.startswith(_ZIP):
                _workbooks.size(self.path, file)
                yield from _workbooks.rows(self.path, file, self.known)
            elif start.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
                found = (row for batch in self._batches(file, start) for row in batch.to_pylist())
                yield from ((f"row {number}", row) for number, row in enumerate(found, 1))
            else:
                yield from self._text_rows(file)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], bytes]]:
        """Its unpacked contents, and the first bytes of those."""
        try:
            with contextlib.ExitStack() as stack:
                file: Any = stack.enter_context(epath.Path(self.path).open("rb")) if self.piped is None else None
                if file and not file.seekable():
                    self.piped = file.read(self.limits.max_bytes + 1 if self.limits.max_bytes else -1)
                if self.piped is not None:
                    file = io.BytesIO(self.piped)
                for marks, unpacking in _COMPRESSIONS.items():
                    if _start(file).startswith(marks):
                        file = stack.enter_context(unpacking(file))
                start = _start(file)
                for mark, cause in _UNREAD.items():
                    require(not start.startswith(mark), f"{self.path} {cause}.")
                yield file, start
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UsageError(f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}.") from error

    def _batches(self, file: IO[bytes], start: bytes) -> Iterator[Any]:
        import pyarrow
        import pyarrow.parquet

        try:
            if start.startswith(_PARQUET):
                yield from pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(1024)
            elif start.startswith(_ARROW_FILE):
                reader = pyarrow.ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from pyarrow.ipc.open_stream(file)
        except (pyarrow.ArrowException, OSError) as error:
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
            # The error knows only its place in the last bytes that were read, and those end where the file stands.
            place = file.tell() - len(error.object) + error.start
            file.seek(0)
            line = 1 + sum(file.read(min(1 << 24, left)).count(b"\n") for left in range(place, 0, -(1 << 24)))
            raise UsageError(f"{self.path}, line {line} is not {self.encoding.upper()}. {advice}") from error
        except UnicodeError as error:
            raise UsageError(f"{self.path} is not {self.encoding.upper()} text ({error}). {advice}") from error


def _start(file: IO[bytes]) -> bytes:
    start = file.read(64)
    file.seek(0)
    return start
