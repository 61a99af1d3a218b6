"""Adapters against PEFT, and the frozen weights beneath them."""

import json

import jax
import numpy as np
import peft
import pytest
import transformers
from families import TOKENS, ours, save_random, theirs, torch_logprobs, torch_model
from helpers import plain_logprobs, smoke, trained, untimed

import rljax
from rljax import UsageError, models
from rljax.cli import main
from rljax.models import _quantized, weights
from rljax.models.hf import peft as peft_lib
from rljax.sampling import Sampler, sampler

KINDS = [("llama", ()), ("gpt2", ()), ("qwen3_moe", ()), ("qwen3_5_moe", ()), ("gemma4", ("q_proj", "down_proj"))]
KINDS += [("phi3", ()), ("gpt_oss", ())]


def save_peft(base, folder, **settings):
    config = peft.LoraConfig(r=2, lora_alpha=5, task_type="CAUSAL_LM", **{"init_lora_weights": False} | settings)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    return torch_logprobs(model)


@pytest.mark.parametrize(("name", "targets"), KINDS)
def test_peft_serves_our_adapter(name, targets, tmp_path):
    base = save_random(name, tmp_path / "base")
    model = trained(models.load(base, lora_rank=2, lora_alpha=5.0, lora_targets=targets)[0])
    models.export_adapter(model, None, tmp_path / "adapter", str(base))
    expected = ours(model, TOKENS)
    assert np.abs(expected - theirs(base, TOKENS)).max() > 0.1
    served = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(torch_logprobs(served), expected, atol=2e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", dict(target_modules=["q_proj", "up_proj"], layers_to_transform=[1], use_rslora=True)),
        ("gpt2", dict(target_modules="all-linear")),
        ("phi3", dict(target_modules="all-linear")),
        ("qwen3_moe", dict(target_modules=["q_proj", "o_proj"])),
        ("qwen3_5", dict(target_modules="all-linear")),
        ("gemma4", dict(target_modules=["q_proj", "v_proj", "gate_proj"])),
    ],
)
def test_we_load_pefts_adapter(name, settings, tmp_path):
    expected = save_peft(save_random(name, tmp_path / "base"), tmp_path / "adapter", **settings)
    np.testing.assert_allclose(ours(models.load(tmp_path / "adapter")[0], TOKENS), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [(dict(use_dora=True), "use_dora"), (dict(modules_to_save=["lm_head"]), "lm_head"), (dict(bias="all"), "bias")],
)
def test_adapters_that_do_more_are_refused(settings, named, tmp_path):
    save_peft(save_random("llama", tmp_path / "base"), tmp_path / "adapter", **settings)
    with pytest.raises(UsageError, match=named):
        models.load(tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore:.*eva")
def test_every_start_that_is_accepted_leaves_the_base_unchanged(tmp_path):
    base = save_random("llama", tmp_path / "base")
    for start in peft_lib._PLAIN_INITS:
        expected = save_peft(base, tmp_path / start, init_lora_weights={"true": True, "false": False}.get(start, start))
        np.testing.assert_allclose(ours(models.load(tmp_path / start)[0], TOKENS), expected, atol=2e-4)


@pytest.mark.parametrize(
    "change",
    [
        *({"init_lora_weights": start} for start in ("astra", "OLoRA", "pissa_niter_4", "not_yet_invented")),
        {"use_not_yet_invented": True},
        {"use_qalora": True},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"revision": "step1000"},
        {"lora_alpha": 0},
    ],
)
def test_an_option_that_is_not_known_to_be_harmless_is_refused(change, tmp_path):
    model = models.from_scratch("abc", lora_rank=2)[0]
    models.export(model, None, tmp_path / "base")
    models.export_adapter(model, None, tmp_path / "adapter", str(tmp_path / "base"))
    file = tmp_path / "adapter/adapter_config.json"
    plain = json.loads(file.read_text()) | {"unknown_but_off": None}
    file.write_text(json.dumps(plain))
    assert models.load(tmp_path / "adapter")[0].lora_rank == 2
    file.write_text(json.dumps(plain | change))
    with pytest.raises(UsageError, match=next(iter(change))):
        models.load(tmp_path / "adapter")


