"""Gemma 3, and Gemma 4 with its unified model."""

import dataclasses

from rljax.errors import require
from rljax.models.architecture import ExpertLayout, Family, LayerKind, Mixture
from rljax.models.families import _llama
from rljax.models.families._types import Config, Fields

NAMES = _llama.NAMES | {
    "out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "down_norm": "post_feedforward_layernorm",
    # Gemma 4's alone.
    "layer_scalar": "layer_scalar",
    "layer_inputs/table": "embed_tokens_per_layer.weight",
    "layer_inputs/projection": "per_layer_model_projection.weight",
    "layer_inputs/norm": "per_layer_projection_norm",
    "input_gate": "per_layer_input_gate",
    "input_out": "per_layer_projection",
    "input_norm": "post_per_layer_input_norm",
    "experts": "experts",
    "experts/router": "router.proj.weight",
    "experts/router_norm": "router.scale",
    "experts/expert_scale": "router.per_expert_scale",
    "dense_norm": "post_feedforward_layernorm_1",
    "experts_in_norm": "pre_feedforward_layernorm_2",
    "experts_out_norm": "post_feedforward_layernorm_2",
}


def _common(config: Config, layers: list[LayerKind]) -> Fields:
    bidirectional = config.use_bidirectional_attention
    require(
        bidirectional in (None, False, "vision"), f"use_bidirectional_attention={bidirectional!r} is not implemented."
    )
    llama = _llama.fields(config, layers, attention_bias=config.attention_bias, activation=config.hidden_activation)
    return llama | dict(
        qk_norm=True,
        post_norms=True,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def _gemma3(config: Config) -> Fields:
    departures = dict(norm_offset=1.0, attention_scale=config.query_pre_attn_scalar**-0.5)
    return _common(config, _llama.listed_layers(config)) | departures


def _gemma4_unified(config: Config, mixture: Mixture | None = None) -> Fields:
    """Describes the 12B model. It is what all of Gemma 4 has in common: it has no per-layer inputs, and no experts."""
    # The last layers have no keys and values of their own. Each borrows from the last layer of its type that has.
    first_borrower = config.num_hidden_layers - config.num_kv_shared_layers
    borrowed_types = set(config.layer_types[first_borrower:])
    lenders = {}
    for i, layer_type in enumerate(config.layer_types[:first_borrower]):
        if layer_type in borrowed_types:
            lenders[layer_type] = i
    require(set(lenders) == borrowed_types, "A layer borrows keys and values, and no earlier one of its type has any.")

    layers = []
    for i, layer_type in enumerate(config.layer_types):
        borrows = i >= first_borrower
        layer = dataclasses.replace(
            _llama.layer(config.per_layer_config[i], layer_type),
            mlp_width=config.intermediate_size * (2 if config.use_double_wide_mlp and borrows else 1),
            mixture=mixture,
            keys_as_values=config.attention_k_eq_v and layer_type == "full_attention",
            lends=i in lenders.values(),
            borrows=borrows,
        )
        layers.append(layer)
    return _common(config, layers) | dict(attention_scale=1.0, value_norm=True, layer_scalars=True)


def _gemma4(config: Config) -> Fields:
    layer_input_width = config.hidden_size_per_layer_input or 0
    require(
        not layer_input_width or config.vocab_size_per_layer_input == config.vocab_size,
        "A vocab_size_per_layer_input other than vocab_size is not implemented.",
    )
    mixture = None
    if config.enable_moe_block:
        mixture = Mixture(config.num_experts, config.top_k_experts, config.moe_intermediate_size, scaled=True)
    return _gemma4_unified(config, mixture) | dict(layer_inputs=layer_input_width)


FAMILIES = {
    "gemma3_text": Family("Gemma3Text", NAMES, _gemma3),
    "gemma4_text": Family("Gemma4Text", NAMES, _gemma4, ExpertLayout.FUSED, in_transformers_4=False),
    "gemma4_unified_text": Family("Gemma4UnifiedText", NAMES, _gemma4_unified, in_transformers_4=False),
}
