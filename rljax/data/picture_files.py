"""Reading the pictures that a denoiser learns from, with their labels: from a folder, or from a data file."""

import decimal
import functools
import glob
import logging
import os
import pathlib
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from rljax import images
from rljax.data import files, image_files, image_rows, image_sources, layouts, reading, set_paths, values
from rljax.data.files import Limits
from rljax.data.json_rows import Row
from rljax.data.set_paths import Part
from rljax.data.shapes import Conventions, Shaper
from rljax.errors import UsageError, require

log = logging.getLogger("rljax")

# The columns that each field can be read from. The first that a row has is the one read.
_COLUMNS = {
    "prompt": ("prompt", "label", "labels", "class", "category", "text", "caption"),
    "image": ("image", "images", "img", "file_name", "filename", "image_path", "image_url", "file", "filepath", "path"),
    "chosen": ("chosen", "chosen_file_name"),
    "rejected": ("rejected", "rejected_file_name"),
}
_NAMES = frozenset(name for names in _COLUMNS.values() for name in names)
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_SAVED_BY_DATASETS = (("dataset_dict.json",), ("state.json", "dataset_info.json"))
_TRAINING = ("train", "training")
_HELD_OUT = ("test", "testing", "val", "valid", "validation")
# The second line's formats cannot be read. They count as images so that they are refused, and not left out.
_IMAGE = re.compile(
    r".*\.(a?png|jpe?g|jpe|jfif|gif|webp|bmp|tiff?|avif|p[bgpn]m"
    r"|hei[cf]|svg|jxl|jp2|psd|tga|exr|dcm|dng|cr[23]|nef|arw|raf|orf|rw2)\s*",
    re.IGNORECASE | re.DOTALL,
)
_NUMBER = re.compile(r"-?\d{1,20}(\.\d+)?([eE][+-]\d\d?)?")
# What operating systems and tools put into folders by themselves.
_LITTER = re.compile(
    r"\._.*|\.DS_Store|__MACOSX|Thumbs\.db|desktop\.ini|@eaDir|\.ipynb_checkpoints|\.git.*|\.cache", re.IGNORECASE
)


def read_pictures(path: str, data: ConfigDict) -> list[Row]:
    """Reads rows with a `prompt` and an `image`; with a `prompt`, `chosen` and `rejected`; or with only a `prompt`.

    A prompt is a label or a caption as text, or "" where there is none. A table's other columns are kept.

    Args:
      path: a folder of images, a folder with a subfolder for each label, a folder with a metadata.csv or
        metadata.jsonl, a glob of images, or any data that `rljax.data.read` takes.
      data: `config.data`.
    """
    location = os.path.expanduser(path)
    if _is_plain_folder(location):
        return _of_folder(_unwrapped(os.path.abspath(location)), data)
    if glob.has_magic(location) or _IMAGE.fullmatch(location):
        matches = [file for file in files.matching(location) if not _LITTER.fullmatch(os.path.basename(file))]
        if any(map(_IMAGE.fullmatch, matches)):
            return _of_glob(path, matches, data)
    return _of_table(set_paths.parts_of(path), path, data)


def has_splits(path: str) -> tuple[str, str] | None:
    """Returns the training and the held-out folder within a folder that has train/ and test/, or else None.

    Without test/, the held-out one is val/, valid/ or validation/.
    """
    location = os.path.expanduser(path)
    if not os.path.isdir(location):
        return None
    folder = _unwrapped(os.path.abspath(location))
    splits = _splits(folder)
    if splits:
        unused = [each.path for each in _entries(folder) if each.path not in splits and each.name not in _METADATA]
        _warn_of_left_out(folder, unused, "being in neither the training nor the held-out folder")
    return splits


# Folders


class _Contents(NamedTuple):
    """The paths in a folder, at any depth."""

    images: list[str]
    others: list[str]  # other files, empty folders, and whatever is hidden


def _of_folder(folder: str, data: ConfigDict) -> list[Row]:
    if splits := _splits(folder):
        raise UsageError(
            f"{folder} holds splits, which are not labels. Name the folder of one, such as {splits[0]}, and give the "
            "held-out one as data.eval_path."
        )
    contents = _contents(folder, _walk(folder), data)
    if metadata := _metadata(folder):
        return _of_metadata(folder, metadata, contents, data)
    if not contents.images:
        require(contents.others, f"{folder} is empty: it has no images.")
        raise UsageError(
            f"{folder} has no images, only {_listed(folder, contents.others)}. To read a data file, name the file "
            "itself, or a glob of several."
        )
    loose = [file for file in contents.images if os.path.dirname(file) == folder]
    nested = [file for file in contents.images if os.path.dirname(file) != folder]
    require(
        not (loose and nested),
        f"{folder} has images both in subfolders, whose names are labels ({_listed(folder, nested[:1])}), and outside "
        f"them ({_listed(folder, loose)}). Move those into a subfolder, or out of the folder.",
    )
    _warn_of_left_out(folder, contents.others, "being hidden, empty or not an image")
    rows = []
    for file in contents.images:
        label = os.path.relpath(file, folder).split(os.sep)[0] if nested else ""
        rows.append({"prompt": _normalized(label), "image": images.image_of(file)})
    return rows


