"""Reading the rows of files and of sources, and bringing each into the shape that a method reads."""

import contextlib
import dataclasses
import functools
import gc
import logging
import os
from collections.abc import Iterable, Iterator, Sequence

from rljax.config import Stage
from rljax.data import fields, files, image_files, image_sources, layouts, set_paths, sets, values
from rljax.data._hub import hub_files
from rljax.data._tfds import from_tfds
from rljax.data.files import Limits
from rljax.data.image_files import Reach
from rljax.data.image_rows import ImageReader
from rljax.data.json_rows import Row
from rljax.data.set_paths import Part
from rljax.data.shapes import Shaper
from rljax.errors import UsageError

log = logging.getLogger("rljax")

Found = tuple[str, Row, Part]  # a row's place for error messages, the row as it was written, and what it came from

# For each kind, the warning's words for the rows from which none of that kind can be made.
_LEFT_OUT = {
    "chats": "rows that are labelled bad",
    "pairs": "rows that prefer no response to another",
    "labels": "rows that prefer no response to another",
    "steps": "rows that prefer no response to another",
    "episodes": "episodes that failed, or are of an evaluation",
}
_NEVER_IMAGES = (*fields.NAMES, sets.COLUMN)  # though their text may end as an image's name does


def read(
    path: str | os.PathLike[str],
    kind: str = "",
    *,
    encoding: str = "utf-8",
    columns: str = "",
    chat: bool = False,
    max_rows: int = Limits.max_rows,
    max_bytes: int = Limits.max_bytes,
    image_folder: str | os.PathLike[str] = "",
    image_urls: bool = False,
) -> list[Row]:
    """Reads the rows of a file, a glob, `hf:NAME[:SUBSET][:SPLIT]` or `tfds:NAME[:SPLIT]`. See docs/data.md.

    Args:
      path: JSON Lines, JSON, CSV, TSV, Parquet, Arrow, .xlsx, or a folder that `datasets` saved. If it lists several
        sets with commas, each row has its set's name in the column `data_source`.
      kind: "prompts", "chats", "pairs", "labels", "rankings", "ratings", "steps" or "episodes"; by default, rows as
        they are.
      encoding: the encoding of a text file.
      columns: renames columns, like "prompt=Ask,chosen=Good"; or "prompt=1,chosen=2" for a table without a header.
      chat: whether plain text becomes messages.
      max_rows: data with more rows is refused. 0 means no limit.
      max_bytes: data with more bytes, once unpacked, is refused. 0 means no limit.
      image_folder: where the images are, if not in the file's own folder.
      image_urls: whether images that are named by URLs are fetched.
    """
    text = os.fspath(path)
    parts = set_paths.parts_of(text)
    is_list = set_paths.entries(text) != [("", text)]
    shaper = Shaper(kind or "prompts", columns, chat)
    reach = Reach(os.fspath(image_folder), image_urls)
    several = is_list and are_several(parts)
    reader = RowReader(shaper, as_they_are=not kind, reads_sets=is_list, several=several, reach=reach)
    rows = reader.all(found_in(parts, text, encoding, shaper, Limits(max_rows, max_bytes)))
    shaper.check_all_mapped()
    return rows


def are_several(parts: Sequence[Part]) -> bool:
    """Whether the parts' sets need their names: there is more than one, or the user has named one."""
    return len({part.name for part in parts}) > 1 or any(part.is_given for part in parts)


def found_in(parts: Sequence[Part], name: str, encoding: str, shaper: Shaper, limits: Limits) -> Iterator[Found]:
    """Yields the raw rows of some parts, to all of which together the limits apply. Errors call them `name`."""
    paths = {}
    for part in parts:
        scheme, data_set, split = _address(part.path)
        if scheme == "tfds":
            rows = from_tfds(split, name=data_set)
            limits.check(f"The data of {part.path}", rows=len(rows))
            yield from numbered(rows, part)
        elif scheme == "hf":
            data_set, _, subset = data_set.partition(":")
            paths[hub_files(split, data_set, subset or "default")] = part
        else:
            paths[part.path] = part

    @functools.cache
    def origin(path: str, file: str) -> Part:
        return dataclasses.replace(paths[path], folder=image_files.folder_of(file))

    for place, row, path, file in files.rows_of_all(list(paths), name, encoding, shaper.known, limits):
        yield place, row, origin(path, file)


def _address(path: str) -> tuple[str, str, str]:
    """Returns the catalogue, the data set and the split that a path names. For a file, all are empty."""
    if not set_paths.in_catalogue(path):
        return "", "", ""
    scheme, name, *more = path.split(":")
    split = more.pop() if more else "train"
    return scheme, ":".join([name, *more]), split


def numbered(rows: Iterable[Row | str], part: Part) -> Iterator[Found]:
    """Yields a source's rows with their places. A bare string is a prompt."""
    for number, row in enumerate(rows, 1):
        yield f"Row {number} of {part.path}", {"prompt": row} if isinstance(row, str) else dict(row), part


