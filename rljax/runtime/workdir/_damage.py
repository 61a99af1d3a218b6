"""Telling a damaged checkpoint from a whole one, by the list of its files that was noted with it."""

import functools
import os
import pathlib
import zlib

import jax
from etils import epath

from rljax.runtime.workdir.storage import is_remote

Files = dict[str, list[int]]  # by path within the folder: the size, and perhaps a checksum


def files_in(folder: epath.Path) -> Files:
    """Lists a checkpoint's files with their sizes, and for a single process on a disk with their checksums.

    A bucket has checksums of its own, and many processes write more than one of them could read in good time.
    """
    sizes = _sizes(folder)
    if is_remote(folder) or jax.process_count() > 1:
        return {name: [size] for name, size in sizes.items()}
    return {name: [size, _checksum(folder / name)] for name, size in sizes.items()}


def difference(folder: epath.Path, files: Files) -> str:
    """Describes the first way in which the folder differs from the noted `files`; "" if it does not."""
    sizes = _sizes(folder)
    for name, (size, *checksum) in files.items():
        if name not in sizes:
            return f"{name} is missing"
        if sizes[name] != size:
            return f"{name} has {sizes[name]} bytes in place of {size}"
        if checksum and not is_remote(folder) and checksum != [_checksum(folder / name)]:
            return f"{name} has changed"
    return ""


def _sizes(folder: epath.Path) -> dict[str, int]:
    if is_remote(folder):
        import fsspec

        root = os.fspath(folder).removeprefix("gs://") + "/"
        found = fsspec.filesystem("gcs").find(os.fspath(folder), detail=True)
        return {
            name.removeprefix(root): int(details["size"]) for name, details in found.items() if not name.endswith("/")
        }
    files = (path for path in pathlib.Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _checksum(path: epath.Path) -> int:
    status = os.stat(path)
    return _read_checksum(os.fspath(path), status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(4096)  # one command asks for the latest checkpoint several times
def _read_checksum(path: str, *file_status: int) -> int:
    """Returns a file's CRC-32. The other arguments are only the cache's key: they change when the file does."""
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
