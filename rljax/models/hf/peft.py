"""Adapters in PEFT's format, which transformers and vLLM serve."""

import os
import pathlib
from typing import Any

import numpy as np
import safetensors.numpy

from rljax import mesh
from rljax.errors import UsageError, require
from rljax.models.decoder import Decoder
from rljax.models.families import WRAPPERS
from rljax.models.hf import _names, model_files, output_folder
from rljax.models.weights import Weights, is_adapter, place, weights_of

_FILE = "adapter_model.safetensors"
_STEM = "base_model.model."
# The values of `init_lora_weights` that are known to leave the base's weights as they are. PiSSA, for one, does not.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# Options that may have any value. Any other must be off, since it could change what the adapter computes.
_HARMLESS = {
    # These are read.
    "peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "init_lora_weights",
    # These decide which tensors there are, and each tensor must find its place.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "ensure_weight_tying",
    # These do nothing unless a start or another option uses them.
    "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "megatron_core",
    "qalora_group_size",
    # These describe the adapter, or how PEFT holds and trains it.
    "task_type", "auto_mapping", "peft_version", "inference_mode", "fan_in_fan_out", "lora_dropout", "runtime_config",
}  # fmt: skip


def settings(folder: pathlib.Path) -> dict[str, Any]:
    """The arguments of `Decoder` for the adapter in a folder."""
    config = model_files.read_json(folder / model_files.ADAPTER)
    require(config.get("peft_type") == "LORA", f"{folder} holds a {config.get('peft_type')} adapter. rljax has LORA.")
    for key, value in config.items():
        require(key in _HARMLESS or not value, f"The adapter in {folder} sets {key}={value}, which is not implemented.")
    start = config.get("init_lora_weights") or False
    require(
        str(start).lower() in _PLAIN_STARTS,
        f"The adapter in {folder} began by init_lora_weights={start}, which may have changed its base. "
        f"These are known not to: {', '.join(_PLAIN_STARTS)}.",
    )
    require(
        config.get("revision") in (None, "", "main"),
        f"The adapter in {folder} belongs on revision {config.get('revision')} of its base. Download that, write its "
        f"folder as base_model_name_or_path in {model_files.ADAPTER}, and delete the revision there.",
    )
    for key in ("r", "lora_alpha"):  # to `Decoder`, an alpha of 0 would mean a scale of 1
        above_zero = isinstance(config.get(key), int | float) and config[key] > 0
        require(above_zero, f"The adapter in {folder} needs {key} to be above 0, not {config.get(key)}.")
    # PEFT also takes patterns for its targets, so the tensors are asked instead.
    targets = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in _tensors(folder) if ".lora_" in name})
    alpha = config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
    return dict(lora_rank=config["r"], lora_alpha=alpha, lora_targets=tuple(targets))


def read(folder: pathlib.Path, model: Decoder, weights: Weights) -> Weights:
    """`weights`, with the folder's adapters in place of their fresh ones. A layer that it leaves out stays fresh."""
    tensors = _tensors(folder)
    used = set()
    found = dict(weights)
    for name in filter(is_adapter, weights):
        value = np.array(mesh.fetch(weights[name]))
        (source, names) = _places(model, name)
        for layer, key in zip(value, names, strict=True):
            if key in tensors:
                # The parts of a fused projection each get its A, and their own rows of its B.
                is_b = name.endswith("b")
                shape = (sum(source.sizes) or len(layer), layer.shape[1]) if is_b else layer.shape
                require(tensors[key].shape == shape, f"{key} in {folder} does not fit the base model.")
                layer[:] = tensors[key][source.outputs()] if is_b else tensors[key]
                used.add(key)
        found[name] = place(weights[name], value.__getitem__)
    for key in sorted(set(tensors) - used):
        raise UsageError(f"The adapter in {folder} has a tensor that is not implemented: {key}.")
    return found


def export_adapter(model: Decoder, tokenizer: Any, folder: str | os.PathLike[str], base: str) -> None:
    """Writes only the adapters. `base` is the hub name or folder of the model that they belong on.

    An adapter that is already in the folder is replaced, with its tokenizer. Other files stay.
    """
    check_exportable(model, folder := pathlib.Path(folder))
    wrapped = (
        model_files.read_json(model_files.locate(base, ["config.json"]) / "config.json").get("model_type") in WRAPPERS
    )
    weights = weights_of(model)
    places = {name: _places(model, name) for name in filter(is_adapter, weights)}
    # A fused projection has one adapter where we have one for each part. They fit in it side by side.
    wide = max(source.parts for source, _ in places.values())
    rank = wide * model.lora_rank
    tensors: dict[str, np.ndarray] = {}
    for name, (source, names) in places.items():
        own = slice(source.part * model.lora_rank, (source.part + 1) * model.lora_rank)
        for layer, key in zip(mesh.fetch(weights[name]), names, strict=True):
            key = _STEM + (key.replace("model.", _names.WRAPPED, 1) if wrapped else key)
            if name.endswith("a"):
                tensors.setdefault(key, np.zeros((rank, layer.shape[1]), np.float32))[own] = layer
            else:
                outputs = sum(source.sizes) or len(layer)
                tensors.setdefault(key, np.zeros((outputs, rank), np.float32))[source.outputs(), own] = layer
    modules = {key.removeprefix(_STEM).partition(".lora_")[0] for key in tensors}
    config = dict(peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=base, r=rank)
    alpha = round(model.lora_scale * rank, 9)
    config |= dict(lora_alpha=int(alpha) if alpha % 1 == 0 else alpha, fan_in_fan_out=model.architecture.gpt2)
    # A short name would also match the modules of an image encoder.
    config["target_modules"] = sorted(modules if wrapped else {name.rpartition(".")[2] for name in modules})
    with output_folder.replacing(folder) as new:
        safetensors.numpy.save_file(tensors, new / _FILE, metadata={"format": "pt"})
        model_files.write_json(new / model_files.ADAPTER, config)
        model_files.write_tokenizer(tokenizer, new)


def check_exportable(model: Decoder, folder: pathlib.Path) -> None:
    require(model.lora_rank, "This model has no adapter, since model.lora_rank was 0. Export the whole model.")
    require(not model.architecture.labels, "A reward model's head is no adapter. Export the whole model.")
    require(not (folder / "config.json").exists(), f"{folder} holds a whole model. An adapter needs its own folder.")


def _places(model: Decoder, name: str) -> tuple[_names.Source, list[str]]:
    """The source of an adapter's weight, and the adapter's name in each layer."""
    source = _names.source(model, f"{name.rpartition('/')[0]}/weight")
    return source, [f"{tensor.removesuffix('weight')}lora_{name[-1].upper()}.weight" for tensor in source.tensors]


def _tensors(folder: pathlib.Path) -> dict[str, np.ndarray]:
    """Those of the text model. Text never passes through an adapter on an encoder of pictures."""
    require((folder / _FILE).exists(), f"{folder / _FILE} is missing. Only safetensors weights are read.")
    try:
        tensors = safetensors.numpy.load_file(folder / _FILE)
    except safetensors.SafetensorError as error:
        raise UsageError(f"{folder / _FILE} is damaged or incomplete: {error}.") from error
    return {name: x for key, x in tensors.items() if (name := _names.in_text_model(key.removeprefix(_STEM)))}
