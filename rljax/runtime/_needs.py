"""The other models that a run needs. Each is loaded from a path, or else is first trained in a folder of its name.

A later phase of a run in phases needs earlier ones, whose folders lie beside its own.
"""

import hashlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from rljax import hosts, marks
from rljax.config import Stage, bind, override
from rljax.errors import UsageError, require
from rljax.learners.learner import START
from rljax.models.hf import model_files
from rljax.policies.placement import without_samplers
from rljax.rewards import pretrained
from rljax.runtime.trained import is_control, source_at
from rljax.runtime.workdir import kept, phase_list, storage
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir
from rljax.types import Learner

log = logging.getLogger("rljax")

Version = dict[str, Any]  # of a model: its "step" if it is a run's, and a "digest"


@marks.names_a_phase
def earlier_phase(*, name: str) -> str:
    """For `needs` or `recipe.models` of a phase: the model that the earlier phase of this `name` ended with.

    As the need "start", it is the model that the phase starts from, and an empty `name` is then the one that the whole
    run starts from. It is no path, so the workdir may move.
    """
    return name


def phases_needed(config: ConfigDict) -> dict[str, str]:
    """Returns the name of each earlier phase that a config needs, by the key of that need, such as "needs.start"."""
    needed = {}
    for section in ("needs", "recipe.models"):
        for name, node in config[section].items():
            if node.get("fn") is earlier_phase:
                require("name" in node, f"{section}.{name} needs the name of a phase: bind(earlier_phase, name=...).")
                needed[f"{section}.{name}"] = node.name
    return needed


def with_earlier_phase(config: ConfigDict, workdir: epath.Path | None) -> ConfigDict:
    """Returns the config with the path of each earlier phase that it needs, which the runs that it needs inherit.

    That of its start becomes `init_from`.
    """
    needed = phases_needed(config)
    if workdir is None or not needed:
        return config
    config = override(config, {})
    for key, phase in needed.items():
        path = str(workdir.parent / phase)
        if key == f"needs.{START}":
            config.init_from = path
            del config.needs[START]
        else:
            section, _, name = key.rpartition(".")
            config[section][name] = bind(pretrained, path=path)
    return config


def check_paths(config: ConfigDict, workdir: epath.Path, learner: Learner) -> None:
    """Refuses a path that leads to no model, without loading any. One inside `workdir` may be yet to be trained."""
    for section in ("needs", "recipe.models"):
        for name, node in config[section].items():
            path = node.get("path")
            if not path or not learner.uses(name) or storage.resolve(path).is_relative_to(workdir):
                continue
            if kept.is_run(path):
                kept.find(path)
            else:
                model_files.describe_with_tokenizer(path)


def lend_all(
    config: ConfigDict,
    workdir: epath.Path | None,
    learner: Learner,
    noted: Mapping[str, Version],
    train: Callable[[ConfigDict, str], object] | None = None,
) -> dict[str, Version]:
    """Hands the learner each model of `config.needs` and `recipe.models` that it uses.

    Such a node has a `path`, or else its function says what to use: a path, the config of a run that makes the model,
    or a stand-in for the model.

    Args:
      config: the run's config.
      workdir: the run's folder, inside which the runs that it needs are trained; None if there is no run.
      learner: is lent the models.
      noted: the versions that the run has used so far, by config key. A model that has changed since is refused.
      train: trains a run that is needed, given its config and folder. Without it, such runs must have finished.

    Returns:
      The version of each model that the run goes on using, by config key.
    """
    config = with_earlier_phase(config, workdir)
    versions = {}
    for section in ("needs", "recipe.models"):
        for name, node in config[section].items():
            if not learner.uses(name):
                continue
            key = f"{section}.{name}.path"
            require(
                node.get("fn") is not earlier_phase,
                f"The {name} is the model of the phase {node.get('name')}, so this needs the workdir of that run.",
            )
            path = node.get("path")
            default = None if path else Stage.of(node)({"config": config})
            if isinstance(default, str):
                path = default
            elif isinstance(default, ConfigDict):
                if workdir is None:
                    raise UsageError(f"This needs a {name}, which only a run would train. Give one as --config.{key}.")
                path = str(workdir / name)
                if train:
                    log.info(f"{key} is empty, so that model is trained first, in {path}")
                    train(default if default.get("staleness") else without_samplers(default), path)
                    log.info(f"The run in {path} has finished. The run that uses its model starts now.")
                config = override(config, {key: path})  # so that a later one need not train it again
            if not path:
                learner.lend(name, default)
            elif is_control(config) or name.startswith(START):  # what the run takes from it is in its own checkpoint
                if not train and is_control(config):  # so the step that it took need not have been kept since
                    path = kept.split(path)[0]
                learner.lend(name, source_at(path, config))
            else:
                versions[key] = _version(key, path, noted.get(key))
                learner.lend(name, source_at(kept.split(path)[0], config, versions[key]["step"], name))
    return versions


def _version(key: str, path: str, noted: Version | None) -> Version:
    """Returns the version of the model at `path`, which must be the `noted` one if there is any."""
    changed = f"The model at {key}, {path}, is not the one that this run has used"
    advice = (
        "Put that one back; or, to go on with today's, start a new workdir with --config.init_from. "
        f"`rljax eval` takes today's if it is given --config.{key}."
    )
    if kept.is_run(path):
        step = noted["step"] if noted else kept.find(path).step_of_run
        phase = phase_list.at(Workdir(kept.split(path)[0]), step)
        checkpoints = Checkpoints(phase.run.path)
        own_step = step - phase.steps_before
        require(own_step in hosts.on_leader(checkpoints.steps), f"{changed}: its step {step} is gone. {advice}")
        version = {"step": step, "digest": checkpoints.digest(own_step)}
    else:
        version = {"step": None, "digest": _digest_of_files(path)}
    require(not noted or noted == version, f"{changed}: its weights have changed. {advice}")
    return version


def _digest_of_files(name: str) -> str:
    """Returns a digest of the weights of a Hugging Face model, and of its adapter if it is one."""
    folders = [model_files.locate(name, model_files.WEIGHT_FILES), model_files.adapter_at(name)]
    total = hashlib.sha256()
    for folder in filter(None, folders):
        for path in sorted(folder.glob("*model*.safetensors")):
            with open(path, "rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