def _of_glob(pattern: str, matches: list[str], data: ConfigDict) -> list[Row]:
    contents = _contents(pattern, iter(matches), data)
    _warn_of_left_out(os.path.dirname(matches[0]), contents.others, "being hidden or not an image")
    return [{"prompt": "", "image": images.image_of(file)} for file in contents.images]


def _of_metadata(folder: str, metadata: str, contents: _Contents, data: ConfigDict) -> list[Row]:
    rows = _of_table([Part(metadata, "")], metadata, data)
    require(_images_in(rows[0]), f"{metadata} names no images. It needs a column 'file_name'.")
    if os.path.dirname(metadata) != folder:  # it is for all the splits
        rows = [row for row in rows if _images_in(row)[0].path.startswith(folder + os.sep)]
        require(rows, f"{metadata} names no image in {folder}.")
    named = {_composed(image.path) for row in rows for image in _images_in(row)}
    unnamed = [file for file in contents.images if _composed(file) not in named]
    _warn_of_left_out(folder, unnamed, f"having no row in {os.path.basename(metadata)}")
    return rows


def _metadata(folder: str) -> str:
    """The file that lists a folder's images; "" if there is none. That of a split may lie in the folder above."""
    found = [entry.path for entry in _entries(folder) if entry.name.lower() in _METADATA]
    require(len(found) <= 1, f"{folder} has both {_listed(folder, found)}. Keep one, or name the one to read.")
    if found:
        return found[0]
    is_split = os.path.basename(folder).lower() in (*_TRAINING, *_HELD_OUT)
    above = [os.path.join(os.path.dirname(folder), name) for name in _METADATA if is_split]
    return next(filter(os.path.exists, above), "")


def _is_plain_folder(path: str) -> bool:
    is_saved = any(all(os.path.exists(os.path.join(path, name)) for name in names) for names in _SAVED_BY_DATASETS)
    return os.path.isdir(path) and not is_saved


def _unwrapped(folder: str) -> str:
    """Steps into a folder that only wraps the data, as an unpacked archive does. Its name is no label."""
    entries = _entries(folder)
    subfolders = _subfolders(folder)
    if len(subfolders) != 1 or _leads_back(subfolders[0].path):
        return folder
    if any(_IMAGE.fullmatch(entry.name) or entry.name.lower() in _METADATA for entry in entries):
        return folder
    inner = subfolders[0]
    names = [entry.name.lower() for entry in _entries(inner.path)]
    is_label = any(map(_IMAGE.fullmatch, names)) and inner.name.lower() not in _TRAINING
    return folder if is_label and set(names).isdisjoint(_METADATA) else _unwrapped(inner.path)


def _splits(folder: str) -> tuple[str, str] | None:
    paths = {entry.name.lower(): entry.path for entry in _subfolders(folder)}
    training = [paths[name] for name in _TRAINING if name in paths]
    held_out = [paths[name] for name in _HELD_OUT if name in paths]
    return (training[0], held_out[0]) if training and held_out else None


def _contents(name: str, paths: Iterator[str], data: ConfigDict) -> _Contents:
    """Sorts out the images, and refuses too many or too large ones before any is opened."""
    limits = Limits(data.max_rows, data.max_bytes)
    contents = _Contents([], [])
    size = 0
    for path in paths:
        if not _IMAGE.fullmatch(path) or os.path.basename(path).startswith("."):
            contents.others.append(path)
            continue
        contents.images.append(path)
        size += os.path.getsize(path) if os.path.exists(path) else 0  # a broken link is refused when it is read
        limits.check(name, rows=len(contents.images), size=size)
    return contents


def _walk(folder: str) -> Iterator[str]:
    """Yields the files at any depth, and the folders that are empty or hidden. Links are followed."""
    for entry in _entries(folder):
        if not os.path.isdir(entry) or entry.name.startswith("."):
            require(_IMAGE.fullmatch(entry.name) or os.path.exists(entry), f"{entry.path} is a link to nothing.")
            yield entry.path
            continue
        require(not _leads_back(entry.path), f"{entry.path} is a link to a folder that contains it. Remove the link.")
        inside = _walk(entry.path)
        yield next(inside, entry.path)
        yield from inside


