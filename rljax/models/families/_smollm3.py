"""SmolLM3: a Llama in which some layers have no rotary embedding."""

import dataclasses
from typing import Any

from rljax.errors import require
from rljax.models.architecture import Family
from rljax.models.families import _llama


def _smollm3(config: Any) -> dict[str, Any]:
    layers = [_llama.layer(config, kind) for kind in config.layer_types]
    require(len(config.no_rope_layers) >= len(layers), "no_rope_layers must have an entry for every layer.")
    for i, layer in enumerate(layers):
        if not config.no_rope_layers[i]:  # against its name, it has a 1 for each layer that does turn
            layers[i] = dataclasses.replace(layer, rope=None)
    return _llama.stack(config, layers, config.attention_bias) | {"mlp_bias": config.mlp_bias}


FAMILIES = {"smollm3": Family("SmolLM3", _llama.NAMES, _smollm3)}
