"""Loads the training and held-out rows of a run, from files or from the experiment's source."""

import contextlib
import gc
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from ml_collections import ConfigDict

from rljax.config import Stage
from rljax.data import values
from rljax.data._hub import hub_files
from rljax.data._tfds import from_tfds
from rljax.data.files import Limits, located_rows
from rljax.data.json_rows import Row
from rljax.data.shapes import Conventions, Shaper
from rljax.data.splits import Splits, as_given, hold_out, separated
from rljax.errors import UsageError, require

log = logging.getLogger("rljax")

# For each kind, the warning's words for the rows from which none of that kind can be made.
_LEFT_OUT = {
    "chats": "rows that are labelled bad",
    "pairs": "rows that prefer no response to another",
    "labels": "rows that prefer no response to another",
    "steps": "rows that prefer no response to another",
    "episodes": "episodes that failed, or are of an evaluation",
}


def read(
    path: str | os.PathLike[str],
    kind: str = "",
    *,
    encoding: str = "utf-8",
    columns: str = "",
    chat: bool = False,
    max_rows: int = Limits.max_rows,
    max_bytes: int = Limits.max_bytes,
) -> list[Row]:
    """Reads the rows of a file, a glob, `hf:NAME[:SUBSET][:SPLIT]` or `tfds:NAME[:SPLIT]`. See docs/data.md.

    Args:
      path: JSON Lines, JSON, CSV, TSV, Parquet, Arrow, .xlsx, or a folder that `datasets` saved.
      kind: "prompts", "chats", "pairs", "labels", "rankings", "steps" or "episodes"; by default, rows as they are.
      encoding: the encoding of a text file.
      columns: renames columns, like "prompt=Ask,chosen=Good"; or "prompt=1,chosen=2" for a table without a header.
      chat: whether plain text becomes messages.
      max_rows: data with more rows is refused. 0 means no limit.
      max_bytes: data with more bytes, once unpacked, is refused. 0 means no limit.
    """
    shaper = Shaper(kind or "prompts", columns, chat)
    rows = located(os.fspath(path), encoding, shaper, Limits(max_rows, max_bytes))
    return shaped(rows, shaper, as_they_are=not kind)


def located(path: str, encoding: str, shaper: Shaper, limits: Limits) -> Iterable[tuple[str, Row]]:
    """Returns the raw rows that a path names, each with its place for error messages."""
    scheme, _, address = path.partition(":")
    if scheme not in ("hf", "tfds") or "://" in path or not address:
        return located_rows(path, encoding, shaper.known, limits)
    name, *parts = address.split(":")
    split = parts.pop() if parts else "train"
    if scheme == "hf":
        subset = ":".join(parts) or "default"
        return located_rows(hub_files(split, name, subset), limits=limits)
    return _numbered(from_tfds(split, name=":".join([name, *parts])), path, limits)


def _numbered(rows: Iterable[Any], where: str, limits: Limits) -> Iterator[tuple[str, Row]]:
    """Yields a source's rows with their places. A bare string is a prompt."""
    if limits.max_rows and not isinstance(rows, Sized):
        rows = list(itertools.islice(rows, limits.max_rows + 1))  # it may be endless
    if isinstance(rows, Sized):
        limits.check(f"The data of {where}", rows=len(rows))
    for number, row in enumerate(rows, 1):
        yield f"Row {number} of {where}", {"prompt": row} if isinstance(row, str) else dict(row)