def _leads_back(path: str) -> bool:
    """Whether a path is a link to one of the folders on the way to it."""
    return os.path.islink(path) and any(os.path.samefile(path, above) for above in pathlib.Path(path).parents)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """In the same order on every system."""
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not _LITTER.fullmatch(entry.name)]
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: (_composed(entry.name), entry.name))


def _subfolders(folder: str) -> list[os.DirEntry[str]]:
    return [entry for entry in _entries(folder) if not entry.name.startswith(".") and os.path.isdir(entry)]


def _warn_of_left_out(folder: str, paths: Sequence[str], reason: str) -> None:
    if paths:
        log.warning(f"In {folder}, left out {_listed(folder, paths)}, for {reason}.")


def _listed(folder: str, paths: Sequence[str]) -> str:
    names = ", ".join(os.path.relpath(path, folder or ".") for path in paths[:3])
    return f"{names} and {len(paths) - 3:,} more" if len(paths) > 3 else names


# Tables


def _of_table(parts: Sequence[Part], name: str, data: ConfigDict) -> list[Row]:
    shaper = Shaper("prompts", data.columns, conventions=Conventions(names=_NAMES))
    shaper.known |= _NAMES
    reach = image_files.Reach(data.image_folder, data.image_urls)
    find = functools.cache(image_files.find)  # many rows may name one file
    limits = Limits(data.max_rows, data.max_bytes)
    rows: list[Row] = []
    for place, written, part in reading.found_in(parts, name, data.encoding, shaper, limits):
        try:
            row = shaper.renamed(layouts.without_nan(written))
            rows.append(_shaped(row, functools.partial(find, folder=part.folder, reach=reach)))
        except KeyError as error:
            raise UsageError(
                f"{place} has no {error} column. It has: {', '.join(map(str, written))[:300] or 'none'}. "
                "To read another column in its place, set data.columns (--columns) to something like "
                "'image=Photo,prompt=Breed', or to 'prompt=1' for a list without a header."
            ) from error
        except ValueError as error:
            raise UsageError(f"{place}: {str(error).rstrip('.')}.") from error
        count = len(_images_in(rows[-1]))
        first = len(_images_in(rows[0]))
        require(count == first, f"{place} has another number of images than the first row: {count}, and not {first}.")
    require(rows, f"{name} is empty: it has no rows.")
    _warn_of_unread(name, rows)
    return rows


def _shaped(row: Row, find: Callable[[str], images.Image]) -> Row:
    """Raises KeyError for a column that is missing, and ValueError for a bad value."""
    columns = {field: next((name for name in names if name in row), "") for field, names in _COLUMNS.items()}
    if not any(columns.values()):
        raise KeyError("image")
    shaped = dict(row)
    shaped["prompt"] = _prompt(row.get(columns["prompt"]), columns["prompt"])
    fields = ["image"] if columns["image"] else []
    if columns["chosen"] or columns["rejected"]:
        fields = ["chosen", "rejected"]
    for field in fields:
        column = columns[field] or field
        cells = image_rows._cells(shaped.pop(column))
        if len(cells) != 1:
            raise ValueError(f"{column!r} must hold one image, and has {len(cells) or 'none'}")
        shaped[field] = images.written_image(cells[0], find)
    return shaped


def _images_in(row: Row) -> list[images.Image]:
    return [row[field] for field in ("image", "chosen", "rejected") if isinstance(row.get(field), images.Image)]


def _warn_of_unread(name: str, rows: list[Row]) -> None:
    """Warns of missing labels, and of a column that may hold the images or the labels under an unknown name."""
    unlabelled = sum(not row["prompt"] for row in rows)
    others = [column for column in rows[0] if column not in _NAMES]
    if not _images_in(rows[0]):
        image_sources.warn_of_unread(rows[0], _NAMES)
    elif 0 < unlabelled < len(rows):
        log.warning(f"In {name}, {unlabelled:,} of {len(rows):,} rows have no label. They are read without one.")
    elif unlabelled and others:
        log.warning(
            f"{name} gives no labels. If a column holds them, set data.columns (--columns) to something like "
            f"'prompt={others[0]}'."
        )


# Labels


def _prompt(value: object, column: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str | int | float | decimal.Decimal):
        raise ValueError(f"{column!r} must be one label or caption, not {values.brief(value)}")
    return _normalized(str(value))


def _normalized(label: str) -> str:
    """One spelling for each label. A table with gaps writes 3 as 3.0, and macOS writes é as two characters."""
    label = " ".join(_composed(label).split())
    is_plain = label.isascii() and label.isdigit()  # such as 007, which keeps its zeros
    if is_plain or not _NUMBER.fullmatch(label):
        return label
    number = decimal.Decimal(label)
    return str(int(number)) if number == int(number) else label


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)
