"""Using the optional packages that environments and data come from."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

from rljax.errors import UsageError

# These come with rljax, except on a Python that they do not support yet. Each has what to use in its place.
_NOT_ON_315 = {
    "gymnax": "name one of Gymnasium's environments, as in env.name=gymnasium:CartPole-v1",
    "tensorflow_datasets": "set data.path to a file, or to hf:NAME",
}


def library(name: str, extra: str = "") -> ModuleType:
    """Imports an optional package, or raises a UsageError that names the `extra` to install, by default its name."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if error.name in _NOT_ON_315:
            raise UsageError(
                f"This needs {error.name}, which is installed with rljax only on Python 3.14 and earlier. "
                f"Use such a Python, or {_NOT_ON_315[error.name]}."
            ) from error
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
