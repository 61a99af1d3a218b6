"""Phi-3 and Phi-4: a Llama whose parallel projections are one tensor, and which may turn only part of each head."""

from typing import Any

from rljax.models.architecture import Family
from rljax.models.families import _llama
from rljax.models.families._rope import read_partial_rope

NAMES = _llama.NAMES | {
    **dict.fromkeys(("qkv/q", "qkv/k", "qkv/v"), "self_attn.qkv_proj"),
    **dict.fromkeys(("mlp/gate", "mlp/up"), "mlp.gate_up_proj"),
}


def _phi3(config: Any) -> dict[str, Any]:
    rope = read_partial_rope(config.rope_parameters, _llama.head_dim(config), config.max_position_embeddings)
    return _llama.stack(config, _llama.like_layers(config, config.sliding_window, rope), False)


FAMILIES = {"phi3": Family("Phi3", NAMES, _phi3)}
