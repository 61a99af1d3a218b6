"""The formats of a workdir, and the migrations by which a run that an earlier release stored opens in this one.

All other code knows only today's format. docs/contributing.md says which changes need an entry here.
`function_names` finds stored functions, and `format_1_data` reads the data of a run that began in format 1.
"""

import copy
import json
import math
import pathlib
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from rljax import redaction
from rljax.config import leaves, override
from rljax.control.learner import UNDER_WAY
from rljax.data.files import Limits
from rljax.errors import require
from rljax.learners.state import REWARD_HISTORY
from rljax.models import precision
from rljax.runtime.workdir import _control_formats, function_names
from rljax.runtime.workdir._new_keys import Default
from rljax.types import Memory

FORMAT = 2

Header = dict[str, Any]  # the contents of config.json
Progress = dict[str, Any]  # the contents of a checkpoint's progress.json

_NO_PRETRAINING = dict(
    fn="rljax.recipes:cooper_pretraining", path="", steps=0, labelled="", learning_rate=0.0, prompts=0
)
DEFAULTS = (
    Default("data.max_rows", of_control=False, since=2, then=0, now=Limits.max_rows),
    Default("data.max_bytes", of_control=False, since=2, then=0, now=Limits.max_bytes),
    Default("env.lockstep", of_control=False, since=2, then=True, now=False),
    Default("scoring.timeout", of_control=False, since=2, then=1800.0, now=1800.0),
    Default("model.make", of_control=False, since=2, then=None, now=None),
    Default("model.encoder", of_control=False, since=2, then="auto", now="auto"),
    Default("model.image_size", of_control=False, since=2, then=0, now=0),
    Default("model.image_args", of_control=False, since=2, then={}, now={}),
    Default("optimizer.make", of_control=False, since=2, then=None, now=None),
    Default("branch_from", of_control=False, since=2, then="", now=""),
    Default("checkpoint.best", of_control=False, since=2, then=True, now=True),
    Default("log.sample_bytes", of_control=False, since=2, then=500_000, now=500_000),
    Default("epochs", of_control=False, since=2, then=0.0, now=0.0),
    Default("data.shares", of_control=False, since=2, then={}, now={}),
    Default("data.image_folder", of_control=False, since=2, then="", now=""),
    Default("data.image_urls", of_control=False, since=2, then=False, now=False),
    Default("search.priority", of_control=False, since=2, then=None, now=None, only_with="search.methods"),
    Default("search.until_solved", of_control=False, since=2, then=False, now=False, only_with="search.methods"),
    Default("search.distinct_states", of_control=False, since=2, then=False, now=False, only_with="search.methods"),
    Default("rollout.carry_over", of_control=False, since=2, then=0, now=0),
    Default("pool.skip", of_control=False, since=2, then=False, now=False),
    Default("pool.streak", of_control=False, since=2, then=8, now=8),
    Default("pool.retry", of_control=False, since=2, then=0.2, now=0.2),
    Default("pool.choose", of_control=False, since=2, then=None, now=None),
    Default("pool.parents", of_control=False, since=2, then=None, now=None),
    Default("pool.write", of_control=False, since=2, then=None, now=None),
    Default("pool.keep", of_control=False, since=2, then=None, now=None),
    Default("pool.every", of_control=False, since=2, then=10, now=10),
    Default("pool.count", of_control=False, since=2, then=32, now=32),
    Default("recipe.summary", of_control=False, since=2, then="last", now="least_gain", only_with="recipe.summary"),
    Default(
        "recipe.models.second",
        of_control=False,
        since=2,
        then=_NO_PRETRAINING,
        now=_NO_PRETRAINING,
        only_with="recipe.models.assistant.fn",
    ),
    Default("recipe.template", of_control=False, since=2, then="", now="", only_with="recipe.losses.ranking.centring"),
    *_control_formats.DEFAULTS,
)
# Format 1's classes of text learner, with the source, or the second trainer and schedule, that each has become.
_SOURCES = dict(
    Online="Sampled", Offline="Written", Recorded="Replayed", Stepwise="WrittenSteps", Labelling="LabelledSamples"
)
_SECOND_MODELS = dict(
    Archer=("archer_critic", "archer_schedule"),
    Cooper=("cooper_reward_model", "cooper_schedule"),
    Oprl=("oprl_reward_model", "oprl_schedule"),
    Spa=("spa_estimator", "spa_schedule"),
)


def check_readable(version: object, what: object) -> None:
    """Refuses a workdir or a checkpoint, `what`, whose format this release does not know."""
    require(
        version in range(1, FORMAT + 1),
        f"{what} has format {version}; this rljax reads formats 1 to {FORMAT}. Upgrade rljax.",
    )


# config.json