@pytest.mark.parametrize(("dtype", "levels"), [("int8", 127), ("int4", 7)])
def test_quantised_weights_are_small_and_within_a_step(dtype, levels):
    matrix = np.random.default_rng(0).normal(size=(2, 5, 64)).astype(np.float32)
    values, steps = _quantized.quantize(jax.numpy.asarray(matrix), dtype, np.float32)
    assert values.nbytes == matrix.size // (2 if dtype == "int4" else 1)
    error = np.abs(_quantized.dequantize(values, steps) - matrix).reshape(2, 5, 2, 32).max(-1)
    assert (error <= 0.51 * np.abs(matrix).reshape(2, 5, 2, 32).max(-1) / levels).all()


@pytest.mark.parametrize(("name", "dtype"), [("llama", "int8"), ("qwen3_5_moe", "int4")])
def test_a_quantised_model_samples_in_place_as_its_export_scores(name, dtype, tmp_path, monkeypatch):
    model = trained(models.load(save_random(name, tmp_path / "in"), lora_rank=2, frozen_dtype=dtype)[0])
    models.export(model, None, tmp_path / "out")
    exported = torch_model(tmp_path / "out")
    np.testing.assert_allclose(torch_logprobs(exported), ours(model, TOKENS), atol=5e-4)
    monkeypatch.setattr(sampler, "in_place", lambda *_: True)
    prompts = [TOKENS[0, :19], TOKENS[1, :3]]
    samples = Sampler(6, stop_ids=())(model, prompts, jax.random.key(0), 2)
    expected = plain_logprobs(lambda rows: torch_logprobs(exported, rows), prompts, samples.tokens)
    np.testing.assert_allclose(samples.logprobs, expected, atol=1e-4)


def test_guided_decoding_in_place(monkeypatch):
    base = models.from_scratch("abc", lora_rank=2)[0]
    guided = rljax.sampling.blended(trained(base), base, strength=2.0)
    expected = Sampler(4, stop_ids=())(guided, [[1, 2]], jax.random.key(0), 2)
    monkeypatch.setattr(sampler, "in_place", lambda *_: True)
    found = Sampler(4, stop_ids=())(guided, [[1, 2]], jax.random.key(0), 2)
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-5)


def test_a_run_on_quantised_weights_resumes_and_exports_its_adapter(tmp_path):
    changes = {"model.lora_rank": 2, "model.frozen_dtype": "int4", "recipe.losses.kl.coef": 0.1, "steps": 2}
    config = smoke(changes | {"optimizer.learning_rate": 0.05})
    state = rljax.train(config, tmp_path / "whole")
    assert all(map(weights.is_adapter, state.train.policy.reference))  # it shares the rest
    assert any(x.dtype == np.uint8 for x in state.train.policy.frozen.values())
    rljax.train(rljax.config.override(config, {"steps": 1}), tmp_path / "parts")
    rljax.train(config, tmp_path / "parts")
    last = untimed(tmp_path / "whole")[-1]
    assert untimed(tmp_path / "parts")[-1] == last and last["logprob_gap"] < 1e-4
    main(["export", "--adapter", f"--workdir={tmp_path / 'whole'}", f"--output={tmp_path / 'adapter'}"])
    served = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    expected = ours(rljax.runtime.load_model(tmp_path / "whole")[0], TOKENS)
    np.testing.assert_allclose(torch_logprobs(served), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.frozen_dtype": "int8"}, "lora_rank"),
        ({"model.lora_rank": 2, "model.frozen_dtype": "int3"}, "int4"),
        ({"model.lora_rank": 2, "model.lora_targets": "query"}, "q_proj"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(UsageError, match=message):
        rljax.learners.TextLearner(smoke(changes))
