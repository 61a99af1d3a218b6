"""The images of saved samples. A tag means nothing outside its process, so a file's name takes its place."""

import io
import re
from collections.abc import Callable, Iterable
from typing import Any

import PIL.Image
from etils import epath

from rljax import images
from rljax.runtime.workdir import storage
from rljax.types import Sample

FOLDER = "sample_images"  # of a workdir
COLUMN = "image_files"  # of samples.jsonl: the files that a row's texts name
FILE = re.compile(rf"{FOLDER}/[0-9a-f]+\.webp")
MENTION = re.compile(rf"\[image ({FILE.pattern})\]")

_LONGEST_SIDE = 512  # pixels
_MOST_EXACT_PIXELS = 128 * 128  # a copy up to this size is not compressed with loss, since each pixel may count


def save_small_copies(samples: Iterable[Sample], workdir: epath.Path) -> None:
    """Writes a small copy of each image of some samples, unless the workdir has it already."""
    for image in images.within(list(samples)):
        path = workdir / _file_of(image.digest)
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            storage.write_whole(path, _small_copy(image))


def with_files_named(sample: Sample) -> Sample:
    """A sample as samples.jsonl has it, with "[image FILE]" in the place of each tag."""
    files = []

    def mention(digest: str) -> str:
        files.append(_file_of(digest))
        return f"[image {files[-1]}]"

    named = _with_texts(sample, lambda text: images.with_names(text, mention))
    return named | {COLUMN: list(dict.fromkeys(files))} if files else sample


def as_data_row(sample: Sample, folder: epath.Path) -> Sample:
    """A sample as a row of a data file, whose images are written whole to a `folder` beside that.

    Those of its prompt and its observations are in its column `images`, and each one's place is marked "<image>".
    """
    files = []

    def mark(text: str) -> str:
        for image in images.in_text(text):
            files.append(f"{folder.name}/{_whole_copy(image, folder)}")
        return images.without_images(text, "<image>")

    shown = {name: _with_texts(sample[name], mark) for name in ("prompt", "observations") if name in sample}
    drawn = images.in_text(sample.get("completion") or "")
    row = _with_texts(sample | shown, images.readable)
    if drawn:  # a denoiser's picture
        row["image"] = f"{folder.name}/{_whole_copy(drawn[0], folder)}"
    if not files:
        return row
    if "images" in row:  # a reward has logged it
        row["logged/images"] = row["images"]
    return row | {"images": files}


def _file_of(digest: str) -> str:
    return f"{FOLDER}/{digest}.webp"


def _small_copy(image: images.Image) -> bytes:
    picture = image.open()
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    picture.save(file, "WEBP", lossless=picture.width * picture.height <= _MOST_EXACT_PIXELS, method=2)
    return file.getvalue()


def _whole_copy(image: images.Image, folder: epath.Path) -> str:
    """Writes an image's own file, and returns its name."""
    content = image.read()
    kind = PIL.Image.open(io.BytesIO(content)).format or "png"
    name = f"{image.digest}.{kind.lower()}"
    if not (folder / name).exists():
        folder.mkdir(exist_ok=True)
        storage.write_whole(folder / name, content)
    return name


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Changes every text within nested lists and dicts."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, change) for item in value]
    return value
