"""Loading the model, or the agent, that a run has left in its workdir."""

import functools
import os
import pathlib
from typing import Any

from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax import mesh as meshes
from rljax import models
from rljax.config import node, override
from rljax.errors import require
from rljax.learners import Reader
from rljax.learners.text import START
from rljax.models import Decoder
from rljax.models.hf import model_files, peft
from rljax.models.weights import filled, is_adapter, layout, weights_of
from rljax.policies.decoder import SCRATCH, Policy
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir
from rljax.runtime.workdir.storage import is_remote
from rljax.types import SavedRun


def is_control(config: Any) -> bool:
    """Of a config, or of its record."""
    return config["recipe"]["kind"] == "control"


def load_model(workdir: epath.PathLike, *, mesh: Mesh | None = None) -> tuple[Decoder, Any]:
    """The model of a run's latest checkpoint, and its tokenizer. It needs nothing but the workdir."""
    model, tokenizer, *_ = load_run(workdir, mesh)
    return model, tokenizer


def export_adapter(workdir: epath.PathLike, folder: pathlib.Path, step: int) -> str:
    """Writes a run's adapter, and returns its base. Unless that is `model.name`, it is written too, in `base/`."""
    config = Workdir(workdir).header()["config"]
    model, tokenizer, *_ = load_run(workdir, None, step)
    peft.check_exportable(model, folder)
    base = config["model"]["name"]
    others = [*config["needs"], *config["recipe"]["models"]]
    from_another = config["init_from"] or any(x.startswith(START) for x in others)
    rounded = config["model"]["frozen_dtype"] in ("int8", "int4")
    if from_another or rounded or base == SCRATCH or model_files.adapter_at(base):
        weights = weights_of(model)
        base = str(folder / "base")
        zeros = {name: 0 * weights[name] for name in filter(is_adapter, weights)}
        models.export(filled(model, weights | zeros), tokenizer, base)
    local = pathlib.Path(base).expanduser()
    base = str(local.resolve()) if local.is_dir() else base
    models.export_adapter(model, tokenizer, folder, base)
    return base


def load_reader(path: epath.PathLike, *, mesh: Mesh | None = None) -> Reader:
    """What scores text with the model of a workdir, or of a Hugging Face name or folder."""
    model, tokenizer, *reference = load_any(path, "float32", mesh or meshes.single())
    require(tokenizer is not None, f"{path} has no tokenizer files.")
    return Reader(model, tokenizer, mesh, reference=next(iter(reference), None))


def load_run(workdir: epath.PathLike, mesh: Mesh | None, step: int | None = None) -> tuple[Any, ...]:
    """As `load_any`, at a `step` or else the latest."""
    run = Workdir(workdir)
    saved = run.header()["config"]
    require(not is_control(saved), f"{run.path} holds a control agent, not a language model. `rljax eval` runs it.")
    require(not saved["recipe"]["head"], f"The model of {run.path} has a head of its own, which only its run can use.")
    config = node(**saved["model"] | {"chat_template": ""})  # the workdir's tokenizer has it
    checkpoints = Checkpoints(run.path)
    step = checkpoints.latest() if step is None else step
    policy = Policy.of(config, run.assets)
    mesh = mesh or meshes.single()
    implicit = "beta" in policy.model.architecture.steps
    params, frozen = policy.split(layout(policy.model, mesh))
    start = policy.split(layout(policy.model, mesh, frozen=True))[0] if implicit else {}
    state = checkpoints.restore(step, {"params": params, "frozen": {"weights": frozen, "reference": start}})
    frozen = state["frozen"]["weights"]
    start = state["frozen"]["reference"]
    return (
        policy.holding(state["params"], frozen),
        policy.tokenizer,
        *([policy.holding(start, frozen)] if start else []),
    )


def load_any(path: epath.PathLike, dtype: str, mesh: Mesh | None, step: int | None = None) -> tuple[Any, ...]:
    """A model and its tokenizer, from a workdir or else from a Hugging Face name or folder.

    An implicit process reward model's workdir also gives its reference.
    """
    return load_run(path, mesh, step) if is_workdir(path) else models.load(path, dtype=dtype, mesh=mesh)


def is_workdir(path: epath.PathLike) -> bool:
    folder = epath.Path(os.path.expanduser(path))
    return is_remote(path) or (folder / "checkpoints").is_dir() or (folder / "metrics.jsonl").is_file()


def source_at(path: epath.PathLike, config: ConfigDict, step: int | None = None) -> Any:
    """What the learner of `config` is lent of another run or model."""
    if not is_control(config):
        return functools.partial(load_any, path, config.model.dtype, step=step)
    run = Workdir(path)
    saved = run.header()["config"]
    checkpoints = Checkpoints(run.path)
    require(is_control(saved), f"{run.path} holds a language model, not a control agent.")
    step = checkpoints.latest() if step is None else step
    return SavedRun(run.path, run.assets, saved, functools.partial(checkpoints.restore, step))


def learner_from(run: Workdir, config: ConfigDict) -> Any:
    """The learner of `config`, with the model's architecture and tokenizer taken from a run."""
    if is_control(config):
        return config.recipe.learner(config, source_at(run.path, config))
    if run.header()["config"]["model"].get("chat_template") == config.model.chat_template:
        config = override(config, {"model.chat_template": ""})  # the tokenizer has it, and its file may be gone
    require(not is_control(run.header()["config"]), f"{run.path} holds a control agent, not a language model.")
    Checkpoints(run.path).latest()
    return config.recipe.learner(config, run.assets)
