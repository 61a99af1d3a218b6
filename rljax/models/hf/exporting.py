"""Writing a model in Hugging Face's format."""

import collections
import dataclasses
import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors.numpy

from rljax import mesh
from rljax.errors import require
from rljax.models.architecture import Architecture
from rljax.models.decoder import Decoder
from rljax.models.families import parse_config
from rljax.models.hf import _names, model_files, output_folder
from rljax.models.weights import is_plain, merged, weights_of

_SHARD_BYTES = 4 << 30


def export(model: Decoder, tokenizer: Any, folder: str | os.PathLike[str]) -> None:
    """Writes a folder that transformers loads: float32 weights with adapters merged, configs and the tokenizer.

    Float32, because rounding to bfloat16 would erase much of what a small learning rate has taught.
    A model that is already in the folder is replaced, with its tokenizer. Other files stay.
    """
    folder = pathlib.Path(folder)
    require(
        not (folder / model_files.ADAPTER).exists(), f"{folder} holds an adapter. A whole model needs its own folder."
    )
    with output_folder.replacing(folder) as new:
        _write_weights(model, new)
        write_description(model.architecture, tokenizer, new)


def _write_weights(model: Decoder, folder: pathlib.Path) -> None:
    shard: dict[str, np.ndarray] = {}
    shards: list[list[str]] = []

    def flush() -> None:
        safetensors.numpy.save_file(shard, folder / f"model-{len(shards)}.partial", metadata={"format": "pt"})
        shards.append(list(shard))
        shard.clear()

    total = 0
    for name, tensor in _tensors(model):
        if shard and sum(x.nbytes for x in shard.values()) + tensor.nbytes > _SHARD_BYTES:
            flush()
        shard[name] = np.ascontiguousarray(tensor)  # safetensors silently scrambles any other layout
        total += tensor.nbytes
    flush()

    files: dict[str, str] = {}
    for i, names in enumerate(shards):
        file = f"model-{i + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f"model-{i}.partial").rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        model_files.write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files}
        )


def write_description(architecture: Architecture, tokenizer: Any, folder: pathlib.Path) -> None:
    """Writes all of a model's files but its weights."""
    architecture = as_written(architecture)
    folder.mkdir(parents=True, exist_ok=True)
    model_files.write_json(folder / "config.json", json.loads(architecture.config_json))
    model_files.write_json(folder / "generation_config.json", json.loads(architecture.generation_json))
    model_files.write_tokenizer(tokenizer, folder)


def as_written(architecture: Architecture) -> Architecture:
    """The architecture that `write_description`'s files give back. JAX traces anew for one that is not equal."""
    config = json.loads(architecture.config_json)
    config |= {"dtype": "float32", "torch_dtype": "float32"}
    if architecture.family.in_transformers_4:
        config |= _older_keys(config)
    if not config.get("architectures"):  # a model made from scratch; TRL and vLLM pick their class by this
        name = architecture.family.classes.removesuffix("Text")
        config["architectures"] = [name + ("LMHeadModel" if architecture.gpt2 else "ForCausalLM")]
    generation = json.loads(architecture.generation_json) | {"eos_token_id": list(architecture.stop_ids) or None}
    generation.pop("_from_model_config", None)  # it would let transformers put the config's stop ids back
    return dataclasses.replace(architecture, config_json=json.dumps(config), generation_json=json.dumps(generation))


def _older_keys(config: dict[str, Any]) -> dict[str, Any]:
    """What transformers 5 has renamed. Version 4 would silently use its defaults in their place."""
    keys = {}
    if "num_local_experts" in config:
        keys["num_experts"] = config["num_local_experts"]
    if not config.get("rope_parameters"):
        return keys
    # As it is read, which fills in defaults and settles which of two layouts counts.
    rope = parse_config(config).rope_parameters
    if "full_attention" in rope:
        if config["model_type"] == "gemma3_text":
            keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    keys["rope_theta"] = rope["rope_theta"]
    scaling = {key: rope[key] for key in sorted(rope) if key != "rope_theta"}
    if config["model_type"] == "phi3":  # it keeps these outside, and rejects a rope_scaling that has them
        keys["partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
        scaling.pop("original_max_position_embeddings", None)
        scaling["type"] = scaling.pop("rope_type")
    if rope.get("rope_type", "default") != "default":
        keys["rope_scaling"] = scaling
    return keys


def _tensors(model: Decoder) -> Iterator[tuple[str, np.ndarray]]:
    weights = weights_of(model)
    begun: dict[str, np.ndarray] = {}
    written: collections.Counter[str] = collections.Counter()  # parts of each tensor
    for name in filter(is_plain, weights):
        value = mesh.fetch(merged(model, weights, name))
        source = _names.source(model, name)
        for place, tensor in np.ndenumerate(source.tensors):
            layer = value[place]
            if tensor not in begun:
                begun[tensor] = np.empty(source.shape(layer.shape), np.float32)
            begun[tensor][source.index((slice(None),) * layer.ndim)] = source.turned(layer)
            written[tensor] += 1
            if written[tensor] == source.parts:
                yield str(tensor), begun.pop(tensor)
