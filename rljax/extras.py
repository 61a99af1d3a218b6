"""Using the optional packages that environments come from."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

from rljax.errors import UsageError


def library(name: str, extra: str = "") -> ModuleType:
    """Imports an optional package, or raises a UsageError that names the `extra` to install, by default its name."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        extra = extra or name.partition(".")[0]
        missing = error.name or name
        raise UsageError(f"This environment needs {missing}. Install rljax with the extra `{extra}`.") from error


@contextlib.contextmanager
def making(name: str) -> Iterator[None]:
    """Turns an environment's wrong name, wrong argument or missing simulator into a UsageError."""
    try:
        yield
    except (library("gymnasium").error.Error, ImportError, TypeError) as error:
        raise UsageError(f"The environment {name!r} cannot be made: {error}") from error
