"""Rebuilding a run's config from what its workdir has recorded."""

import os
from typing import Any

from ml_collections import ConfigDict

from rljax import env_modules, experiment_files, redaction
from rljax.config import function_name, leaves, node, override, record
from rljax.data import set_paths
from rljax.errors import UsageError, require
from rljax.recipes.control_defaults import CONTROL, WRAPPERS
from rljax.recipes.text_defaults import DEVICES
from rljax.runtime import phases
from rljax.runtime.trained import check_same_kind, is_control, is_denoiser, model_config
from rljax.runtime.workdir import function_names, kept, trust
from rljax.runtime.workdir.folder import Workdir

_OF_THE_MODEL = ("normalize", "seeds", "boundaries")  # keys outside `model` that the weights depend on
_OF_ACTING = ("model", "normalize", "recipe", "env", "eval")  # the sections that a trained control agent reads
_PATHS = (".path", ".eval_path", ".image_folder", "init_from")
_INFINITIES = ("inf", "-inf")  # as they are recorded


class Untrusted(UsageError):
    """Using a workdir would run code that its user has not chosen."""

    def __init__(self, cause: str):
        super().__init__(f"{cause}. If you trust that, add --trust (in Python, trust=True).")


def revived(workdir: str, trusted: bool) -> ConfigDict:
    """Rebuilds a run's own config. Unless it is `trusted` or the user's own, it may name only shipped code."""
    header = Workdir(workdir).header()
    experiment = header.get("experiment", "")
    stored = Workdir(workdir).stored_header()
    may_run_code = trusted or trust.is_own(stored)
    foreign = f"{workdir} was not trained by you on this machine, and using it would"
    if experiment.endswith(".py") and not may_run_code:
        raise Untrusted(f"{foreign} run {experiment!r}")
    defaults: ConfigDict | dict[str, Any] = {}
    if experiment:
        defaults = phases.run_named(
            experiment_files.load(experiment)(header.get("variant", "")), header.get("phase", "")
        )
    config = _as_config(header["config"], defaults)
    if not may_run_code:
        doubts = trust.doubts(header, record(defaults))
        listed = ", ".join(doubts[:5])
        if len(doubts) > 5:
            listed += ", and more from its config.json"
        if doubts:
            raise Untrusted(f"{foreign} use {listed}")
    directory = header.get("directory", "")
    env_id = trust.env_id(header)
    # The same id may stand for other code in another folder, so the folder needs trust of its own.
    folder = env_modules.search(env_id, directory, os.getcwd())
    if folder:
        if not trusted and not trust.has_imported_from(stored, folder):
            raise Untrusted(f"Using {workdir} would import {env_id} from {folder}, as no run of yours has")
        env_modules.add(folder)
    return _with_paths_from(directory, config)


def for_acting(workdir: str, trusted: bool, *, with_env: bool) -> ConfigDict:
    """Rebuilds as much of a control run's config as its agent needs to act, and `with_env` to make its environment.

    Where those parts are all shipped, this runs no code that the workdir names. It then needs no trust, nor the
    experiment's file, nor functions that only training called.
    """
    header = Workdir(workdir).header()
    saved = header["config"]
    shipped = {*map(function_name, WRAPPERS.values()), *(function_name(method.agent) for method in CONTROL.values())}
    has_shipped_agent = all(str(name) in shipped for key, name in leaves(saved["recipe"]) if key.endswith(".fn"))
    has_own_denoiser = isinstance(saved["model"].get("denoiser"), dict)
    if not has_shipped_agent or has_own_denoiser or (with_env and not trust.has_plain_env(header)):
        return revived(workdir, trusted)
    sections = {key: saved[key] for key in _OF_ACTING}
    sections["env"] = saved["env"] | {"make": None, "potential": None, "defaults": None}
    return _as_config(sections, {})