def shaped(
    rows: Iterable[tuple[str, Row]],
    shaper: Shaper,
    formatter: Stage | None = None,
    as_they_are: bool = False,
    defaults: Row | None = None,
) -> list[Row]:
    """Checks every row and converts it to the shaper's kind. Logs what was left out.

    Args:
      rows: each with its place, for error messages.
      shaper: renames the columns and makes the rows.
      formatter: the experiment's `data.format`, which gets each row after the renaming.
      as_they_are: whether rows keep their shape, and are only renamed and formatted.
      defaults: values for the columns that a row lacks.
    """
    prompt_shaper = Shaper("prompts", conventions=shaper.conventions)

    def as_task(row: Row) -> Row:
        return prompt_shaper(row)[0]

    result: list[Row] = []
    count = 0
    with _without_garbage_collection():
        for place, row in rows:
            count += 1
            try:
                row = shaper.renamed(shaper.conventions.cleaned(row))
                if formatter:
                    row = formatter({"row": row, "kind": shaper.kind, "as_task": as_task})
                if defaults:
                    row = defaults | row
                made = [row] if as_they_are else shaper(row)
            except KeyError as error:
                raise UsageError(
                    f"{place} has no {error} column. It has: {', '.join(map(str, row))[:300] or 'none'}. "
                    "To read another column in its place, set data.columns (--columns) to something like "
                    "'question=Ask'."
                ) from error
            except ValueError as error:
                raise UsageError(f"{place}: {str(error).rstrip('.')}.") from error
            if not made:
                shaper.purpose.left_out[_LEFT_OUT[shaper.kind]] += 1
            result += made
    for what, left_out in shaper.purpose.left_out.items():
        if left_out:
            log.warning(f"In {count} rows, left out {left_out} {what}.")
    return result


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would scan all rows so far again and again, and double the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def load_rows(
    config: ConfigDict,
    kind: str = "prompts",
    inputs: Mapping[str, Any] | None = None,
    takes_chats: Callable[[], bool] = lambda: False,
) -> Splits:
    """Loads the training and the held-out rows. If the data has no held-out split, a part of it is held out.

    Args:
      config: `config.data`.
      kind: the kind of rows that the method reads.
      inputs: with an environment, what the source can ask for by name, such as `env`.
      takes_chats: says whether the model reads a question as a user's message. It may have to load a tokenizer, so
        it is called only once the data has been found.
    """
    has_environment = bool(inputs)
    with _without_garbage_collection():
        train = load_split(config, "train", kind, inputs, takes_chats)
        source_reads_files = config.source and "data" in Stage.of(config.source).needs
        held_out = []
        if config.eval_path or source_reads_files or not config.path:
            held_out = load_split(config, "test", kind, inputs, takes_chats)

        if not held_out:
            splits = hold_out(train, config.holdout, whole=has_environment)
        elif has_fixed_tasks(config, inputs):
            return Splits(train, held_out, trained_on=1.0)
        else:
            splits = Splits(train, held_out)
        return kept_apart(config, splits, of_environment=has_environment)


def has_fixed_tasks(config: ConfigDict, inputs: Mapping[str, Any] | None) -> bool:
    """Whether the run is evaluated on the tasks of a game that has no others."""
    return getattr((inputs or {}).get("env"), "fixed_tasks", False) and not config.eval_path


def kept_apart(config: ConfigDict, splits: Splits, of_environment: bool) -> Splits:
    """Makes sure that no held-out row is trained on. Where the conventions forbid that, measures the overlap."""
    columns = sorted({name for row in splits.held_out for name in row}, key=str) if of_environment else None
    if Conventions.of(config).separates:
        return separated(splits, config.holdout, columns)
    return as_given(splits, columns)


def load_split(
    config: ConfigDict, split: str, kind: str, inputs: Mapping[str, Any] | None, takes_chats: Callable[[], bool]
) -> list[Row]:
    """Loads the "train" or the "test" split. The other arguments are those of `load_rows`."""
    path = config.path if split == "train" else config.eval_path
    require(path or config.source, "There is no data: set data.path, or data.source in the experiment file.")
    conventions = Conventions.of(config)
    shaper = Shaper(kind, config.columns, config.chat, bool(inputs), conventions)
    formatter = Stage.of(config.format) if config.format else None
    source = Stage.of(config.source) if config.source else None
    limits = Limits(config.max_rows, config.max_bytes)
    found: Iterable[tuple[str, Row]]
    if source and (not path or "data" in source.needs):  # a source that asks for `data` reads the files itself
        source_rows = source({"split": split, "kind": kind, "data": config, **(inputs or {})})
        found = _numbered(source_rows, f"the {split} split", limits)
    else:
        found = located(path, config.encoding, shaper, limits)
    found = iter(found)
    first = list(itertools.islice(found, 1))  # a file that is missing or too large is refused before a model is read
    shaper.questions_as_chats = conventions.questions_as_chats and takes_chats()
    if config.system_prompt and shaper.questions_as_chats:
        shaper.chat = True
    env: Any = (inputs or {}).get("env")
    defaults = {"prompt": env.prompt} if hasattr(env, "prompt") else None
    rows = shaped(itertools.chain(first, found), shaper, formatter, defaults=defaults)
    require(rows or split != "train", f"The data gives no rows of the kind {kind!r}.")
    if config.system_prompt:
        rows = [_with_system(row, config.system_prompt) for row in rows]
    return rows


def _with_system(row: Row, system: str) -> Row:
    key = next(key for key in ("prompt", "messages", "text") if row.get(key) is not None)
    return row | {key: values.with_system(row[key], system)}
