"""Sources of rows, their encoding as prompts, and the order in which a run reads them."""

from rljax.data._files import read_jsonl
from rljax.data._tfds import from_tfds

__all__ = ["from_tfds", "read_jsonl"]
