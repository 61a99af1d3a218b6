"""GPT-2."""

from rljax.models.architecture import Family, LayerKind
from rljax.models.families._types import Config, Fields

NAMES = {
    "embedding": "wte.weight",
    "positions": "wpe.weight",
    "norm": "ln_f",
    "attention_norm": "ln_1",
    "qkv/q": "attn.c_attn",
    "qkv/k": "attn.c_attn",
    "qkv/v": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp/up": "mlp.c_fc",
    "down": "mlp.c_proj",
}


def _gpt2(config: Config) -> Fields:
    kind = LayerKind(
        head_dim=config.n_embd // config.n_head,
        kv_heads=config.n_head,
        mlp_width=config.n_inner or 4 * config.n_embd,
    )
    return dict(
        layers=(kind,) * config.n_layer,
        activation=config.activation_function,
        norm_eps=config.layer_norm_epsilon,
        attention_scale=kind.head_dim**-0.5 if config.scale_attn_weights else 1.0,
        gpt2=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


FAMILIES = {"gpt2": Family("GPT2", NAMES, _gpt2)}
