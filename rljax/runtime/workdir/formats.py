"""The formats of a workdir, and the migrations by which a run that an earlier release stored opens in this one.

All other code knows only today's format. docs/contributing.md says which changes need an entry here.
"""

import copy
import functools
import hashlib
import importlib
import json
import logging
import math
import pathlib
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

import rljax
from rljax import redaction
from rljax.config import function_name, leaves, override
from rljax.control.learner import UNDER_WAY
from rljax.data import fields, layouts, values
from rljax.data.files import Limits
from rljax.data.json_rows import Row
from rljax.data.shapes import Conventions
from rljax.errors import UsageError, require
from rljax.learners.encoder import Encoder
from rljax.learners.state import COLLECTOR, KEPT_REFERENCE, REWARD_HISTORY
from rljax.runtime.workdir import _control_formats
from rljax.runtime.workdir._format_1_tokens import Tokens
from rljax.runtime.workdir._new_keys import Default
from rljax.runtime.workdir._renamed import RENAMED
from rljax.types import Memory, Stored

log = logging.getLogger("rljax")

FORMAT = 2


DEFAULTS = (
    Default("data.max_rows", False, 2, then=0, now=Limits.max_rows),
    Default("data.max_bytes", False, 2, then=0, now=Limits.max_bytes),
    Default("scoring.timeout", False, 2, then=1800.0, now=1800.0),
    Default("model.make", False, 2, then=None, now=None),
    Default("optimizer.make", False, 2, then=None, now=None),
    *_control_formats.DEFAULTS,
)
# Format 1's learners of text, with what stands for each today.
_SOURCES = dict(
    Online="Sampled", Offline="Written", Recorded="Replayed", Stepwise="WrittenSteps", Labelling="LabelledSamples"
)
_SECOND_MODELS = dict(
    Archer=("archer_critic", "archer_schedule"),
    Cooper=("cooper_reward_model", "cooper_schedule"),
    Oprl=("oprl_reward_model", "oprl_schedule"),
    Spa=("spa_estimator", "spa_schedule"),
)


def check_readable(version: Any, what: object) -> None:
    require(
        version in range(1, FORMAT + 1),
        f"{what} has format {version}; this rljax reads formats 1 to {FORMAT}. Upgrade rljax.",
    )


# config.json


def header_of(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json as this release would have written them."""
    header = copy.deepcopy(stored)
    header.setdefault("first_format", stored["format"])
    _split_learner(header["config"]["recipe"])
    header["config"] = _with_todays_names(redaction.in_record(header["config"]))
    for default in _defaults_since(header):
        *path, last = default.key.split(".")
        parent = functools.reduce(lambda at, name: at.setdefault(name, {}), path, header["config"])
        parent.setdefault(last, default.then)
    return header


def _split_learner(recipe: dict[str, Any]) -> None:
    """Format 1 had a class of learner for each source of batches, and for each method that trains a second model."""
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


def with_kept_defaults(config: ConfigDict, header: dict[str, Any]) -> ConfigDict:
    """`config`, but with the run's own value wherever only the default has changed."""
    ours = dict(leaves(config))
    theirs = dict(leaves(header["config"]))
    kept = [x for x in _defaults_since(header) if ours.get(x.key) == x.now and theirs[x.key] == x.then]
    return override(config, {default.key: default.then for default in kept})


def _defaults_since(header: dict[str, Any]) -> list[Default]:
    of_control = header["config"]["recipe"]["kind"] == "control"
    return [x for x in DEFAULTS if x.since > header["first_format"] and x.of_control == of_control]


def _with_todays_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_todays_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_todays_names, value))
    if isinstance(value, str) and re.fullmatch(r"rljax[\w.]*:\w+|\w+:\w+", value):
        moved = function(value) if value.startswith("rljax.") or value in RENAMED else None
        return function_name(moved) if moved else value
    return value


def function(stored: str) -> Any:
    """The function or class of rljax that a stored name stands for, wherever it lives today; or None."""
    module, _, name = RENAMED.get(stored, stored).partition(":")
    if not module.startswith("rljax."):
        module = f"rljax.experiments.{module}"
    found = _defined_under(module, name)
    if not found and not module.startswith("rljax.experiments."):
        for package in rljax._SUBPACKAGES:
            importlib.import_module(f"rljax.{package}")
        found = _defined_under("rljax", name)
    return found[0] if len(found) == 1 else None