def header_of(stored: Header) -> Header:
    """Returns the contents of a config.json as this release would have written them."""
    header = copy.deepcopy(stored)
    header.setdefault("first_format", stored["format"])
    _split_learner(header["config"]["recipe"])
    header["config"] = function_names.with_todays_names(redaction.in_record(header["config"]))
    for default in _defaults_since(header):
        *path, last = default.key.split(".")
        parent = header["config"]
        for name in path:
            parent = parent.setdefault(name, {}) if isinstance(parent, dict) else None
        if isinstance(parent, dict):  # a section may be null
            parent.setdefault(last, copy.copy(default.then))
    return header


def _split_learner(recipe: dict[str, Any]) -> None:
    """Rewrites a recorded recipe for today's one text learner, in place.

    Format 1 had a class of learner for each source of batches, and for each method that trains a second model.
    """
    kind = str(recipe.get("learner")).rpartition(":")[2]
    if kind not in _SOURCES and kind not in _SECOND_MODELS:
        return
    recipe["learner"] = "rljax.learners:TextLearner"
    recipe["source"] = {"fn": f"rljax.learners:{_SOURCES.get(kind, 'Sampled')}"}
    recipe["schedule"] = {"fn": "rljax.learners:update_policy"}
    recipe["trainers"] = {}
    if kind in _SECOND_MODELS:
        trainer, schedule = _SECOND_MODELS[kind]
        recipe["schedule"] = {"fn": f"rljax.recipes:{schedule}"}
        recipe["trainers"] = {"second": {"fn": f"rljax.recipes:{trainer}"}}


def with_kept_defaults(config: ConfigDict, header: Header) -> ConfigDict:
    """Returns `config` with the run's own value wherever only the default has changed since the run began.

    The default compute type also changes with the device. A phase keeps the held-out prompts that it leaves out.
    """
    given = dict(leaves(config))
    recorded = dict(leaves(header["config"]))
    kept = {
        default.key: default.then
        for default in _defaults_since(header)
        if given.get(default.key) == default.now and default.key in recorded and recorded[default.key] == default.then
    }
    if given.get("model.dtype") == precision.AUTO and isinstance(recorded.get("model.dtype"), str):
        kept["model.dtype"] = recorded["model.dtype"]
    config = override(config, kept)
    if "data.trained_before" in recorded and "data" in config:  # a phase's, which was found as it began
        config.data.trained_before = tuple(recorded["data.trained_before"])
    return config


def _defaults_since(header: Header) -> list[Default]:
    """Returns the keys of this run's kind of config that are new, or have another default, since it began."""
    of_control = header["config"]["recipe"]["kind"] == "control"
    first_format = header["first_format"]
    recorded = dict(leaves(header["config"]))
    newer = [default for default in DEFAULTS if default.since > first_format and default.of_control == of_control]
    return [default for default in newer if not default.only_with or default.only_with in recorded]


def must_have_saved(header: Header, logged_step: int) -> bool:
    """Whether a run of format 1 whose log has reached this step must have written a checkpoint.

    That format kept no note of its checkpoints outside their folder, but they were due at known steps.
    """
    config = header["config"]
    return header["format"] == 1 and logged_step >= min(config["steps"], config["checkpoint"]["every"] or math.inf)


# model/


def migrate_assets(folder: pathlib.Path) -> None:
    """Adds to a copy of format 1's `model/` what its weights were trained to read."""
    prompts_file = folder / "prompts.json"
    if prompts_file.exists():
        prompts = json.loads(prompts_file.read_bytes())
        prompts_file.write_text(json.dumps(prompts | {"plain_questions": prompts["plain"]}))
    spaces_file = folder / "spaces.json"
    if spaces_file.exists():
        spaces = json.loads(spaces_file.read_bytes())
        spaces_file.write_text(json.dumps(spaces | {"divides_bytes": True}))


# checkpoints/


def progress_of(stored: Progress, folder: epath.Path) -> Progress:
    """Completes the contents of a progress.json. Format 1 noted neither its files nor the models that the run needs."""
    progress: Progress = {"format": 1, "files": None, "needs": {}, "unlogged": None} | stored
    check_readable(progress["format"], folder)
    return progress


def added_memory(name: str, version: int) -> Memory | None:
    """Returns what stands in for a part of the state that this format lacks; or None if the format has it."""
    if version == 1 and name == REWARD_HISTORY:
        return Memory({"reached": True})  # its first steps are not known, so they are not held against it
    if version == 1 and name == UNDER_WAY:
        return Memory({})  # Gymnasium's episodes were not kept, so they are truncated
    return None


def read_through(folder: epath.Path) -> None:
    """Reads all of a checkpoint, to raise if a file is missing or cut short. Format 1 has no list to check."""
    import tensorstore

    for file in folder.glob("*.npz"):
        with file.open("rb") as content, np.load(content, allow_pickle=False) as arrays:
            dict(arrays)
    if folder.name != "frozen" or (folder / "arrays").exists():
        json.loads((folder / "arrays/_METADATA").read_bytes())
        base = f"{folder}/arrays/" if "://" in str(folder) else {"driver": "file", "path": f"{folder}/arrays/"}
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()
        keys = store.list().result()
        require(keys, "its arrays are missing")
        for key in keys:
            store.read(key).result()
