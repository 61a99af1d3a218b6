"""Ministral 3: a Mistral whose queries grow with their position, as Llama 4's do."""

import dataclasses

from rljax.errors import require
from rljax.models.architecture import Family
from rljax.models.families import _llama
from rljax.models.families._rope import CONTEXT, read_rope
from rljax.models.families._types import Config, Fields

_GROWTH = "llama_4_scaling_beta"


def _ministral3(config: Config) -> Fields:
    settings = dict(config.rope_parameters)
    for key in (_GROWTH, CONTEXT):
        require(settings.get(key) is not None, f"Ministral 3's rope_parameters must have {key}.")
    growth = settings.pop(_GROWTH)
    context = settings[CONTEXT]
    settings.pop("max_position_embeddings", None)  # a copy of the config's own, which nothing reads
    if settings["rope_type"] in ("default", "linear"):  # then only the queries use it
        del settings[CONTEXT]
    rope = read_rope(settings, config.head_dim, config.max_position_embeddings)
    rope = dataclasses.replace(rope, context=context, query_growth=growth)
    layers = _llama.uniform_layers(config, sliding=bool(config.sliding_window), rope=rope)
    return _llama.fields(config, layers, attention_bias=False)


FAMILIES = {"ministral3": Family("Ministral3", _llama.NAMES, _ministral3, in_transformers_4=False)}
