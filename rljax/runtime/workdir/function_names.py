"""Finding the function that a stored name, such as "rljax.losses:ppo_clip", stands for today."""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

import rljax
from rljax.config import function_name
from rljax.runtime.workdir._renamed import RENAMED

_NAME = re.compile(r"rljax[\w.]*:\w+|\w+:\w+")
_MOST_DOTS = 8  # in a module's name. Importing recurses once for each, and none of rljax's has so many.


def resolve(stored: str) -> Callable[..., Any] | None:
    """Returns the function or class of rljax that a stored name stands for, wherever it lives today.

    The result is None if rljax defines nothing by that name, or several things.
    """
    module, _, name = RENAMED.get(stored, stored).partition(":")
    if module.count(".") > _MOST_DOTS:
        return None
    return _find(module, name)


@functools.cache  # a header names dozens of functions, and each that has moved is sought among all imported modules
def _find(module: str, name: str) -> Callable[..., Any] | None:
    if not module.startswith("rljax."):
        module = f"rljax.experiments.{module}"
    found = _defined_under(module, name)
    if not found and not module.startswith("rljax.experiments."):  # it may have moved to another package
        for package in rljax._SUBPACKAGES:
            importlib.import_module(f"rljax.{package}")
        found = _defined_under("rljax", name)
    return found[0] if len(found) == 1 else None


def with_todays_names(value: Any) -> Any:
    """Returns a recorded config, or a part of one, with each of rljax's functions under the name that it has today."""
    if isinstance(value, dict):
        return {key: with_todays_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_todays_names(item) for item in value]
    if isinstance(value, str) and _NAME.fullmatch(value) and (value.startswith("rljax.") or value in RENAMED):
        function = resolve(value)
        if function:
            return function_name(function)
    return value


def _defined_under(package: str, name: str) -> list[Callable[..., Any]]:
    """Returns what a package offers by this name; or else all that its imported modules define by it."""
    try:
        home = importlib.import_module(package)
    except ImportError:
        return []
    offered = getattr(home, name, None) if package != "rljax" else None
    if callable(offered) and getattr(offered, "__module__", "").startswith("rljax."):
        return [offered]
    found = []
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(f"{package}.") and ".experiments" not in module_name:
            candidate = vars(module).get(name)
            if candidate is not None and getattr(candidate, "__module__", None) == module.__name__:
                found.append(candidate)
    return found
