"""Text data sets from TensorFlow Datasets, read without TensorFlow."""

import contextlib
import importlib
import logging
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import filelock

from rljax.errors import UsageError
from rljax.extras import library

log = logging.getLogger("rljax")


def from_tfds(split: str, *, name: str, data_dir: str = "") -> list[dict[str, Any]]:
    """Returns the rows of one split, with text decoded. A data set that `data_dir` lacks is downloaded first."""
    tfds = library("tensorflow_datasets")

    # Look no further than the data sets that TFDS ships: the community index and prepared copies live on other hosts.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    data_set = re.split("[/:]", name)[0]  # without its config or version
    with contextlib.suppress(ModuleNotFoundError):  # gsm8k and some others are unknown until imported
        importlib.import_module(f"tensorflow_datasets.text.{data_set}")
    try:
        with _preparation_lock(str(data_dir or tfds.core.constants.DATA_DIR), data_set):
            source = tfds.data_source(
                name,
                split=split,
                data_dir=data_dir or None,
                builder_kwargs={"file_format": "parquet"},  # the default format needs TensorFlow
                download_and_prepare_kwargs={"download_config": tfds.download.DownloadConfig(try_download_gcs=False)},
            )
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise UsageError(
            f"TFDS could not supply {name!r} ({type(error).__name__}: {reason}). To use a file, set data.path."
        ) from error
    return [
        {key: value.decode() if isinstance(value, bytes) else value for key, value in row.items()} for row in source
    ]


@contextlib.contextmanager
def _preparation_lock(data_dir: str, data_set: str) -> Iterator[None]:
    """Lets one of the processes that share `data_dir` prepare a data set. The others wait, and then find it there."""
    # A bucket has no locks, so there only processes that share a home take turns.
    folder = pathlib.Path("~/.cache/rljax" if "://" in data_dir else data_dir).expanduser()
    lock = filelock.FileLock(folder / f".{data_set}.lock")
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            log.info(f"Waiting for another process to prepare {data_set} in {data_dir}")
            held.enter_context(lock.acquire())
        except OSError:  # a read-only folder, in which nobody prepares anything
            pass
        yield
