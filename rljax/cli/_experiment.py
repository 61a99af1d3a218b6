"""Finding an experiment, by the name of a shipped one or as a file."""

import importlib
import importlib.util
import pathlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from rljax.errors import require, unknown


def split(config: str) -> tuple[str, str]:
    """`NAME_OR_FILE:VARIANT` as the two, with a file's path made absolute."""
    experiment, colon, variant = config.rpartition(":")
    if not colon or variant.endswith(".py"):
        experiment = config
        variant = ""
    return str(pathlib.Path(experiment).expanduser().resolve()) if experiment.endswith(".py") else experiment, variant


def shipped() -> list[str]:
    package = importlib.import_module("rljax.experiments")
    return [module.name for module in pkgutil.iter_modules(package.__path__) if not module.ispkg]


def load(experiment: str) -> Callable[[str], Any]:
    """The experiment's `get_config`."""
    if not experiment.endswith(".py"):
        if experiment not in shipped():
            raise unknown("experiment", experiment, shipped())
        return importlib.import_module(f"rljax.experiments.{experiment}").get_config
    path = pathlib.Path(experiment)
    require(path.is_file(), f"There is no experiment file {path}.")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as it could when run by itself
    spec.loader.exec_module(module)
    require(hasattr(module, "get_config"), f"{path} has no get_config(variant).")
    return module.get_config
