"""Reading a checkpoint's config, with a file for each family. What the decoder lacks is refused here, by name."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rljax.errors import UsageError, require
from rljax.models.architecture import CLASSIFIER, Architecture, LayerKind
from rljax.models.families import _gemma, _gpt2, _gpt_oss, _llama, _ministral3, _olmo, _phi3, _qwen, _qwen3_5, _smollm3
from rljax.models.hf import _widening

FAMILIES = {
    name: family
    for file in (_gemma, _gpt2, _gpt_oss, _llama, _ministral3, _olmo, _phi3, _qwen, _qwen3_5, _smollm3)
    for name, family in file.FAMILIES.items()
}
# Models that also see or hear, each with the type of its text model, which is all that we take.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",  # unless its text_config names another
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh",
                "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}  # fmt: skip
# Settings that change the network, each with the one value that is implemented. Unset is always fine.
_ONLY = {
    "add_cross_attention": False,
    "attn_logit_softcapping": None,
    "is_causal": True,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
}


def read_architecture(raw: Mapping[str, Any], generation: Mapping[str, Any], eos_id: int | None = None) -> Architecture:
    """From the contents of config.json and generation_config.json, and the tokenizer's own end token."""
    stops = [eos_id, raw.get("eos_token_id"), generation.get("eos_token_id")]
    raw = _text_model(raw) if raw.get("model_type") in WRAPPERS else raw
    name = raw.get("model_type", "")
    _check_family(name)
    _check_settings(raw)
    # Weights are widened as they load and no code is copied, so neither key is true of an export.
    raw = {key: value for key, value in raw.items() if key not in ("quantization_config", "auto_map") or not value}
    config = parse_config(raw)
    fields = FAMILIES[name].describe(config)
    require(fields["activation"] in _ACTIVATIONS, f"The activation {fields['activation']!r} is not implemented.")
    labels = config.num_labels * any(x.endswith(CLASSIFIER) for x in raw.get("architectures") or ())
    require(labels <= 2, f"The model tells {labels} labels apart, where a reward model has one or two.")
    stops.append(raw.get("eos_token_id"))
    fields |= {"activation": _ACTIVATIONS[fields["activation"]]} | ({"logit_cap": None} if labels else {})
    return Architecture(
        family=FAMILIES[name],
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        max_positions=_max_positions(config.max_position_embeddings, fields["layers"]),
        tied=config.tie_word_embeddings and not labels,
        stop_ids=tuple(sorted({int(i) for ids in stops if ids is not None for i in np.ravel(ids)})),
        labels=labels,
        config_json=json.dumps(raw),
        generation_json=json.dumps(generation),
        **fields,
    )


def _text_model(raw: Mapping[str, Any]) -> dict[str, Any]:
    text = raw.get("text_config") or {}
    name = WRAPPERS[raw["model_type"]]
    if raw["model_type"] == "mistral3":
        name = text.get("model_type", name)
    _check_family(name)
    # transformers applies the cap in Gemma 3's text model and not in its wrapper, so an export would be another model.
    capped = raw["model_type"] == "gemma3" and text.get("final_logit_softcapping")
    require(not capped, "final_logit_softcapping is not implemented for a Gemma 3 that also sees.")
    keys = ("tie_word_embeddings", "id2label", "label2id", "quantization_config", "auto_map", *_ONLY)
    outer = {key: raw[key] for key in keys if key in raw}
    scores = any(x.endswith(CLASSIFIER) for x in raw.get("architectures") or ())
    classes = [FAMILIES[name].classes + CLASSIFIER] if scores else None
    return text | outer | {"model_type": name, "architectures": classes}


def _check_family(name: str) -> None:
    known = sorted({x.removesuffix("_text") for x in (*FAMILIES, *WRAPPERS)})
    require(name in FAMILIES, f"model_type {name!r} is not implemented. rljax has: {', '.join(known)}.")


def _check_settings(raw: Mapping[str, Any]) -> None:
    for key, only in _ONLY.items():
        require(
            raw.get(key) in (None, only), f"The model's config sets {key}={raw.get(key)!r}, which is not implemented."
        )
    _widening.read_scheme(raw)
    # Phi's checkpoints still name the code that they came with, which transformers has since taken in.
    code = raw.get("auto_map") or {}
    taken_in = raw["model_type"] == "phi3" and code.get("AutoModelForCausalLM") == "modeling_phi3.Phi3ForCausalLM"
    require(not code or taken_in, "The model's config names custom code in auto_map, which rljax does not run.")


def parse_config(raw: Mapping[str, Any]) -> Any:
    """transformers supplies each family's defaults, and reads the old and the new layout of the rope settings."""
    import transformers  # slow to import, and not needed by those who only call a model

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it warns of published configs, and of what we go on to refuse
    try:
        return transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(json.loads(json.dumps(raw)))
    except Exception as error:
        raise UsageError(f"transformers rejects the model's config: {textwrap.shorten(str(error), 300)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _max_positions(stated: int, layers: Sequence[LayerKind]) -> int:
    ropes = [kind.rope for kind in layers if kind.rope]
    # Beyond its original context, LongRoPE turns the earlier tokens anew. A token's probability would then depend on
    # how long its row grows, and training would not score with the distribution that sampled.
    if switches := [rope.context for rope in ropes if rope.long_frequencies]:
        return min(stated, *switches)
    # Qwen's YaRN is switched on without raising max_position_embeddings.
    return max([stated, *(rope.reach for rope in ropes)])
