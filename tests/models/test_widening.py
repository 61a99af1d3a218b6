"""Checkpoints in FP8 and MXFP4, laid out as they are published, against transformers' own widening."""

import json

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from families import (
    TOKENS,
    VISION,
    edit_config,
    load_with_adapters,
    ours,
    save_random,
    save_wrapped,
    theirs,
    torch_logprobs,
    torch_model,
)

from rljax import UsageError, models
from rljax.models.hf import _tensor_names, exporting, loading_models
from rljax.models.weights import weights_of

PER_TENSOR = dict(quant_method="fp8", activation_scheme="static", weight_block_size=None)
PER_BLOCK = dict(quant_method="fp8", activation_scheme="dynamic", fmt="e4m3", weight_block_size=[8, 16])


def compressed_tensors(**weights):
    group = dict(targets=["Linear"], weights=dict(type="float", num_bits=8, symmetric=True) | weights)
    return dict(quant_method="compressed-tensors", format="float-quantized", config_groups=dict(group_0=group))


def rewrite(folder, change, **config):
    file = folder / "model.safetensors"
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(change(tensors), file, metadata={"format": "pt"})
    edit_config(folder, **config)
    return folder


def to_fp8(folder, settings, block=None, suffix="_scale_inv"):
    """Rounds the text model's projections, with a random scale for each `block` or tensor. Gives what they become."""
    widened = {}

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight") and "vision" not in name]:
            shape = tensors[name].shape
            rows, columns = block or shape
            scales = 0.005 + 0.01 * torch.rand(-(-shape[0] // rows), -(-shape[1] // columns))
            spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[name + suffix] = scales if block else scales.reshape(())
            widened[name] = (tensors[name].float() * spread).numpy()
            if settings.get("activation_scheme") == "static":
                tensors[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.1)
        return tensors

    rewrite(folder, change, quantization_config=settings)
    return widened


def to_mxfp4(folder):
    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 125, (experts, outputs, inputs // 32), dtype=torch.uint8)
        return tensors

    return rewrite(folder, change, quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=["lm_head"]))


@pytest.fixture(scope="module", params=["ministral3", "qwen3_moe", "gpt_oss"])
def published(request, tmp_path_factory):
    """A quantised checkpoint, and the class that transformers loads it with."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "ministral3":
        vision = VISION | dict(model_type="pixtral", head_dim=4)
        folder, _ = save_wrapped("ministral3", "Mistral3", folder, vision_config=vision)
        to_fp8(folder, PER_TENSOR)
        return folder, transformers.Mistral3ForConditionalGeneration
    if request.param == "qwen3_moe":
        to_fp8(save_random("qwen3_moe", folder), PER_BLOCK, (8, 16))
    else:
        to_mxfp4(save_random("gpt_oss", folder))
    return folder, transformers.AutoModelForCausalLM


def test_a_quantised_checkpoint_is_widened_and_exported_as_a_plain_one(published, tmp_path):
    folder, kind = published
    expected = torch_logprobs(torch_model(folder, kind))
    model, _ = models.load(folder)
    np.testing.assert_allclose(ours(load_with_adapters(folder), TOKENS), expected, atol=1e-4)
    models.export(model, None, tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    np.testing.assert_allclose(theirs(tmp_path, TOKENS), expected, atol=1e-5)
    again = weights_of(models.load(tmp_path)[0])
    jax.tree.map(np.testing.assert_array_equal, again, weights_of(model))


def test_a_device_reads_its_own_share_even_where_that_cuts_through_blocks(published):
    folder, _ = published
    model, _ = models.load(folder)
    files = loading_models._list_tensors(folder, "model.")
    for name, whole in weights_of(model).items():
        share = tuple(slice(size // 2 + (size > 8), size - (size > 8)) for size in whole.shape)
        source = _tensor_names.source(model, name, _tensor_names.expert_layout(model, files))
        np.testing.assert_array_equal(loading_models._read_slice(files, source, whole, share), np.asarray(whole)[share])


@pytest.mark.parametrize(
    ("settings", "block", "suffix"),
    [
        (PER_BLOCK | dict(weight_block_size=[20, 20]), (20, 20), "_scale_inv"),  # the last blocks are cut short
        (compressed_tensors(strategy="tensor"), None, "_scale"),
        (compressed_tensors(strategy="channel"), (1, 99), "_scale"),
        (compressed_tensors(strategy="block", block_structure=[8, 16]), (8, 16), "_scale"),
    ],
)
def test_each_value_is_multiplied_by_the_scale_of_its_block(settings, block, suffix, tmp_path):
    expected = to_fp8(save_random("phi3", tmp_path), settings, block, suffix)
    found = dict(exporting._tensors(models.load(tmp_path)[0]))
    assert len(expected) == 8
    for name, matrix in expected.items():
        np.testing.assert_array_equal(found[name], matrix)


@pytest.mark.parametrize(
    ("settings", "suffix", "named"),
    [
        (None, "_scale_inv", "F8_E4M3"),
        (PER_BLOCK, "_step", "without its scales"),
        (PER_BLOCK | dict(weight_block_size=[128, 128]), "_scale_inv", "do not fit"),
        (PER_BLOCK | dict(expert_dtype="fp4"), "_scale_inv", "expert_dtype"),
        (compressed_tensors(strategy="group"), "_scale", "strategy"),
        (compressed_tensors(strategy="channel", type="int"), "_scale", "8-bit floats"),
        (compressed_tensors(strategy="channel") | dict(transform_config={"R1": {}}), "_scale", "transform_config"),
    ],
)
def test_what_cannot_be_widened_is_refused_by_name(settings, suffix, named, tmp_path):
    to_fp8(save_random("llama", tmp_path), PER_BLOCK, (8, 16), suffix)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(UsageError, match=named):
        models.load(tmp_path)
