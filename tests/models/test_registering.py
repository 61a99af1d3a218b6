"""Families that users register. tests/test_extending.py holds one against transformers, and runs it."""

import dataclasses
import json

import pytest

from rljax import UsageError, models
from rljax.models import families
from rljax.models.families import registering
from rljax.models.hf import _tensor_names

SIZES = dict(num_hidden_layers=2, hidden_size=32, num_attention_heads=4, num_key_value_heads=2, head_dim=8)


@pytest.fixture(autouse=True)
def forgotten():
    shipped = dict(families.FAMILIES)
    yield
    families.FAMILIES.clear()
    families.FAMILIES.update(shipped)


def described(describe, model_type="gemma", names=None, **settings):
    models.register_family(model_type, describe, names=names)
    return families.read_architecture({"model_type": model_type, **SIZES, **settings}, {})


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", dict(attention_bias=True, mlp_bias=True)),
        ("mistral", dict(sliding_window=6)),
        ("qwen3", dict(use_sliding_window=True, sliding_window=6, max_window_layers=1)),
    ],
)
def test_llama_fields_describe_shipped_families_as_their_own_files_do(model_type, settings):
    shipped = families.read_architecture({"model_type": model_type, **SIZES, **settings}, {})
    ours = described(lambda config: models.llama_fields(config) | {"qk_norm": shipped.qk_norm}, model_type, **settings)
    assert dataclasses.replace(ours, family=shipped.family) == shipped
    assert ours.family.classes == shipped.family.classes and ours.family.registered


def test_a_record_gives_an_equal_architecture():
    def describe(config):
        fields = models.llama_fields(config)
        first, second = fields["layers"]
        mixture = models.Mixture(4, 2, 16, clamp=(7.0, 1.7))
        return fields | {"layers": [first, dataclasses.replace(second, rope=None, mixture=mixture)], "logit_cap": 3.0}

    architecture = described(describe, names={"experts": "mlp.experts"})
    family = registering.from_record(json.loads(json.dumps(registering.record(architecture))))
    again = families.read_architecture(json.loads(architecture.config_json), {}, family=family)
    assert again == architecture and hash(again) == hash(architecture)


def test_names_take_the_place_of_llamas_and_a_missing_one_is_named():
    def describe(config):
        return models.llama_fields(config) | {"post_norms": True}

    model = models.Decoder(described(describe, names={"down": "mlp.w2"}), "float32")
    assert _tensor_names.source(model, "blocks/0/down/weight").tensors[1] == "model.layers.1.mlp.w2.weight"
    with pytest.raises(UsageError, match="no name for 'out_norm'"):
        _tensor_names.source(model, "blocks/0/out_norm/scale")


@pytest.mark.parametrize(
    ("describe", "model_type", "message"),
    [
        (models.llama_fields, "gema", "Did you mean 'gemma'"),
        (models.llama_fields, "gemma3", "Register 'gemma3_text'"),
        (lambda config: None, "gemma", "must be a dict"),
        (lambda config: {"norm_offset": 1.0}, "gemma", "lacks activation"),
        (lambda config: models.llama_fields(config) | {"norm_ofset": 1.0}, "gemma", "Did you mean 'norm_offset'"),
        (lambda config: models.llama_fields(config) | {"layers": ()}, "gemma", "each of the 2 layers"),
    ],
)
def test_a_bad_description_is_refused(describe, model_type, message):
    with pytest.raises(UsageError, match=message):
        described(describe, model_type)
