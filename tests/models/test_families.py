"""Every family against transformers, on small random checkpoints that transformers saved."""

import dataclasses
import json

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers
from families import (
    CONFIGS,
    TOKENS,
    VISION,
    YARN,
    edit_config,
    load_with_adapters,
    ours,
    save_random,
    save_wrapped,
    theirs,
    torch_logprobs,
    torch_model,
)
from helpers import SMOLLM, assert_same_gradient, shaken, smollm, trained
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import rljax
from rljax import UsageError, models
from rljax.models import families
from rljax.models.hf import exporting
from rljax.models.packed import Group, pack, sizes_for
from rljax.policies.protocol import Constants

# Decoding is slow to compile, so it is checked on families that between them have every part of the decoder.
# test_architectures.py also samples each kind of experts, and checks the gradients that are not checked here.
WITH_GRADIENT = ("gemma4_unified", "smollm3", "phi3", "olmo3", "ministral3", "gpt_oss")
SAMPLED = ("llama", "mistral", "gpt2", "qwen3_5", "gemma4", *WITH_GRADIENT)


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    return save_random(request.param, tmp_path_factory.mktemp(request.param))


def test_logprobs_match_transformers_with_padding_on_either_side(folder):
    model = load_with_adapters(folder)
    reference = torch_model(folder)
    np.testing.assert_allclose(ours(model, TOKENS), torch_logprobs(reference), atol=1e-4)
    mask = np.array([np.arange(48) >= 7, np.arange(48) < 30, np.ones(48, bool)])
    padded = ours(model, TOKENS, mask)
    for row, tokens, real in zip(padded, TOKENS, mask, strict=True):
        np.testing.assert_allclose(row[real], torch_logprobs(reference, tokens[None, real])[0], atol=1e-4)


def whole_row_logprobs(reference, prompts, samples):
    """transformers' log-probabilities [P, G, T] of the samples, each after its own copy of the prompt."""
    found = []
    for prompt, responses in zip(prompts, torch.tensor(samples.tokens, dtype=int), strict=True):
        rows = torch.cat([torch.tensor(prompt).expand(len(responses), -1), responses], 1)
        logprobs = reference(input_ids=rows).logits[:, len(prompt) - 1 : -1].log_softmax(-1)
        found.append(logprobs.gather(-1, responses[..., None])[..., 0])
    return torch.stack(found) * torch.tensor(samples.mask)


def parts_in_use(name):
    """The fields of a family's description that depart from their defaults."""
    model_type, settings = CONFIGS[name]
    architecture = families.read_architecture(settings | {"model_type": model_type}, {})
    descriptions = [architecture, *architecture.layers, *(kind.rope for kind in architecture.layers if kind.rope)]
    return {
        field.name
        for description in descriptions
        for field in dataclasses.fields(description)
        if getattr(description, field.name) != field.default
    }


def test_the_sampled_families_have_every_part_that_any_family_has():
    assert set().union(*map(parts_in_use, CONFIGS)) == set().union(*map(parts_in_use, SAMPLED))


@pytest.mark.parametrize("name", SAMPLED)
def test_sampler_and_shared_prompt_give_what_transformers_does_for_whole_rows(name, tmp_path):
    folder = save_random(name, tmp_path)
    model, _ = models.load(folder)
    reference = torch_model(folder)
    prompts = [TOKENS[0, :19], TOKENS[1, :3]]
    samples = rljax.sampling.Sampler(12, stop_ids=tuple(range(8)))(model, prompts, jax.random.key(0), 3)
    expected = whole_row_logprobs(reference, prompts, samples)
    np.testing.assert_allclose(samples.logprobs, expected.detach(), atol=5e-5)

    rows = [
        [row[:n] for row, n in zip(*group, strict=True)] for group in zip(samples.tokens, samples.lengths, strict=True)
    ]
    lanes = [list(map(Group, prompts, rows))]
    packed = pack(lanes, sizes_for(model, lanes), 12)
    advantages = np.random.default_rng(0).standard_normal(expected.shape, np.float32)

    def loss(model):
        outputs = rljax.policies.of_model(model).forward(
            models.weights.weights_of(model), Constants({}, {}), packed, {}, ()
        )
        logprobs = outputs["logprobs"][:6].reshape(expected.shape)
        return (advantages * logprobs).sum(), logprobs

    if name in WITH_GRADIENT:
        gradient, shared = jax.jit(jax.grad(loss, has_aux=True))(model)
        (torch.tensor(advantages) * expected).sum().backward()
        plain = {key: x.grad.numpy() for key, x in reference.named_parameters()}
        found = {key: x for key, x in exporting._tensors(gradient) if not key.endswith("layer_scalar")}
        assert_same_gradient(found, plain)
    else:
        _, shared = jax.jit(loss)(model)
    np.testing.assert_allclose(shared, expected.detach(), atol=5e-5)


