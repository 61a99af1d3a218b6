"""GPT-2."""

from typing import Any

from rljax.models.architecture import Family, LayerKind

NAMES = {
    "embedding": "wte.weight",
    "positions": "wpe.weight",
    "norm": "ln_f",
    "attention_norm": "ln_1",
    **dict.fromkeys(("qkv/q", "qkv/k", "qkv/v"), "attn.c_attn"),
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp/up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


def _gpt2(config: Any) -> dict[str, Any]:
    kind = LayerKind(config.n_embd // config.n_head, config.n_head, config.n_inner or 4 * config.n_embd)
    return dict(
        layers=(kind,) * config.n_layer,
        activation=config.activation_function,
        norm_eps=config.layer_norm_epsilon,
        attention_scale=kind.head_dim**-0.5 if config.scale_attn_weights else 1.0,
        **dict.fromkeys(("gpt2", "qkv_bias", "out_bias", "mlp_bias"), True),
    )


FAMILIES = {"gpt2": Family("GPT2", NAMES, _gpt2)}
