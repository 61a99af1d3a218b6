"""Making the denoiser that `config.model` describes, and keeping that description among a workdir's assets."""

import dataclasses
import json
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import linen, nnx
from ml_collections import ConfigDict

from rljax import images
from rljax.config import Stage, at_least
from rljax.diffusion import Diffusion, Flow, Process, Sampler
from rljax.errors import require, unknown
from rljax.models.denoisers.denoiser import Denoiser
from rljax.models.denoisers.networks import MLP, Transformer
from rljax.models.denoisers.unet import UNet
from rljax.models.hf import diffusers_format
from rljax.policies.denoiser import DenoiserPolicy

DESCRIPTION = "denoiser.json"  # among a workdir's assets
NETWORKS: dict[str, Callable[..., linen.Module]] = {"mlp": MLP, "transformer": Transformer, "unet": UNet}
_PROCESSES: dict[str, Callable[..., Process]] = {"flow": Flow, "diffusion": Diffusion}


def is_new(model: ConfigDict | Mapping[str, Any]) -> bool:
    """Whether `config.model` names a network to make, and not a trained model to load."""
    return bool(model["make"]) or model["name"] in NETWORKS


def begins_trained(config: ConfigDict | Mapping[str, Any]) -> bool:
    """Whether a run, or its record, starts from a trained model. Otherwise its reference is a random network."""
    return bool(config["init_from"] or config["needs"] or not is_new(config["model"]))


def name_of(process: Process) -> str:
    """That under which `model.process` asks for it."""
    return "flow" if isinstance(process, Flow) else "diffusion"


def described(model: ConfigDict, assets: pathlib.Path | None) -> Denoiser | None:
    """The abstract denoiser of a workdir's `assets`, or of a trained model's name. A new one needs its labels first."""
    if model.process and model.process not in _PROCESSES:
        raise unknown("model.process", model.process, _PROCESSES)
    if assets:
        denoiser = _of_description(json.loads((assets / DESCRIPTION).read_bytes()), model.make)
        for key, value in _with_tuples(model.args).items():
            theirs = getattr(denoiser.network, key, None)
            require(value == theirs, f"The model to start from has the {key} {theirs}, and model.args has {value}.")
    elif is_new(model):
        require(model.shape, "A new denoiser needs model.shape, such as (32, 32, 3) for RGB images.")
        return None
    elif model.name.lower() in NETWORKS:
        raise unknown("network", model.name, NETWORKS)
    else:
        require(not model.args, f"model.args are for a new network, and {model.name} has its own.")
        denoiser = diffusers_format.describe_denoiser(model.name)
    require(
        model.process in ("", name_of(denoiser.process)),
        f"The model to start from was trained by {name_of(denoiser.process)}, so model.process cannot be "
        f"{model.process!r}.",
    )
    require(
        tuple(model.shape) in ((), denoiser.shape),
        f"The model to start from makes samples of {denoiser.shape}, so model.shape cannot be {tuple(model.shape)}.",
    )
    return denoiser


def new(model: ConfigDict, labels: Sequence[str]) -> Denoiser:
    """The abstract denoiser of a new network."""
    shape = tuple(model.shape)
    process: Process = Flow()
    if model.process == "diffusion":
        process = Diffusion(schedule="cosine", clip=1.0 if images.is_picture(shape) else 0.0, velocity=True)
    if model.make:
        require(not model.args, "model.args are for rljax's networks, and model.make gives the network here.")
        return _own(model.make, process, shape, labels, 0)
    known = {field.name for field in dataclasses.fields(NETWORKS[model.name])} - {"parent", "name", "labels"}  # type: ignore[arg-type]
    for key in model.args:
        if key not in known:
            raise unknown("key of model.args", key, known)
        if key in ("width", "depth", "patch"):
            size = model.args[key]
            require(isinstance(size, int) and size >= 1, f"model.args.{key} must be a whole number from 1, not {size}.")
    network = NETWORKS[model.name](**_with_tuples(model.args), labels=len(labels))
    return Denoiser.abstract(network, process, shape, labels)


def policy_of(
    model: ConfigDict, plain: Denoiser, sampler: Sampler | None = None, guidance: float = 1
) -> DenoiserPolicy:
    """The policy of an abstract denoiser, with the adapters that `config.model` asks for."""
    at_least(model, 0, "lora_rank", "lora_alpha")
    require(model.lora_rank or not model.lora_targets, "model.lora_targets needs a model.lora_rank.")

    def adapted(denoiser: Denoiser, seed: int) -> Denoiser:
        if not model.lora_rank:
            return denoiser.merged()
        targets = model.lora_targets.replace(",", " ").split()
        return denoiser.with_adapters(model.lora_rank, model.lora_alpha, targets, seed)

    def make(seed: int, start: Denoiser | None) -> Denoiser:
        return adapted(_first(model, plain, seed) if start is None else start, seed)

    return DenoiserPolicy(adapted(plain, 0), sampler or Sampler(), guidance, make)


def _first(model: ConfigDict, plain: Denoiser, seed: int) -> Denoiser:
    if not is_new(model):
        return diffusers_format.load_denoiser(model.name)
    require(
        not model.lora_rank,
        "LoRA would freeze a network that has not been trained. Give it only to a later phase, as with "
        "--config.phases.rl.model.lora_rank, or start from a trained model.",
    )
    if model.make:
        return _own(model.make, plain.process, plain.shape, plain.labels, seed)
    return Denoiser.of(plain.network, plain.process, plain.shape, plain.labels, seed)


def _own(make: ConfigDict, process: Process, shape: Sequence[int], labels: Sequence[str], seed: int) -> Denoiser:
    with nnx.use_eager_sharding(False):  # or an annotated parameter would need its mesh already
        network = Stage.of(make)({"seed": seed, "shape": tuple(shape), "labels": tuple(labels)})
    return Denoiser.of(network, process, shape, labels, seed)


def save_description(denoiser: Denoiser, is_own: bool, folder: pathlib.Path) -> None:
    """Writes all that is needed to make the denoiser again, but for a user's own network."""
    description: dict[str, Any] = {
        "process": {name_of(denoiser.process): dataclasses.asdict(denoiser.process)},
        "shape": denoiser.shape,
        "labels": denoiser.labels,
        "network": None,
    }
    if not is_own:
        network: Any = denoiser.network
        kind = next(name for name, each in NETWORKS.items() if each is type(network))
        names = [field.name for field in dataclasses.fields(network) if field.name not in ("parent", "name")]
        description["network"] = {kind: {name: getattr(network, name) for name in names}}
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=2))


def _of_description(description: Mapping[str, Any], make: ConfigDict | None) -> Denoiser:
    ((kind, settings),) = description["process"].items()
    process = _PROCESSES[kind](**settings)
    if description["network"] is None:
        require(
            make,
            "That run trained a network of its own, which a workdir cannot hold. Give the function that makes it, as "
            "in denoiser_config(model=make) or rljax.runtime.load_denoiser(workdir, model=make).",
        )
        own = _own(make, process, description["shape"], description["labels"], 0)
        return jax.eval_shape(lambda: own)
    require(
        not make,
        "The run to start from trained one of rljax's networks, so this run cannot use a network of its own "
        "(model.make).",
    )
    ((kind, settings),) = description["network"].items()
    network = NETWORKS[kind](**_with_tuples(settings))
    return Denoiser.abstract(network, process, description["shape"], description["labels"])


def _with_tuples(settings: Mapping[str, object]) -> dict[str, object]:
    """A module must be hashable."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
