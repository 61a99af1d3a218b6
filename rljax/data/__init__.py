"""Sources of rows, their shapes, their encoding as tokens, and the order in which a run reads them."""

from rljax.data._hub import from_hub
from rljax.data._tfds import from_tfds
from rljax.data.loading import read

__all__ = ["from_hub", "from_tfds", "read"]
