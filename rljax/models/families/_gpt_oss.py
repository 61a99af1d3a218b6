"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

import dataclasses
from typing import Any

from rljax.errors import require
from rljax.models.architecture import ExpertLayout, Family, Mixture
from rljax.models.families import _llama

NAMES = _llama.NAMES | {
    "sink_bias": "self_attn.sinks",
    "experts": "mlp.experts",
    "experts/router": "mlp.router.weight",
    "experts/router_bias": "mlp.router.bias",
}


def _gpt_oss(config: Any) -> dict[str, Any]:
    require(config.hidden_act in ("silu", "swish"), f"The activation {config.hidden_act!r} is not implemented here.")
    mixture = Mixture(
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        width=config.intermediate_size,
        biased=True,
        clamp=(config.swiglu_limit, config.swiglu_alpha),
    )
    layers = [
        dataclasses.replace(_llama.layer(config, kind), mlp_width=0, mixture=mixture) for kind in config.layer_types
    ]
    return _llama.stack(config, layers, config.attention_bias) | {"sinks": True}


FAMILIES = {"gpt_oss": Family("GptOss", NAMES, _gpt_oss, ExpertLayout.INTERLEAVED)}
