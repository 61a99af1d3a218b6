"""Gemma 3, and Gemma 4 with its unified model."""

import dataclasses
from typing import Any

from rljax.errors import require
from rljax.models.architecture import ExpertLayout, Family, Mixture
from rljax.models.families import _llama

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


def _common(config: Any, layers: list[Any]) -> dict[str, Any]:
    both_ways = config.use_bidirectional_attention
    require(both_ways in (None, False, "vision"), f"use_bidirectional_attention={both_ways!r} is not implemented.")
    return _llama.stack(config, layers, config.attention_bias, config.hidden_activation) | dict(
        qk_norm=True, post_norms=True, embedding_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping
    )


def _gemma3(config: Any) -> dict[str, Any]:
    layers = [_llama.layer(config, kind) for kind in config.layer_types]
    return _common(config, layers) | dict(norm_offset=1.0, attention_scale=config.query_pre_attn_scalar**-0.5)


def _gemma4_unified(config: Any, mixture: Mixture | None = None) -> dict[str, Any]:
    """The 12B. It is what all of Gemma 4 has in common, without inputs for each layer or experts."""
    types = config.layer_types
    own = config.num_hidden_layers - config.num_kv_shared_layers
    lenders = {kind: i for i, kind in enumerate(types[:own]) if kind in types[own:]}
    require({*lenders} == {*types[own:]}, "A layer borrows keys and values, and no earlier one of its type has any.")
    layers = [
        dataclasses.replace(
            _llama.layer(config.per_layer_config[i], kind),
            mlp_width=config.intermediate_size * (2 if config.use_double_wide_mlp and i >= own else 1),
            mixture=mixture,
            keys_as_values=config.attention_k_eq_v and kind == "full_attention",
            lends=i in lenders.values(),
            borrows=i >= own,
        )
        for i, kind in enumerate(types)
    ]
    return _common(config, layers) | dict(attention_scale=1.0, value_norm=True, layer_scalars=True)


def _gemma4(config: Any) -> dict[str, Any]:
    same = not config.hidden_size_per_layer_input or config.vocab_size_per_layer_input == config.vocab_size
    require(same, "A vocab_size_per_layer_input other than vocab_size is not implemented.")
    mixture = None
    if config.enable_moe_block:
        mixture = Mixture(config.num_experts, config.top_k_experts, config.moe_intermediate_size, scaled=True)
    return _gemma4_unified(config, mixture) | dict(layer_inputs=config.hidden_size_per_layer_input or 0)


FAMILIES = {
    "gemma3_text": Family("Gemma3Text", NAMES, _gemma3),
    "gemma4_text": Family("Gemma4Text", NAMES, _gemma4, ExpertLayout.FUSED, in_transformers_4=False),
    "gemma4_unified_text": Family("Gemma4UnifiedText", NAMES, _gemma4_unified, in_transformers_4=False),
}
