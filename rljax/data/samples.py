"""A denoiser's data: prompts, each perhaps with a clean sample, or with a better and a worse one."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from rljax import images
from rljax.config import Stage
from rljax.data import picture_files
from rljax.data.files import Limits
from rljax.data.json_rows import Row
from rljax.data.splits import Splits, hold_out_by
from rljax.data.tasks import Task
from rljax.errors import UsageError, require

log = logging.getLogger("rljax")

CLEAN = "clean"  # the column of a checked row that holds its samples
_ONE = ("image", "sample")  # either of these columns holds a row's only sample
_PAIR = ("chosen", "rejected")
_ROUNDING = 1e-3
_KEPT_FILES = 100_000


@dataclasses.dataclass(frozen=True)
class DenoisingTask(Task):
    """A `Task` of a denoiser. Its only token is its label's number."""

    stored: np.ndarray  # internal: `clean`, with pictures kept as bytes

    @property
    def clean(self) -> np.ndarray:
        """The row's own samples [N, ...], the better first. N is 0, 1 or 2."""
        return as_numbers(self.stored)


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Samples with their prompts. It equals only itself, so what is fitted to it can be cached."""

    prompts: Sequence[str]
    stored: Sequence[np.ndarray]  # internal

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Examples":
        """Internal: the first sample of each checked row that has any."""
        rows = [row for row in rows if len(row[CLEAN])]
        return cls([row["prompt"] for row in rows], [row[CLEAN][0] for row in rows])

    def samples(self, places: Iterable[int]) -> np.ndarray:
        """Those at some places, as [N, ...]."""
        return np.stack([as_numbers(self.stored[place]) for place in places])


def as_numbers(stored: np.ndarray) -> np.ndarray:
    return stored / np.float32(127.5) - 1 if stored.dtype == np.uint8 else stored


def load_samples(data: ConfigDict, kind: str, shape: Sequence[int]) -> Splits:
    """Loads the checked rows of `config.data`. It has none if there is neither a path nor a source.

    Args:
      data: the config's node.
      kind: what the method needs of each row: "prompts", "samples" or "pairs".
      shape: of the denoiser's samples.
    """
    train, held_out = (checked_rows(rows, shape, data) for rows in _given_rows(data, kind))
    require(train or not (data.path or data.source), "The data gives no training rows.")
    if kind != "prompts":
        require(train, "This method learns from data. Set data.path to a folder of images, or give a source.")
        _check_kind([*train, *held_out], kind)
    if not train or not all(len(row[CLEAN]) for row in train):
        # What is held out from a list of labels is the noise, and not a row.
        trained = {row["prompt"] for row in train}
        held_out = held_out or train
        return Splits(train, held_out, sum(row["prompt"] in trained for row in held_out) / max(len(held_out), 1))
    if not held_out:
        return hold_out_by(train, list(map(_digest, train)), data.holdout, "samples")
    seen = {_digest(row) for row in held_out}
    kept = [row for row in train if _digest(row) not in seen]
    if not kept:
        return Splits(train, held_out, trained_on=1.0)
    if len(kept) < len(train):
        log.warning(f"Dropped {len(train) - len(kept)} training rows whose samples are also held out.")
    return Splits(kept, held_out)


def _given_rows(data: ConfigDict, kind: str) -> tuple[Iterable[Row], Iterable[Row]]:
    train: Iterable[Row] = ()
    held_out: Iterable[Row] = ()
    path, eval_path = (data.path and picture_files.has_splits(data.path)) or (data.path, "")
    if path:
        train = picture_files.read_pictures(path, data)
    elif data.source:
        train = Stage.of(data.source)({"split": "train", "kind": kind}) or ()
    if data.eval_path or eval_path:
        held_out = picture_files.read_pictures(data.eval_path or eval_path, data)
    elif data.source and not path:
        held_out = Stage.of(data.source)({"split": "test", "kind": kind}) or ()
    return train, held_out


def checked_rows(rows: Iterable[Row], shape: Sequence[int], data: ConfigDict | None = None) -> list[Row]:
    """Each row with a text as its "prompt", and its samples, in this shape, under `CLEAN`."""
    limits = Limits(data.max_rows, data.max_bytes) if data else Limits()
    checked: list[Row] = []
    size = 0
    for row in rows:
        try:
            checked.append(_checked(row, tuple(shape)))
        except UsageError as error:
            raise UsageError(f"Row {len(checked) + 1} of the data: {error}") from error
        size += checked[-1][CLEAN].nbytes
        limits.check("The data", len(checked), size)
    return checked


def _checked(row: Row, shape: tuple[int, ...]) -> Row:
    require(isinstance(row, Mapping), f"It is a {type(row).__name__}, and must be a dict with a 'prompt' or a sample.")
    present = tuple(name for name in (*_ONE, *_PAIR) if row.get(name) is not None)
    require(
        present == _PAIR or (len(present) <= 1 and not set(present) & set(_PAIR)),
        f"It has {' and '.join(present)}. A row has one 'image' or 'sample', or both 'chosen' and 'rejected'.",
    )
    prompt = row.get("prompt", row.get("label"))
    require(present or prompt is not None, f"It has no 'prompt', 'image' or 'sample', only: {', '.join(row)}.")
    require(
        prompt is None or isinstance(prompt, str | int | np.integer),
        f"A denoiser's prompt is a text or a whole number, not a {type(prompt).__name__}.",
    )
    samples = [_stored(row[name], shape) for name in present]
    if len({sample.dtype for sample in samples}) > 1:
        samples = list(map(as_numbers, samples))
    others = {name: value for name, value in row.items() if name not in (*_ONE, *_PAIR)}
    clean = np.stack(samples) if samples else np.zeros((0, *shape), np.float32)
    return others | {"prompt": "" if prompt is None else str(prompt), CLEAN: clean}


def _stored(value: object, shape: tuple[int, ...]) -> np.ndarray:
    """An image or a file as bytes, and an array of floats as it is."""
    is_array = isinstance(value, list | tuple) or hasattr(value, "dtype")
    if not images.is_picture(shape):
        require(is_array, f"model.shape is {shape}, which is no picture, so a sample must be an array of numbers.")
    elif not is_array or np.asarray(value).dtype == np.uint8:
        image = images.image_of(value)  # type: ignore[arg-type]
        return _of_file(image, shape) if image.path else images.fitted(image.open(), shape)
    array = np.asarray(value, np.float32)
    if images.is_picture(shape) and array.ndim == 2:
        array = array[..., None]
    require(array.shape == shape, f"Its sample has the shape {array.shape}, and model.shape is {shape}.")
    require(np.isfinite(array).all(), "Its sample has numbers that are not finite.")
    require(
        not images.is_picture(shape) or np.abs(array).max() <= 1 + _ROUNDING,
        f"A picture's numbers run from -1 to 1, and these reach {np.abs(array).max():g}. Scale them, or give uint8.",
    )
    return array


@functools.lru_cache(_KEPT_FILES)  # each phase reads the data twice, and decoding large photographs is slow
def _of_file(image: images.Image, shape: tuple[int, ...]) -> np.ndarray:
    return images.fitted(image.open(), shape)


def _check_kind(rows: Sequence[Row], kind: str) -> None:
    least = 2 if kind == "pairs" else 1
    lacking = sum(len(row[CLEAN]) < least for row in rows)
    what = "a 'chosen' and a 'rejected' image" if kind == "pairs" else "an image or a sample"
    require(not lacking, f"This method needs {what} in each row, and {lacking} of {len(rows)} rows lack that.")


def _digest(row: Row) -> str:
    """Of a pair, that of its chosen sample, which may be in many pairs, and which denoising learns."""
    return hashlib.sha256(as_numbers(row[CLEAN][:1]).tobytes()).hexdigest()
