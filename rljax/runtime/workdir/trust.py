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

from rljax import env_modules
from rljax.config import leaves
from rljax.data.digests import digest

_SECTIONS = ("env.", "eval.args.", "rewards.", "needs.", "recipe.models.")
# Users' functions, which may load any path.
_MAKERS = ("model.make.", "model.denoiser.", "optimizer.make.", "optimizer.schedule.")
# Any other id, such as "module:Env-v0" or "pettingzoo:module", imports the module that it names.
_GYM_ID = re.compile(r"((gymnax|gymnasium|jaxmarl|playground|xminigrid):)?[\w/-]+")


def choices(header: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of a config.json that could decide which code runs, by their dotted keys."""
    return {key: value for key, value in leaves(header["config"]) if _could_choose_code(key, value)}


def _could_choose_code(key: str, value: object) -> bool:
    """Numbers cannot, and nor can the order of turns or the models that paths name."""
    if key.endswith((".fn", ".learner", ".unsafe")):
        return True
    if type(value) in (int, float) or key == "env.lockstep":
        return False
    return key.startswith(_MAKERS) or (key.startswith(_SECTIONS) and not key.endswith(".path"))


def remember(header: Mapping[str, Any]) -> None:
    """Notes that this user has trained a run that makes these choices, and where its environment's module was."""
    marks = [_mark(header)]
    folder = env_modules.home(env_id(header))
    if folder:
        marks.append(_mark(header, folder))
    with contextlib.suppress(OSError):  # without a home to write to, evaluation will ask for --trust
        for mark in marks:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def is_own(header: Mapping[str, Any]) -> bool:
    """Whether this user has trained, on this machine, a run that made the same choices."""
    return _mark(header).exists()


def has_imported_from(header: Mapping[str, Any], folder: str) -> bool:
    """Whether a run of this user's with the same choices took its environment's module from `folder`."""
    return _mark(header, folder).exists()


def env_id(header: Mapping[str, Any]) -> str:
    """Returns a run's `env.name`, which may name a module to import, or "" if it has none."""
    return str(dict(leaves(header["config"])).get("env.name") or "")


def doubts(header: Mapping[str, Any], shipped: Mapping[str, Any]) -> list[str]:
    """Returns, as "key=value", each choice of a run that differs from the recorded config of a `shipped` experiment."""
    shipped_choices = choices({"config": shipped})
    is_control = dict(leaves(shipped)).get("recipe.kind") == "control"
    found = []
    for key, value in choices(header).items():
        names_a_plain_env = is_control and key in ("env.name", "env.defaults_for") and _GYM_ID.fullmatch(str(value))
        if value != shipped_choices.get(key) and not names_a_plain_env:
            found.append(f"{key}={value!r}")
    return found


def has_plain_env(header: Mapping[str, Any]) -> bool:
    """Whether a control run's environment is made from an id alone, which no experiment file may have registered."""
    env = header["config"]["env"]
    has_own_code = header.get("experiment", "").endswith(".py") or env.get("make")
    has_args = env["args"] or header["config"]["eval"].get("args")
    return not has_own_code and not has_args and bool(_GYM_ID.fullmatch(env["name"]))


def _mark(header: Mapping[str, Any], *more: str) -> pathlib.Path:
    """Returns the file whose existence says that the run's choices are trusted."""
    name = digest([header.get("experiment"), choices(header), *more])
    return pathlib.Path("~/.cache/rljax/trusted").expanduser() / name
