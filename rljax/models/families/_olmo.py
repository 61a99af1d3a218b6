"""OLMo 2 and 3. Their norms come after attention and the MLP, and those of queries and keys span all heads."""

from rljax.errors import require
from rljax.models.architecture import Family, LayerKind
from rljax.models.families import _llama
from rljax.models.families._types import Config, Fields

NAMES = _llama.NAMES | {"out_norm": "post_attention_layernorm", "down_norm": "post_feedforward_layernorm"}


def _common(config: Config, layers: list[LayerKind]) -> Fields:
    departures = dict(pre_norms=False, post_norms=True, qk_norm=True, qk_norm_across_heads=True)
    return _llama.fields(config, layers, attention_bias=config.attention_bias) | departures


def _olmo2(config: Config) -> Fields:
    return _common(config, _llama.uniform_layers(config, sliding=False))


def _olmo3(config: Config) -> Fields:
    # Early releases of transformers 5 saved one set of rope settings for all layers. Later ones ignore that set.
    require(
        not config.rope_parameters.keys() & {"rope_type", "rope_theta"},
        "OLMo 3's rope_parameters must have one entry for full_attention and one for sliding_attention, and no other.",
    )
    return _common(config, _llama.listed_layers(config))


FAMILIES = {"olmo2": Family("Olmo2", NAMES, _olmo2), "olmo3": Family("Olmo3", NAMES, _olmo3)}
