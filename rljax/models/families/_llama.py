"""Llama and Mistral. Most other families are described by how they differ from these."""

from collections.abc import Sequence

from rljax.errors import require
from rljax.models.architecture import Family, LayerKind, Rope
from rljax.models.families._rope import read_rope
from rljax.models.families._types import Config, Fields

# A checkpoint's name for each of our modules.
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


def head_dim(config: Config) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer(config: Config, layer_type: str, rope: Rope | None = None) -> LayerKind:
    """Describes a layer of one of transformers' layer types. `rope` is for a family that reads RoPE in its own way."""
    require(layer_type in ("full_attention", "sliding_attention"), f"The layer type {layer_type!r} is not implemented.")
    rope_of_type = config.rope_parameters.get(layer_type) or {}
    # transformers would truncate all the same.
    require(rope_of_type.get("truncate", True), "The rope setting truncate is not implemented for a layer type.")
    if rope is None:
        rope = read_rope(rope_of_type or config.rope_parameters, head_dim(config), config.max_position_embeddings)
    return LayerKind(
        head_dim=head_dim(config),
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        mlp_width=config.intermediate_size,
        window=config.sliding_window if layer_type == "sliding_attention" else None,
        rope=rope,
    )


def listed_layers(config: Config) -> list[LayerKind]:
    """Describes the layers of a family whose config lists their types."""
    return [layer(config, layer_type) for layer_type in config.layer_types]


def uniform_layers(config: Config, *, sliding: bool, rope: Rope | None = None) -> list[LayerKind]:
    """Describes the layers of a family in which either all have a sliding window, or none."""
    layer_types = ["sliding_attention" if sliding else "full_attention"] * config.num_hidden_layers
    stated = getattr(config, "layer_types", None)
    require(stated in (None, layer_types), f"Mixed layer_types are not implemented for {config.model_type}.")
    return [layer(config, layer_type, rope) for layer_type in layer_types]


def fields(config: Config, layers: Sequence[LayerKind], *, attention_bias: bool, activation: str = "") -> Fields:
    """Returns the fields of a Llama-like `Architecture`, to which a family adds its departures."""
    return dict(
        layers=tuple(layers),
        activation=activation or config.hidden_act,
        norm_eps=config.rms_norm_eps,
        attention_scale=layers[0].head_dim ** -0.5,
        qkv_bias=attention_bias,
        out_bias=attention_bias,
    )


def _llama(config: Config) -> Fields:
    layers = uniform_layers(config, sliding=False)
    return fields(config, layers, attention_bias=config.attention_bias) | {"mlp_bias": config.mlp_bias}


def _mistral(config: Config) -> Fields:
    layers = uniform_layers(config, sliding=bool(config.sliding_window))
    return fields(config, layers, attention_bias=False)


FAMILIES = {"llama": Family("Llama", NAMES, _llama), "mistral": Family("Mistral", NAMES, _mistral)}
