"""Telling a config.json that is damaged, or was edited wrongly, from one that rljax can read."""

from collections.abc import Iterator
from typing import Any

from rljax.chat.json_values import MOST_DEPTH, too_deep

_TYPES: dict[str, Any] = {
    "an object": dict,
    "an object or null": dict | None,
    "a list": list,
    "text": str,
    "a number": int | float,
    "a number or null": int | float | None,
    "anything": object,
}
_SECTIONS = ("data", "env", "eval", "log", "needs", "optimizer", "pool", "rewards", "rollout", "scoring", "search")

# The entries that are read before the config has been rebuilt, by their dotted keys, and what each must be.
_REQUIRED = {
    "format": "a number",
    "config": "an object",
    "config.steps": "a number",
    "config.compile_cache": "anything",
    "config.model": "an object",
    "config.recipe": "an object",
    "config.recipe.kind": "text",
    "config.checkpoint": "an object",
    "config.checkpoint.every": "a number or null",
}
_REQUIRED_OF_CONTROL = {
    "config.normalize": "an object",
    "config.eval": "an object",
    "config.env": "an object",
    "config.env.name": "text",
    "config.env.args": "anything",
}
_OPTIONAL = {
    "first_format": "a number",
    "config.env.defaults_for": "text",
    "config.data.trained_before": "a list",
    **dict.fromkeys(("experiment", "variant", "phase", "directory"), "text"),
    **dict.fromkeys(("overrides", "code", "environment"), "an object"),
    **dict.fromkeys((f"config.{section}" for section in _SECTIONS), "an object or null"),
}
_MISSING = object()


def flaw(header: object) -> str:
    """Describes the first thing that is wrong with the contents of a config.json; "" if nothing is."""
    return next(_flaws(header), "")


def _flaws(header: object) -> Iterator[str]:
    if too_deep(header):
        yield f"it is nested more than {MOST_DEPTH} deep"
    required = _REQUIRED
    if _entry(header, "config.recipe.kind") == "control":
        required = required | _REQUIRED_OF_CONTROL
    for key, kind in (_OPTIONAL | required).items():
        value = _entry(header, key)
        if value is _MISSING and key in required:
            yield f"it has no {key}"
        if value is not _MISSING and not isinstance(value, _TYPES[kind]):
            yield f"{key} must be {kind}, not {repr(value)[:60]}"


def _entry(header: Any, key: str) -> object:
    for name in key.split("."):
        header = header.get(name, _MISSING) if isinstance(header, dict) else _MISSING
    return header
