"""Loading Hugging Face checkpoints from safetensors files, shard by shard and without torch."""

import functools
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from rljax.errors import UsageError, require
from rljax.models import weights as weights_lib
from rljax.models.decoder import Decoder
from rljax.models.hf import _names, _tensors, _widening, model_files, peft
from rljax.models.hf._tensors import Index, Tensor

# Tables that old checkpoints stored and that the config determines.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
_WIDE = ("F64", "F32", "F16", "BF16")


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike = jnp.float32,
    lora_rank: int = 0,
    lora_alpha: float = 0.0,
    lora_targets: Sequence[str] = (),
    frozen_dtype: str = "",
    mesh: Mesh | None = None,
    seed: int = 0,
) -> tuple[Decoder, Any]:
    """Loads a Hugging Face model.

    Args:
      name_or_folder: a hub name, or a folder with config.json and safetensors files. It may hold a PEFT adapter,
        which brings its own rank, alpha and targets.
      dtype: the compute type. Weights that would be trained stay float32.
      lora_rank: adds an adapter of this rank to the projections of every layer.
      lora_alpha: adapters are scaled by `lora_alpha / lora_rank`; 0 means a scale of 1.
      lora_targets: the projections that get one, such as "q_proj"; by default all but those of experts.
      frozen_dtype: with adapters, "bfloat16", "int8" or "int4" for the layers' matrices; by default the compute type.
      mesh: from `rljax.mesh.make`, to shard the weights.
      seed: for the adapters.

    Returns:
      The model, and its tokenizer (None if the folder has none).
    """
    name = os.fspath(name_or_folder)
    (architecture, tokenizer) = model_files.describe_with_tokenizer(name)
    adapter = model_files.adapter_at(name)
    lora: Any = dict(lora_rank=lora_rank, lora_alpha=lora_alpha, lora_targets=lora_targets)
    require(not (adapter and any(lora.values())), f"{name} is an adapter, and has its own rank, alpha and targets.")
    model = Decoder(architecture, dtype, frozen_dtype=frozen_dtype, **peft.settings(adapter) if adapter else lora)
    weights = read_weights(name, model, mesh, seed)
    return weights_lib.filled(model, peft.read(adapter, model, weights) if adapter else weights), tokenizer


def read_weights(name: str, model: Decoder, mesh: Mesh | None, seed: int) -> weights_lib.Weights:
    """The weights for a hollow `model`. Every tensor of the checkpoint must find its place."""
    folder = model_files.locate(name, model_files.WEIGHT_FILES)
    files = _index(folder, _names.prefix(model))
    experts = _names.expert_layout(model, files)
    sources = {
        key: _names.source(model, key, experts) for key in filter(weights_lib.is_plain, weights_lib.weights_of(model))
    }
    if model.architecture.labels and not model_files.describe(folder).labels:  # a language model gets a new head
        del sources["head"]
        if head := files.pop("lm_head.weight", None):
            files.setdefault(sources["embedding"].tensors.item(), head)
    if model.architecture.tied and "lm_head.weight" in files:
        _check_tied(name, files, sources["embedding"].tensors.item())
    wanted = {tensor for source in sources.values() for tensor in source.tensors.flat}
    for tensor in sorted(wanted - set(files)):
        raise UsageError(f"The checkpoint of {name} lacks the tensor {tensor}.")
    for tensor in sorted(wanted):
        dtype = files[tensor].dtype
        require(dtype in _WIDE, f"{tensor} in {name} has the type {dtype}, which no quantization_config explains.")
    # Some checkpoints keep the projections of layers that borrow their keys and values.
    layers = [i for i, kind in enumerate(model.architecture.layers) if kind.borrows]
    unused = tuple(f"model.layers.{i}.self_attn.{x}_" for i in layers for x in "kv")
    for tensor in sorted(set(files) - wanted):
        harmless = tensor.endswith(_DERIVED) or tensor.startswith(unused)
        require(harmless, f"The checkpoint of {name} has a tensor that is not implemented: {tensor}.")

    def make(key: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        if key not in sources:
            return weights_lib.initial(model, key, like, seed)
        return weights_lib.place(like, functools.partial(_read, files, sources[key], like))

    return weights_lib.build(model, mesh, make)


def _index(folder: pathlib.Path, prefix: str) -> dict[str, Tensor]:
    """The text model's tensors, as a plain checkpoint would name and hold them."""
    shards = model_files.read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    found: dict[str, Tensor] = {}
    for shard in sorted(set(shards)) or ["model.safetensors"]:
        for key, tensor in _tensors.in_file(folder / shard).items():
            if name := _names.in_text_model(key):
                # A checkpoint of the bare network leaves the prefix out.
                found[name if name.startswith((prefix, "lm_head.", "score.")) else prefix + name] = tensor
    scheme = _widening.read_scheme(model_files.read_json(folder / "config.json"))
    return _widening.widened(found, scheme) if scheme else found


def _check_tied(name: str, files: dict[str, Tensor], embedding: str) -> None:
    """Some checkpoints store a tied head twice, or only under the head's name."""
    head = files.pop("lm_head.weight")
    same = np.array_equal(head[:1, :], files.setdefault(embedding, head)[:1, :])
    require(same, f"{name} sets tie_word_embeddings, but its lm_head.weight is not its embedding.")


def _read(files: dict[str, Tensor], source: _names.Source, like: jax.ShapeDtypeStruct, index: Index) -> np.ndarray:
    """A slice of one weight. Each layer's is narrowed as it comes, so a stack never exists in a wider type."""
    lead = source.tensors.ndim
    expected = source.shape(like.shape[lead:])
    found = np.empty([part.stop - part.start for part in index], like.dtype)
    for place, name in np.ndenumerate(source.tensors[index[:lead]]):
        tensor = files[name]
        require(tensor.shape == expected, f"{name} has shape {list(tensor.shape)}; the config needs {list(expected)}.")
        found[place] = source.turned(tensor[source.index(index[lead:])])
    return found