@dataclasses.dataclass
class RowReader:
    """Checks raw rows, and converts them to one kind.

    Attributes:
      shaper: renames the columns and makes the rows.
      formatter: the experiment's `data.format`, which gets each row after the renaming.
      as_they_are: whether rows keep their shape, and are only renamed and formatted.
      defaults: values for the columns that a row lacks.
      system_prompt: goes before each prompt.
      reads_sets: whether the column `data_source` names a row's set, and is no column like any other.
      several: whether the run is known to have several sets. A row that names none then gets its part's name.
      reach: what the rows may name as their images.
    """

    shaper: Shaper
    formatter: Stage | None = None
    as_they_are: bool = False
    defaults: Row | None = None
    system_prompt: str = ""
    reads_sets: bool = True
    several: bool = False
    reach: Reach = dataclasses.field(default_factory=Reach)

    def __post_init__(self) -> None:
        self.shaper.maps_where_present = self.several
        self._prompt_shaper = Shaper("prompts", conventions=self.shaper.conventions)
        self._images = ImageReader(self.reach, self.shaper.purpose.for_environment)

    def all(self, found: Iterable[Found]) -> list[Row]:
        """Converts every row, and logs what was left out."""
        left_out = self.shaper.purpose.left_out
        left_out.clear()
        result: list[Row] = []
        count = 0
        has_own_layout = self.as_they_are or self.formatter or self.shaper.mapping
        if self.shaper.kind in ("pairs", "labels", "rankings") and not has_own_layout:
            found = layouts.with_solutions_gathered(found)
        with without_garbage_collection():
            for place, row, part in found:
                count += 1
                made = self(place, row, part)
                if not made:
                    left_out[_LEFT_OUT[self.shaper.kind]] += 1
                result += made
        purpose = self.shaper.purpose
        if result and not (self.as_they_are or purpose.for_environment):
            image_sources.warn_of_unread(result[0], {*purpose.explained, *_NEVER_IMAGES})
        for what, number in left_out.items():
            if number:
                log.warning(f"In {count} rows, left out {number} {what}.")
        return result

    def __call__(self, place: str, row: Row, part: Part, lasting: bool = True) -> list[Row]:
        """Returns the rows that one raw row gives. `lasting` is for its images, as for `images.as_text`."""
        shaper = self.shaper
        try:
            row = self._in_its_set(shaper.renamed(shaper.conventions.cleaned(row)), part)
            if self.formatter:
                row = self._formatted(self.formatter, row, part, lasting)
            if self.defaults:
                row = self.defaults | row
            if self.as_they_are:
                made = [row if part.folder is None else image_sources.with_folder(row, part.folder)]
            else:
                made = self._shaped(shaper, row, part, lasting)
                if shaper.conventions.separates and any(map(self._has_unread_prompt, made)):
                    made = self._with_online_prompt(made, row, part, lasting)
        except KeyError as error:
            raise UsageError(
                f"{place} has no {error} column. It has: {', '.join(map(str, row))[:300] or 'none'}. "
                + self._advice_on_missing(str(error).strip("'"))
            ) from error
        except ValueError as error:
            raise UsageError(f"{place}: {str(error).rstrip('.')}.") from error
        if self.system_prompt:
            return list(map(self._with_system, made))
        return made

    def _advice_on_missing(self, column: str) -> str:
        if column in self.shaper.mapping:
            return "Check that name in data.columns (--columns)."
        ours = "question" if column == "prompt" else column  # a question gets the chat template
        return f"To read another column in its place, set data.columns (--columns) to '{ours}=NAME'."

    def _has_unread_prompt(self, row: Row) -> bool:
        """Whether SFT learns a row's `messages` or `text`, and a prompt or a question stands beside that."""
        if self.shaper.kind != "chats" or row.get("completion") is not None:
            return False
        return any(row.get(name) is not None for name in ("prompt", "instruction", *fields.QUESTIONS))

    def _with_online_prompt(self, made: list[Row], row: Row, part: Part, lasting: bool) -> list[Row]:
        """The prompt decides whether a row is held out, so it must be the one that a later online run reads."""
        try:
            (task,) = self._shaped(self.shaper.for_prompts(), row, part, lasting)
        except (KeyError, ValueError):  # no online run could read this row
            return made
        return [each | {"prompt": task["prompt"]} for each in made]

    def _with_system(self, row: Row) -> Row:
        keys = [next(key for key in ("prompt", "messages", "text") if row.get(key) is not None)]
        if self.shaper.conventions.unread_cells_yield and self._has_unread_prompt(row):
            keys.append("messages" if row.get("messages") else "text")
        return row | {key: values.with_system(row[key], self.system_prompt) for key in keys}

    def _in_its_set(self, row: Row, part: Part) -> Row:
        if part.is_given:
            return _with_name(row, part.name)
        if not self.reads_sets:
            return row
        return _with_name(row, sets.written_name(row) or (part.name if self.several else sets.UNNAMED))

    def _formatted(self, formatter: Stage, row: Row, part: Part, lasting: bool) -> Row:
        """A format may move a row to another set. One that only drops the column does not."""

        def as_task(row: Row) -> Row:
            return self._shaped(self._prompt_shaper, row, part, lasting)[0]

        name = sets.name_of(row)
        row = formatter({"row": row, "kind": self.shaper.kind, "as_task": as_task})
        return _with_name(row, sets.written_name(row) or name) if self.reads_sets else row

    def _shaped(self, shaper: Shaper, row: Row, part: Part, lasting: bool) -> list[Row]:
        if not shaper.conventions.reads_images:
            return shaper(row)
        return self._images(row, shaper, shaper.kind, part.folder, lasting)


def _with_name(row: Row, name: str) -> Row:
    if row.get(sets.COLUMN, sets.UNNAMED) == name:
        return row
    return row | {sets.COLUMN: name}


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would scan all rows so far again and again, and double the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
