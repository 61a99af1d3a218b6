"""OLMo 2 and 3. Their norms come after attention and the MLP, and those of queries and keys span all heads."""

from typing import Any

from rljax.errors import require
from rljax.models.architecture import Family, LayerKind
from rljax.models.families import _llama

NAMES = _llama.NAMES | {"out_norm": "post_attention_layernorm", "down_norm": "post_feedforward_layernorm"}


def _common(config: Any, layers: list[LayerKind]) -> dict[str, Any]:
    departures = dict(pre_norms=False, post_norms=True, qk_norm=True, qk_norm_across_heads=True)
    return _llama.stack(config, layers, config.attention_bias) | departures


def _olmo2(config: Any) -> dict[str, Any]:
    return _common(config, _llama.like_layers(config, False))


def _olmo3(config: Any) -> dict[str, Any]:
    # Early releases of transformers 5 saved one set for all layers. Later ones pass it over, and so lose its YaRN.
    require(
        not config.rope_parameters.keys() & {"rope_type", "rope_theta"},
        "OLMo 3's rope_parameters must have one entry for full_attention and one for sliding_attention, and no other.",
    )
    return _common(config, [_llama.layer(config, kind) for kind in config.layer_types])


FAMILIES = {"olmo2": Family("Olmo2", NAMES, _olmo2), "olmo3": Family("Olmo3", NAMES, _olmo3)}