def _defined_under(package: str, name: str) -> list[Any]:
    """What that package offers by the name; or else what its own files define by it."""
    try:
        home = importlib.import_module(package)
    except ImportError:
        return []
    offered = getattr(home, name, None) if package != "rljax" else None
    if callable(offered) and getattr(offered, "__module__", "").startswith("rljax."):
        return [offered]
    inside = f"{package}."
    files = [file for key, file in list(sys.modules.items()) if key.startswith(inside) and ".experiments" not in key]
    return [x for file in files if getattr(x := vars(file).get(name), "__module__", None) == file.__name__]


def must_have_saved(header: dict[str, Any], logged_step: int) -> bool:
    """Format 1 kept no note of its checkpoints outside their folder, but they were due at known steps."""
    config = header["config"]
    return header["format"] == 1 and logged_step >= min(config["steps"], config["checkpoint"]["every"] or math.inf)


# model/


def migrate_assets(folder: pathlib.Path) -> None:
    """Adds to a copy of format 1's `model/` what its weights were trained to read."""
    if (file := folder / "prompts.json").exists():
        prompts = json.loads(file.read_bytes())
        file.write_text(json.dumps(prompts | {"plain_questions": prompts["plain"]}))
    if (file := folder / "spaces.json").exists():
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"divides_bytes": True}))


# checkpoints/


def progress_of(stored: dict[str, Any], folder: object) -> dict[str, Any]:
    """The contents of a progress.json. Format 1 noted neither its files nor the models that the run needs."""
    progress: dict[str, Any] = {"format": 1, "files": None, "needs": {}, "unlogged": None} | stored
    check_readable(progress["format"], folder)
    return progress


def added_memory(name: str, version: int) -> Memory | None:
    """What stands for a part of the state that a checkpoint of that format does not have."""
    if version == 1 and name == REWARD_HISTORY:
        return Memory({"reached": True})  # its first steps are not known, so they are not held against it
    if version == 1 and name == UNDER_WAY:
        return Memory({})  # Gymnasium's episodes were not kept, so they are truncated
    return None


def read_through(folder: epath.Path) -> None:
    """Raises if a file of a checkpoint is missing or cut short, for format 1, which has no list of them."""
    import numpy as np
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


# The data of a run that began in format 1. Its weights, its place in the data and its held-out set all depend on the
# prompts as they were read then, so it keeps those. Only which responses count as good is mended, and
# how written replies are shown.


def with_conventions(config: ConfigDict, header: dict[str, Any]) -> ConfigDict:
    """The config from which to make the learner that goes on with a run."""
    if header["first_format"] > 1 or config.recipe.kind == "control":
        return config
    return _reading(config, _with_mended_verdict, _kept_prompts, _mended_examples)


def _reading(
    config: ConfigDict, layout: Callable[[Row, layouts.Purpose], Row], prompt_encoder: Any, example_encoder: Any
) -> ConfigDict:
    config = override(config, {})
    config.data.conventions = Conventions(
        cleaned=dict,
        layout=layout,
        names=fields.NAMES,
        solution=values.last_text,
        prompt_encoder=prompt_encoder,
        example_encoder=example_encoder,
        questions_as_chats=False,
        separates=False,
        lazy=False,
        checks_rows=False,  # they passed that release's checks, and the run cannot go on with other rows
    )
    return config


def _format_1_prompts(encoder: Encoder, encode: Any) -> Any:
    return Tokens.of(encoder).prompts


def _format_1_examples(encoder: Encoder, encode: Any) -> Any:
    return Tokens.of(encoder).examples


def _kept_prompts(encoder: Encoder, encode: Any) -> Any:
    """An episode's prompt has to be the start of its contexts."""
    return encode if encoder.env else Tokens.of(encoder).prompts


def _mended_examples(encoder: Encoder, encode: Any) -> Any:
    def mended(row: Row) -> Any:
        try:
            return encode(row)
        except UsageError as error:
            _warn_once(str(error.__cause__ or error).split(". ")[0].rstrip("."))
            return Tokens.of(encoder).examples(row)

    return mended


