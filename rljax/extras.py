"""Using the optional packages that environments come from."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from rljax.errors import UsageError


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(
            f"This environment needs {error.name or name}: pip install 'rljax[{name.partition('.')[0]}]'."
        ) from error


@contextlib.contextmanager
def making(name: str) -> Iterator[None]:
    """Turns a wrong name, a wrong argument or a missing simulator into a message."""
    try:
        yield
    except (library("gymnasium").error.Error, ImportError, TypeError) as error:
        raise UsageError(f"The environment {name!r} cannot be made: {error}") from error