def _with_paths_from(directory: str, config: ConfigDict) -> ConfigDict:
    """Takes relative paths from the `directory` in which the run was started, where they still exist there."""
    paths = {key: value for key, value in leaves(config) if value and key.endswith(_PATHS)}
    for key, path in paths.items():
        require(isinstance(path, str), f"In the run's config.json, {key} must be a path, not {repr(path)[:60]}.")
    return override(config, {key: seen_from(directory, config, key, path) for key, path in paths.items()})


def seen_from(directory: str, config: ConfigDict, key: str, path: str) -> str:
    """Takes the `path` of a config's `key` from a `directory`. A language model's data may be a list of paths."""
    if key in ("data.path", "data.eval_path") and not is_control(config) and not is_denoiser(config):
        return set_paths.from_directory(directory, path)
    return kept.seen_from(directory, path)


def under(experiment: str, workdir: str) -> ConfigDict:
    """Returns the config of another `experiment`, given as NAME_OR_FILE:VARIANT, with the run's model."""
    header = Workdir(workdir).header()
    saved = header["config"]
    experiment, variant = experiment_files.split(experiment)
    config = phases.run_named(experiment_files.load(experiment)(variant), header.get("phase", ""))
    check_same_kind(Workdir(workdir), config)
    if is_control(config):
        model = dict(saved["model"])
        if isinstance(model.get("denoiser"), dict):  # a function, which the record only names
            is_given = isinstance(config.model.get("denoiser"), ConfigDict)
            require(is_given, f"{workdir} has a denoiser of its own, and {experiment} gives none.")
            model["denoiser"] = config.model.denoiser
        config.model = node(**model)
    else:
        config.model = model_config(saved["model"], config.model.make)
    config.update({key: saved[key] for key in _OF_THE_MODEL if key in saved and key in config})
    return config


def for_this_machine(config: ConfigDict) -> ConfigDict:
    """Resets a run's mesh, staleness and compile cache. Its devices may not be here, and compiled programs are code."""
    if "defaults" in (config.get("env") or ()):
        config.env.defaults = None  # the networks must stay as they are, whatever env.name becomes
    known = dict(leaves(config))
    here = DEVICES | {"staleness": 0, "compile_cache": config.compile_cache and "auto"}
    return override(config, {key: value for key, value in leaves(here) if key in known})


def check_no_secret_is_missing(config: ConfigDict) -> None:
    """Refuses a config that still has the placeholder under which a secret was recorded."""
    for key, value in leaves(config):
        require(
            not (isinstance(value, str) and redaction.HIDDEN in value),
            f"{key} held a secret, which the run did not record. Give it again with --config.{key}.",
        )


def _as_config(saved: dict[str, Any], defaults: ConfigDict | dict[str, Any]) -> ConfigDict:
    fields = _revive(saved, defaults)
    try:
        return node(**fields)
    except ValueError as error:  # a key with a dot in it
        raise UsageError(f"The run's config.json is damaged: {error}") from error


def _revive(saved: dict[str, Any], defaults: ConfigDict | dict[str, Any]) -> dict[str, Any]:
    """Puts back into a recorded config what JSON cannot hold: functions, tuples and infinities.

    A value that is recorded just as the experiment's own default would be is taken from `defaults`.
    """

    def revive(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _revive(value, defaults[key] if hasattr(defaults.get(key), "items") else {})
        if key in defaults and record({key: defaults[key]})[key] == value:
            return defaults[key]
        if key in ("fn", "learner"):
            return _shipped(value)
        if isinstance(value, list):
            has_numbers = any(isinstance(item, int | float) for item in value)
            return tuple(float(item) if has_numbers and item in _INFINITIES else item for item in value)
        if value in _INFINITIES:
            return float(value)
        return value

    return {key: revive(key, value) for key, value in saved.items()}


def _shipped(name: object) -> object:
    """Returns the function or class of rljax that has this stored name."""
    found = function_names.resolve(str(name))
    require(
        found,
        f"The run used {name}, which is not in an experiment file that it recorded. Name the experiment with --config, "
        "or give its config in Python: rljax.evaluate(config, workdir), or load_agent(workdir, config=config).",
    )
    return found
