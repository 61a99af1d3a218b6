"""Llama and Mistral. Most other families are told by how they differ from these."""

from collections.abc import Sequence
from typing import Any

from rljax.errors import require
from rljax.models.architecture import Family, LayerKind, Rope
from rljax.models.families._rope import read_rope

NAMES = {
    "embedding": "embed_tokens.weight",
    "norm": "norm",
    "attention_norm": "input_layernorm",
    "qkv/q": "self_attn.q_proj",
    "qkv/k": "self_attn.k_proj",
    "qkv/v": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp/gate": "mlp.gate_proj",
    "mlp/up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer(config: Any, kind: str, rope: Rope | None = None) -> LayerKind:
    """`rope` is for a family that reads the config's rotary embedding in a way of its own."""
    require(kind in ("full_attention", "sliding_attention"), f"The layer type {kind!r} is not implemented.")
    own = config.rope_parameters.get(kind)
    # transformers would truncate all the same.
    require(not own or own.get("truncate", True), "The rope setting truncate is not implemented for a layer type.")
    return LayerKind(
        head_dim=head_dim(config),
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        mlp_width=config.intermediate_size,
        window=config.sliding_window if kind == "sliding_attention" else None,
        rope=rope or read_rope(own or config.rope_parameters, head_dim(config), config.max_position_embeddings),
    )


def like_layers(config: Any, sliding: bool, rope: Rope | None = None) -> list[LayerKind]:
    types = ["sliding_attention" if sliding else "full_attention"] * config.num_hidden_layers
    stated = getattr(config, "layer_types", None)
    require(stated in (None, types), f"Mixed layer_types are not implemented for {config.model_type}.")
    return [layer(config, kind, rope) for kind in types]


def stack(config: Any, layers: Sequence[LayerKind], bias: bool, activation: str = "") -> dict[str, Any]:
    return dict(
        layers=tuple(layers),
        activation=activation or config.hidden_act,
        norm_eps=config.rms_norm_eps,
        attention_scale=layers[0].head_dim ** -0.5,
        qkv_bias=bias,
        out_bias=bias,
    )


def _llama(config: Any) -> dict[str, Any]:
    return stack(config, like_layers(config, False), config.attention_bias) | {"mlp_bias": config.mlp_bias}


def _mistral(config: Any) -> dict[str, Any]:
    return stack(config, like_layers(config, config.sliding_window), False)


FAMILIES = {"llama": Family("Llama", NAMES, _llama), "mistral": Family("Mistral", NAMES, _mistral)}
