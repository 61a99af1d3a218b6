"""Making a config again from what a workdir has recorded of it."""

import os
from typing import Any

from ml_collections import ConfigDict

from rljax import redaction
from rljax.cli import _experiment
from rljax.config import leaves, node, override, record
from rljax.errors import require
from rljax.recipes.text_defaults import DEVICES
from rljax.runtime.workdir import formats, trust
from rljax.runtime.workdir.folder import Workdir

_OF_THE_MODEL = ("normalize", "seeds", "boundaries")
_PATHS = (".path", ".eval_path", "init_from")


def revived(workdir: str, trusted: bool) -> ConfigDict:
    """The run's own config. Unless it is `trusted` or the user's own, it may name only a shipped experiment's code."""
    header = Workdir(workdir).header()
    experiment = header.get("experiment", "")
    trusted = trusted or trust.is_own(Workdir(workdir).stored_header())
    advice = "If you trust that, add --trust. Or name an experiment with --config."
    foreign = f"{workdir} was not trained by you on this machine, and evaluating it would"
    require(trusted or not experiment.endswith(".py"), f"{foreign} run {experiment!r}. {advice}")
    known = _experiment.load(experiment)(header["variant"]) if experiment else {}
    config = node(**_revive(header["config"], known))
    doubts = [] if trusted else trust.doubts(header, record(known))
    more = ", and more from its config.json" * (len(doubts) > 5)
    require(not doubts, f"{foreign} use {', '.join(doubts[:5])}{more}. {advice}")
    paths = {key: x for key, x in leaves(config) if x and key.endswith(_PATHS)}
    moved = {key: os.path.join(header.get("directory", ""), x) for key, x in paths.items()}
    return override(config, {key: x for key, x in moved.items() if os.path.exists(x)})


def under(experiment: str, workdir: str) -> ConfigDict:
    """The config of `NAME_OR_FILE:VARIANT`, with the run's model."""
    saved = Workdir(workdir).header()["config"]
    (experiment, variant) = _experiment.split(experiment)
    config = _experiment.load(experiment)(variant)
    config.model = node(**saved["model"])
    config.update({key: saved[key] for key in _OF_THE_MODEL if key in saved and key in config})
    return config


def for_this_machine(config: ConfigDict) -> ConfigDict:
    """The run's devices need not be the ones at hand, and its compiled programs are code."""
    if "defaults" in config.env:
        config.env.defaults = None  # the networks must stay as they are, whatever env.name becomes
    known = dict(leaves(config))
    here = DEVICES | {"staleness": 0, "compile_cache": config.compile_cache and "auto"}
    return override(config, {key: x for key, x in leaves(here) if key in known})


def check_no_secret_is_missing(config: ConfigDict) -> None:
    for key, value in leaves(config):
        require(
            not (isinstance(value, str) and redaction.HIDDEN in value),
            f"{key} held a secret, which the run did not record. Give it again with --config.{key}.",
        )


def _revive(saved: dict[str, Any], known: Any) -> dict[str, Any]:
    """A recorded config with what JSON cannot hold put back: from the experiment's same key, or from rljax."""

    def revive(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _revive(value, known[key] if hasattr(known.get(key), "items") else {})
        if key in known and record({key: known[key]})[key] == value:
            return known[key]
        if key in ("fn", "learner"):
            return _shipped(value)
        return tuple(value) if isinstance(value, list) else float(value) if value in ("inf", "-inf") else value

    return {key: revive(key, value) for key, value in saved.items()}


def _shipped(name: str) -> Any:
    found = formats.function(name)
    require(
        found,
        f"The run used {name}, which is not in an experiment file that it recorded. Name the experiment with --config, "
        "or call rljax.evaluate(config, workdir).",
    )
    return found
