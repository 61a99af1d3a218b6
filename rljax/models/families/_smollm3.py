"""SmolLM3: a Llama in which some layers have no rotary embedding."""

import dataclasses

from rljax.errors import require
from rljax.models.architecture import Family
from rljax.models.families import _llama
from rljax.models.families._types import Config, Fields


def _smollm3(config: Config) -> Fields:
    layers = _llama.listed_layers(config)
    require(len(config.no_rope_layers) >= len(layers), "no_rope_layers must have an entry for every layer.")
    for i, layer in enumerate(layers):
        if not config.no_rope_layers[i]:  # despite its name, it has a 1 for each layer that does use RoPE
            layers[i] = dataclasses.replace(layer, rope=None)
    return _llama.fields(config, layers, attention_bias=config.attention_bias) | {"mlp_bias": config.mlp_bias}


FAMILIES = {"smollm3": Family("SmolLM3", _llama.NAMES, _smollm3)}
