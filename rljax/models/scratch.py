"""Models and tokenizers made from nothing, for toy tasks, smoke runs and benchmarks. They need no download."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from rljax.errors import unknown
from rljax.models import weights
from rljax.models.architecture import Architecture
from rljax.models.decoder import Decoder
from rljax.models.families import FAMILIES, read_architecture

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_END = "<|end|>"
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m['role'] + ': ' + m['content'] + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
)
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
}


def from_scratch(
    alphabet: str = "",
    *,
    dtype: DTypeLike = jnp.float32,
    lora_rank: int = 0,
    mesh: Mesh | None = None,
    seed: int = 0,
    **config: object,
) -> tuple[Decoder, "PreTrainedTokenizerBase"]:
    """Makes a random model, and a tokenizer with a token for each character of `alphabet`, or else for each byte.

    `config` takes the keys of a Hugging Face config.json; the default is a tiny Llama. The rest is as in `load`.
    """
    architecture, tokenizer = describe_scratch(alphabet, config)
    model = Decoder(architecture, dtype, lora_rank)
    return weights.filled(model, random_weights(model, mesh, seed)), tokenizer


def random_weights(model: Decoder, mesh: Mesh | None, seed: int) -> weights.Weights:
    """Draws fresh weights for an abstract model (one with shapes and no weights)."""
    return weights.build(model, mesh, lambda name, like: weights.initial(model, name, like, seed))


def describe_scratch(
    alphabet: str, config: Mapping[str, object], words: Sequence[str] = ()
) -> tuple[Architecture, "PreTrainedTokenizerBase"]:
    """Returns the architecture and the tokenizer of `from_scratch`. Each of `words` gets a token of its own."""
    tokenizer = character_tokenizer(alphabet, words)
    token_ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    whole_config = {**TINY, **token_ids, **config}
    if whole_config["model_type"] in FAMILIES:  # any other is refused below
        _check_keys(config, str(whole_config["model_type"]))
    return read_architecture(whole_config, {}), tokenizer


def character_tokenizer(alphabet: str = "", words: Sequence[str] = ()) -> "PreTrainedTokenizerBase":
    """A tokenizer with a token for each character of `alphabet`, or else for each byte, and for each of `words`.

    Token 0 ends a response. It has a plain chat template, and drops characters that are not in `alphabet`.
    """
    import tokenizers
    import transformers

    symbols = list(dict.fromkeys(alphabet)) or sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: token_id for token_id, symbol in enumerate([_END, *symbols])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    if alphabet:
        backend.decoder = tokenizers.decoders.Fuse()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_END, pad_token=_END, chat_template=_CHAT_TEMPLATE
    )
    tokenizer.add_tokens(list(words))
    return tokenizer


def _check_keys(config: Mapping[str, object], model_type: str) -> None:
    """Refuses a misspelt key, which transformers would keep and ignore."""
    import transformers

    config_class = transformers.CONFIG_MAPPING[model_type]
    aliases = getattr(config_class, "attribute_map", ())
    known = {*config_class().to_dict(), *aliases, *TINY, "head_dim", "rope_theta"}
    misspelt = set(config) - known
    if misspelt:
        raise unknown("key of model.scratch", min(misspelt), known)
