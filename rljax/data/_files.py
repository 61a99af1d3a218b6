"""Reading users' files."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from rljax._errors import UsageError, require

Row = dict[str, Any]


def read_jsonl(path: epath.PathLike) -> list[Row]:
    """The objects of a UTF-8 JSON Lines file. Blank lines and a byte-order mark are passed over."""
    return [row for _, row in located_rows(path)]


def located_rows(path: epath.PathLike) -> Iterator[tuple[str, Row]]:
    """Each row with the words that place it in an error message."""
    try:
        content = epath.Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    empty = True
    # Split as bytes: text would also split at the Unicode line separators that JSON allows inside a string.
    for number, line in enumerate(content.splitlines(), 1):
        place = f"{path}, line {number}"
        try:
            text = line.decode("utf-8-sig")
            if not text.strip():
                continue
            row = json.loads(text, strict=False)
        except UnicodeDecodeError as error:
            raise UsageError(f"{place} is not UTF-8. Save the file as UTF-8.") from error
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{place} is not valid JSON ({getattr(error, 'msg', error)}). Each line must be one whole JSON object."
            ) from error
        require(isinstance(row, dict), f"{place} holds a JSON {type(row).__name__}. Each line must be one JSON object.")
        empty = False
        yield place, row
    require(not empty, f"{path} is empty.")
