"""Qwen2, Qwen3 and Qwen3-MoE."""

import dataclasses
from typing import Any

from rljax.models.architecture import Family, Mixture
from rljax.models.families import _llama

NAMES = _llama.NAMES | {"experts": "mlp.experts", "experts/router": "mlp.gate.weight"}


def _qwen2(config: Any) -> dict[str, Any]:
    return _llama.stack(config, [_llama.layer(config, x) for x in config.layer_types], False) | {"qkv_bias": True}


def _qwen3(config: Any) -> dict[str, Any]:
    layers = [_llama.layer(config, kind) for kind in config.layer_types]
    return _llama.stack(config, layers, config.attention_bias) | {"qk_norm": True}


def _qwen3_moe(config: Any) -> dict[str, Any]:
    mixture = Mixture(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob
    )
    layers = _llama.like_layers(config, config.sliding_window)
    for i in range(config.decoder_sparse_step - 1, len(layers), config.decoder_sparse_step):
        if mixture.count and i not in config.mlp_only_layers:
            layers[i] = dataclasses.replace(layers[i], mlp_width=0, mixture=mixture)
    return _llama.stack(config, layers, config.attention_bias) | {"qk_norm": True}


FAMILIES = {
    "qwen2": Family("Qwen2", NAMES, _qwen2),
    "qwen3": Family("Qwen3", NAMES, _qwen3),
    "qwen3_moe": Family("Qwen3Moe", NAMES, _qwen3_moe),
}
