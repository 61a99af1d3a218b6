"""Phi-3 and Phi-4: a Llama with fused projections, whose RoPE may cover only part of each head."""

from rljax.models.architecture import Family
from rljax.models.families import _llama
from rljax.models.families._rope import read_partial_rope
from rljax.models.families._types import Config, Fields

NAMES = _llama.NAMES | {
    "qkv/q": "self_attn.qkv_proj",
    "qkv/k": "self_attn.qkv_proj",
    "qkv/v": "self_attn.qkv_proj",
    "mlp/gate": "mlp.gate_up_proj",
    "mlp/up": "mlp.gate_up_proj",
}


def _phi3(config: Config) -> Fields:
    rope = read_partial_rope(config.rope_parameters, _llama.head_dim(config), config.max_position_embeddings)
    layers = _llama.uniform_layers(config, sliding=bool(config.sliding_window), rope=rope)
    return _llama.fields(config, layers, attention_bias=False)


FAMILIES = {"phi3": Family("Phi3", NAMES, _phi3)}
