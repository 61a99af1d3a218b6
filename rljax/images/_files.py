"""An image as it is kept: its size, a digest, and a way to its file. It is decoded only when its pixels are needed."""

import dataclasses
import hashlib
import io
import os
import stat
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL.Image

from rljax.errors import UsageError, require
from rljax.images import _decoding

DIGITS = 15  # of a digest, in hexadecimal: 60 bits, which fit into two token ids
MAX_BYTES = 100_000_000  # of an image's file
_MOST_UNPACKED = 1 << 15  # bytes of pixels that are kept as they are, since packing them would save little
# What an `Image` passes on to Pillow's. None of these changes the image.
_OF_PILLOW = frozenset(
    {
        "convert", "copy", "crop", "filter", "getbbox", "getchannel", "getcolors", "getextrema", "getpixel",
        "histogram", "mode", "resize", "rotate", "save", "show", "split", "tobytes", "transpose",
    }
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Image:
    """An image that rljax knows. `images.in_text` gives those of a text, and a reward gets those of a row.

    `np.asarray(image)` and Pillow's usual methods, such as `crop`, work on it. Each such call decodes it anew, so for
    more than one, call `open` first.
    """

    digest: str
    size: tuple[int, int] = dataclasses.field(compare=False)  # its width and height, as it is shown
    read: Callable[[], bytes] = dataclasses.field(compare=False, repr=False)  # gives the bytes of its file

    @property
    def width(self) -> int:
        return self.size[0]

    @property
    def height(self) -> int:
        return self.size[1]

    @property
    def path(self) -> str:
        """The path of its file; "" if it was not read from one."""
        return self.read.path if isinstance(self.read, _OnDisk) else ""

    def open(self) -> PIL.Image.Image:
        """Decodes the image to RGB, as a viewer shows it."""
        if isinstance(self.read, _Pixels):
            return self.read.picture()
        return _decoding.of_bytes(self.read(), f"The image {self.path or self.digest}")

    def __str__(self) -> str:
        name = os.path.basename(self.path) or self.digest[:6]
        return f"[image {name}, {self.width}x{self.height}]"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.open(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_PILLOW:
            raise AttributeError(f"An image of rljax has no {name!r}. Its open() gives an image of Pillow.")
        return getattr(self.open(), name)


Source = Image | PIL.Image.Image | np.ndarray | bytes | str | os.PathLike


def is_pixels(value: object) -> bool:
    """Internal: whether a value is an `Image`, an image of Pillow, or an array of any library that could be one."""
    if isinstance(value, Image | PIL.Image.Image):
        return True
    return hasattr(value, "__array__") and getattr(value, "ndim", 0) >= 2


def image_of(source: Source) -> Image:
    """Internal: checks an image and takes its digest. A string is a path."""
    if isinstance(source, Image):
        return source
    if isinstance(source, str | os.PathLike):
        return _of_path(os.fspath(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return of_bytes(bytes(source), "The image")
    if isinstance(source, PIL.Image.Image):
        return of_pixels(_decoding.of_pillow(source))
    require(
        hasattr(source, "__array__"),
        f"An image must be a path, the bytes of a file, an image of Pillow or an array, not {type(source).__name__}.",
    )
    return of_pixels(_decoding.of_array(source))


def of_bytes(data: bytes, name: str) -> Image:
    """Internal: an image whose file is kept in memory. Errors begin with `name`."""
    check_length(len(data), name)
    return Image(_digest(data), _decoding.checked_size(data, name), _InMemory(data))


def check_length(length: int, name: str) -> None:
    require(length <= MAX_BYTES, f"{name} has more than {MAX_BYTES:,} bytes, which is the limit. Scale it down.")


def _of_path(path: str) -> Image:
    if "://" not in path:
        path = os.path.abspath(os.path.expanduser(path))
    data = _read_file(path)
    digest = _digest(data)
    return Image(digest, _decoding.checked_size(data, f"The image {path}"), _OnDisk(path, digest))


def of_pixels(picture: PIL.Image.Image) -> Image:
    """Internal: the image of a plain RGB picture, which is not checked."""
    pixels = _Pixels(picture.size, picture.tobytes())
    # The digest is of the pixels, since another version of zlib may write other bytes.
    digest = _digest(repr(picture.size).encode() + pixels.data)
    return Image(digest, picture.size, pixels if len(pixels.data) <= _MOST_UNPACKED else _InMemory(pixels()))


# The ways to an image's file. They are classes, and not closures, so that a row with an image can be pickled.


@dataclasses.dataclass(frozen=True)
class _OnDisk:
    path: str
    digest: str

    def __call__(self) -> bytes:
        data = _read_file(self.path)
        require(_digest(data) == self.digest, f"The image {self.path} has changed since it was first read.")
        return data


@dataclasses.dataclass(frozen=True)
class _InMemory:
    data: bytes

    def __call__(self) -> bytes:
        return self.data


@dataclasses.dataclass(frozen=True)
class _Pixels:
    size: tuple[int, int]
    data: bytes

    def picture(self) -> PIL.Image.Image:
        return PIL.Image.frombytes("RGB", self.size, self.data)

    def __call__(self) -> bytes:
        file = io.BytesIO()
        self.picture().save(file, "PNG", compress_level=1)
        return file.getvalue()


def _read_file(path: str) -> bytes:
    name = f"The image {path}"
    require("\0" not in path, f"{path!r} is not a path.")
    try:
        if "://" in path:
            return _read_from_bucket(path, name)
        # Opening a pipe would wait for ever, and a device may never end.
        status = os.stat(path)
        require(not stat.S_ISDIR(status.st_mode), f"{name} is a folder.")
        require(stat.S_ISREG(status.st_mode), f"{name} is a pipe, a socket or a device, and not a file.")
        check_length(status.st_size, name)
        with open(path, "rb") as file:
            return file.read(status.st_size)
    except FileNotFoundError as error:
        raise UsageError(f"{name} does not exist.") from error
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror or error}.") from error


def _read_from_bucket(path: str, name: str) -> bytes:
    from etils import epath

    require(path.startswith(("gs://", "s3://", "az://")), f"{name} is a URL. Give a path, or the bytes of the file.")
    file = epath.Path(path)
    check_length(file.stat().length, name)
    return file.read_bytes()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGITS]