def _with_mended_verdict(row: Row, purpose: layouts.Purpose) -> Row:
    try:
        return layouts.with_verdict(_with_format_1_texts(row), purpose)
    except ValueError as error:
        _warn_once(str(error).split(". ")[0])
        return _as_in_format_1(row, purpose)


@functools.cache
def _warn_once(cause: str) -> None:
    log.warning(f"A new run would refuse this data: {cause}. This run goes on reading it as it began to.")


def _with_format_1_texts(row: Row) -> Row:
    row = dict(row)
    found = fields.columns_of(tuple(row))
    for column in (found[field] for field in ("prompt", "completion", "chosen", "rejected") if field in found):
        if isinstance(row[column], float) and math.isnan(row[column]) and column not in ("answer", "solution"):
            _warn_once(f"{column!r} is missing in some rows, and is read as the text 'nan'")
            row[column] = "nan"
    for field in ("prompt", "messages", "completion", "chosen", "rejected", "responses", "observations"):
        if field in found:
            row[found[field]] = _with_glued_parts(row[found[field]])
    if found.get("prompt") == "instruction" and row.get("input"):
        row["instruction"] = f"{row['instruction']}\n\n{row['input']}"
    return row


def _with_glued_parts(value: Any) -> Any:
    """Format 1 put nothing between the parts of a message's text."""
    if isinstance(value, list):
        return list(map(_with_glued_parts, value))
    parts = value.get("content") if isinstance(value, dict) else None
    if isinstance(parts, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in parts):
        return value | {"content": "".join(part["text"] for part in parts)}
    return value


def _as_in_format_1(row: Row, purpose: layouts.Purpose) -> Row:
    row = _with_format_1_texts(row)
    if purpose.kind == "chats" and str(row.get("label")).strip().lower() in ("false", "no"):
        row["label"] = False
    if purpose.kind in layouts.RANKING_KINDS and row.get("chosen") is None:
        for field, columns in layouts.numbered_columns(tuple(row)).items():
            if f"{field}s" not in fields.columns_of(tuple(row)):
                row[f"{field}s"] = [x for x in map(row.pop, columns.values()) if x not in ("", None)]
    return row


class DataCheck(NamedTuple):
    same: bool  # as when the checkpoint was written
    mended: bool = False  # and yet its rows are read in another way


def check_data(progress: dict[str, Any], learner: Any, make_learner: Callable[[ConfigDict], Any]) -> DataCheck:
    """Holds a checkpoint's fingerprint against the learner's data, in the way of that checkpoint's format."""
    if progress["format"] > 1 or learner.config.recipe.kind == "control":
        return DataCheck(progress["data"] == learner.fingerprint())
    if progress["data"] == format_1_fingerprint(learner):
        return DataCheck(True)
    as_it_was = make_learner(_reading(learner.config, _as_in_format_1, _format_1_prompts, _format_1_examples))
    return DataCheck(progress["data"] == format_1_fingerprint(as_it_was), mended=True)


def format_1_fingerprint(learner: Any) -> str:
    def digest(value: Any) -> str:
        return hashlib.sha256(
            json.dumps(value, sort_keys=True, default=lambda x: type(x).__name__).encode()
        ).hexdigest()

    splits = learner.source.tasks, learner.source.held_out
    if learner.config.recipe.kind in ("prompts", "episodes"):
        return digest([[(task.row, task.tokens) for task in tasks] for tasks in splits])
    total = hashlib.sha256()
    for example in (example for examples in splits for example in examples):
        total.update(b"".join([digest(example.row).encode(), example.tokens, *example.responses, *example.masks]))
    return total.hexdigest()


def with_mended_data(state: Stored) -> Stored:
    """Without what was kept about each example by its place, since those have moved."""
    log.warning(
        "This release reads the labels, scores or chats of this data rightly where the run's first did not, so from "
        "here it trains and evaluates on other rows or tokens. Its earlier steps are kept. To start afresh, choose a "
        "new workdir."
    )
    return state | {key: Memory({}) for key in (KEPT_REFERENCE, COLLECTOR) if key in state}
