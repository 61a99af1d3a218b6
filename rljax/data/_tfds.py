"""Text data sets from TensorFlow Datasets, read without TensorFlow."""

import contextlib
import importlib
from typing import Any

from rljax._errors import UsageError


def from_tfds(split: str, *, name: str, data_dir: str = "") -> list[dict[str, Any]]:
    """The rows of one split, with text decoded. A data set that is not yet in `data_dir` is downloaded first."""
    import tensorflow_datasets as tfds

    # Look no further than the data sets that TFDS ships: the community index and prepared copies live on other hosts.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    with contextlib.suppress(ModuleNotFoundError):  # gsm8k and some others are unknown until imported
        importlib.import_module(f"tensorflow_datasets.text.{name.split('/')[0].split(':')[0]}")
    try:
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
