"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

import dataclasses

from rljax.errors import require
from rljax.models.architecture import ExpertLayout, Family, Mixture
from rljax.models.families import _llama
from rljax.models.families._types import Config, Fields

NAMES = _llama.NAMES | {
    "sink_bias": "self_attn.sinks",
    "experts": "mlp.experts",
    "experts/router": "mlp.router.weight",
    "experts/router_bias": "mlp.router.bias",
}


def _gpt_oss(config: Config) -> Fields:
    require(config.hidden_act in ("silu", "swish"), f"The activation {config.hidden_act!r} is not implemented here.")
    mixture = Mixture(
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        width=config.intermediate_size,
        biased=True,
        clamp=(config.swiglu_limit, config.swiglu_alpha),
    )
    layers = [dataclasses.replace(layer, mlp_width=0, mixture=mixture) for layer in _llama.listed_layers(config)]
    return _llama.fields(config, layers, attention_bias=config.attention_bias) | {"sinks": True}


FAMILIES = {"gpt_oss": Family("GptOss", NAMES, _gpt_oss, ExpertLayout.INTERLEAVED)}
