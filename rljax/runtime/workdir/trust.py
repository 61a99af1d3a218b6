"""Keeping a workdir from someone else from choosing code to run.

`rljax eval` rebuilds a config from config.json. That can name an experiment file, a package or a program for an
environment, an address to send a key to, or `unsafe`. So training notes a digest of all such choices in the user's own
folder, and evaluation follows only those that it finds there, or that a shipped experiment makes anyway.
"""

import contextlib
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from rljax.config import leaves
from rljax.data.digests import digest

_SECTIONS = ("env.", "rewards.", "needs.", "recipe.models.")
_GYM_ID = re.compile(r"(gymnax:|gymnasium:)?[\w/-]+")  # Gymnasium imports the module of an id like "module:Env-v0"


def choices(header: Mapping[str, Any]) -> dict[str, Any]:
    """What in a config.json could decide which code runs. Numbers cannot, and nor can the models that paths name."""
    return {
        key: value
        for key, value in leaves(header["config"])
        if key.endswith((".fn", ".learner", ".unsafe"))
        or (key.startswith(_SECTIONS) and not key.endswith(".path") and type(value) not in (int, float))
    }


def remember(header: Mapping[str, Any]) -> None:
    with contextlib.suppress(OSError):  # without a home to write to, evaluation will ask for --trust
        _mark(header).parent.mkdir(parents=True, exist_ok=True)
        _mark(header).touch()


def is_own(header: Mapping[str, Any]) -> bool:
    """Whether this user has trained, on this machine, a run that made the same choices."""
    return _mark(header).exists()


def doubts(header: Mapping[str, Any], shipped: Mapping[str, Any]) -> list[str]:
    """The choices that the record of a `shipped` config does not make."""
    plain = choices({"config": shipped})
    control = dict(leaves(shipped)).get("recipe.kind") == "control"
    return [
        f"{key}={value!r}"
        for key, value in choices(header).items()
        if value != plain.get(key)
        and not (control and key in ("env.name", "env.defaults_for") and _GYM_ID.fullmatch(str(value)))
    ]


def _mark(header: Mapping[str, Any]) -> pathlib.Path:
    return pathlib.Path("~/.cache/rljax/trusted").expanduser() / digest([header.get("experiment"), choices(header)])
