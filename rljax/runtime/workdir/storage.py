"""The ways in which a folder in a bucket differs from one on a disk."""

import importlib.util
import os
import pathlib

from etils import epath

from rljax.errors import UsageError, require


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve(path: epath.PathLike) -> epath.Path:
    """Makes a local path absolute. Of a gs:// path, checks that its bucket answers."""
    text = os.fspath(path)
    if not is_remote(text):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    require(text.startswith("gs://"), f"{text} is neither a local or mounted folder nor a gs:// path.")
    bucket = text.removeprefix("gs://").split("/")[0]
    require(bucket, f"{text} names no bucket.")
    require(importlib.util.find_spec("gcsfs"), f"{text} needs gcsfs. Install rljax with the extra `gcs`.")
    import fsspec.config

    # Cached listings would go stale, since other processes and Orbax's own client write there too.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    try:
        root = epath.Path(f"gs://{bucket}")
        if not root.exists():
            next(root.iterdir(), None)  # an account may list a bucket that it cannot see; if not, this raises why
    except Exception as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise UsageError(f"The bucket {bucket} is missing, or closed to this account. ({reason})") from error
    return epath.Path(text)


def write_whole(path: epath.Path, content: bytes) -> None:
    """Writes a file so that a crash leaves the old one or the new one, never a part."""
    if is_remote(path):  # in one call, since a file that is closed after an interruption would be committed
        import fsspec

        fsspec.filesystem("gcs").pipe_file(os.fspath(path), content)
        return
    partial = path.with_name(path.name + ".partial")
    with open(partial, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def copy_files(source: epath.Path | pathlib.Path, target: epath.Path | pathlib.Path) -> None:
    """Copies all that is under one folder into another."""
    epath.Path(target).mkdir(parents=True, exist_ok=True)
    for path in epath.Path(source).iterdir():
        if path.is_dir():
            copy_files(path, target / path.name)
        else:
            write_whole(epath.Path(target / path.name), path.read_bytes())