def test_export_with_adapters_merged_gives_the_trained_logits(folder, tmp_path):
    model = shaken(load_with_adapters(folder), scale=0.05)
    models.export(model, None, tmp_path)
    expected = ours(model, TOKENS)
    np.testing.assert_allclose(theirs(tmp_path, TOKENS), expected, atol=2e-4)
    np.testing.assert_allclose(ours(load_with_adapters(tmp_path), TOKENS), expected, atol=2e-4)


def test_a_new_adapter_changes_nothing(tmp_path):
    save_random("llama3", tmp_path)
    plain = ours(models.load(tmp_path)[0], TOKENS)
    np.testing.assert_allclose(ours(load_with_adapters(tmp_path), TOKENS), plain, atol=1e-5)


def test_many_files_in_bfloat16_and_out_again(tmp_path, monkeypatch):
    source = save_random("llama3", tmp_path / "in", max_shard_size="8KB", dtype=torch.bfloat16)
    assert len(list(source.glob("*.safetensors"))) > 2
    model, _ = models.load(source)
    monkeypatch.setattr(exporting, "_SHARD_BYTES", 20_000)
    models.export(model, None, tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    for folder in (source, tmp_path / "out"):
        np.testing.assert_allclose(ours(model, TOKENS), theirs(folder, TOKENS), atol=1e-4)


@pytest.mark.parametrize("name", ["llama3", "gemma3", "phi3", "olmo3", "gpt_oss"])
def test_export_holds_the_rope_settings_in_the_older_layout_too(name, tmp_path):
    model, _ = models.load(save_random(name, tmp_path / "in"))
    models.export(model, None, tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    del config["rope_parameters"]
    assert "rope_theta" in config
    assert families.read_architecture(config, {}).layers == model.architecture.layers


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5", "gemma3"])
def test_yarn_is_switched_on_as_a_model_card_says(name):
    """With transformers' defaults for all else, and a head of the real size. No weights are needed."""
    family, _ = CONFIGS[name]
    raw = dict(model_type=family, max_position_embeddings=32768)
    raw["rope_scaling"] = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32768)
    architecture = families.read_architecture(raw, {})
    assert architecture.max_positions == 131072
    layer_type = "full_attention" if name == "gemma3" else None
    frequencies, scale = ROPE_INIT_FUNCTIONS["yarn"](families.parse_config(raw), layer_type=layer_type)
    (rope,) = {kind.rope for kind in architecture.layers if not kind.window}
    np.testing.assert_allclose(rope.frequencies, frequencies, rtol=1e-5)
    assert rope.scale == pytest.approx(scale)


def test_longrope_samples_only_where_its_frequencies_do_not_depend_on_the_length(tmp_path):
    folder = save_random("phi3", tmp_path)
    with pytest.raises(UsageError, match="32 positions"):
        rljax.sampling.Sampler(14)(models.load(folder)[0], [TOKENS[0, :19]], jax.random.key(0))
    expected = theirs(folder, TOKENS)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    edit_config(folder, rope_parameters=rope | dict(short_factor=rope["long_factor"]))
    model, _ = models.load(folder)
    assert model.architecture.max_positions == 128
    np.testing.assert_allclose(ours(model, TOKENS), expected, atol=1e-4)


def test_phis_own_code_is_passed_over_and_not_exported():
    code = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    assert "auto_map" not in families.read_architecture(dict(model_type="phi3", auto_map=code), {}).config_json


def test_stop_ids_come_from_every_file(tmp_path):
    save_random("llama", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 60]}')
    assert models.load(tmp_path)[0].architecture.stop_ids == (2, 5, 60)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(model_type="mamba"), "mamba"),
        (dict(rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)), "dynamic"),
        (dict(rope_parameters=YARN | dict(llama_4_scaling_beta=0.1)), "llama_4_scaling_beta"),
        (dict(model_type="olmo3", rope_parameters=YARN), "full_attention"),
        (dict(model_type="mistral3", text_config=dict(model_type="mistral4")), "mistral4"),
        (dict(model_type="gemma3", text_config=dict(final_logit_softcapping=30.0)), "final_logit_softcapping"),
        (dict(model_type="phi3", auto_map={"AutoModelForCausalLM": "mine.Model"}), "auto_map"),
        (dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5)), "partial_rotary"),
        (dict(hidden_act="mish"), "mish"),
        (dict(quantization_config={"quant_method": "awq", "modules_to_not_convert": ["lm_head"] * 99}), "awq"),
        (dict(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (dict(mlp_bias=False), "mlp.down_proj.bias"),
        (dict(num_hidden_layers=4), "lacks the tensor"),
        (dict(intermediate_size=40), "has shape"),
        (dict(tie_word_embeddings=True), "tie_word_embeddings"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, named, tmp_path):
    edit_config(save_random("llama", tmp_path), **changes)
    with pytest.raises(UsageError, match=named) as refusal:
        models.load(tmp_path)
    message = str(refusal.value).replace(str(tmp_path), "")
    assert len(message) < 300 and "\n" not in message


def test_damaged_weights_are_named(tmp_path):
    file = save_random("llama", tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"model\.safetensors is damaged"):
        models.load(tmp_path)


def test_a_checkpoint_of_the_bare_network_loads(tmp_path):
    expected = theirs(save_random("gpt2", tmp_path), TOKENS)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(bare | {"h.0.attn.bias": np.ones(3)}, tmp_path / "model.safetensors")
    np.testing.assert_allclose(ours(load_with_adapters(tmp_path), TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("name", [SMOLLM, "distilbert/distilgpt2"])
def test_real_weights(name, tmp_path):
    model, tokenizer = models.load(smollm() if name == SMOLLM else name)
    text = "What is 37 + 48? The sum of the two numbers is  85, as one can check by hand. " * 3
    tokens = np.array([tokenizer(text)["input_ids"]])
    expected = theirs(name, tokens)
    np.testing.assert_allclose(jax.nn.log_softmax(model(tokens)), expected, atol=1e-3)

    models.export(model, tokenizer, tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported(text)["input_ids"] == tokens[0].tolist()
    assert exported.chat_template == tokenizer.chat_template
    assert exported.eos_token_id in model.architecture.stop_ids
    np.testing.assert_allclose(theirs(tmp_path, tokens), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "wrapper", "more"),
    [
        ("qwen3_5", "Qwen3_5", dict(vision_config=dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2))),
        ("gemma4", "Gemma4", dict(vision_config=None, audio_config=None)),
        ("gemma4_unified", "Gemma4Unified", dict(vision_config=dict(patch_size=2, mm_embed_dim=8, output_proj_dims=8))),
        ("gemma3", "Gemma3", dict(vision_config=VISION, mm_tokens_per_image=4)),
        ("ministral3", "Mistral3", dict(vision_config=VISION | dict(model_type="pixtral", head_dim=4))),
    ],
)
def test_the_text_model_is_taken_from_a_checkpoint_that_also_sees(name, wrapper, more, tmp_path):
    folder, whole = save_wrapped(name, wrapper, tmp_path, **more)
    model = trained(load_with_adapters(folder))
    models.export_adapter(model, None, tmp_path / "adapter", str(folder))
    expected = torch_logprobs(peft.PeftModel.from_pretrained(whole, tmp_path / "adapter"))
    np.testing.assert_allclose(ours(model, TOKENS), expected, atol=2e-4)
    models.export(models.load(tmp_path / "adapter")[0], None, tmp_path / "out")
    np.testing.assert_allclose(theirs(tmp_path / "out", TOKENS), expected, atol=2e-4)
