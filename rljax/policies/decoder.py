"""The model that `config.model` describes, and its weights as a run holds them."""

import dataclasses
import functools
import pathlib
from typing import Any

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax.chat import Template
from rljax.chat.jinja import set_chat_template
from rljax.errors import require, unknown
from rljax.models import scratch
from rljax.models import weights as weights_lib
from rljax.models.architecture import Architecture, as_scorer, with_steps
from rljax.models.decoder import Decoder
from rljax.models.hf import exporting, loading_models, model_files
from rljax.models.weights import Weights

SCRATCH = "scratch"
_DTYPES = ("float32", "bfloat16")


@dataclasses.dataclass(frozen=True)
class Policy:
    """A hollow model with its tokenizer. Making one reads only small files, so mistakes show before any download."""

    config: ConfigDict
    model: Decoder
    tokenizer: Any
    stated_stop_ids: tuple[int, ...] = ()  # by its files. The model also has its template's end of a turn.

    @classmethod
    def of(
        cls, config: ConfigDict, assets: pathlib.Path | None = None, scorer: bool = False, steps: Any = None
    ) -> "Policy":
        """`assets` is a workdir's copy of the model's small files, which stands in for `config.name`.

        With `scorer`, a language model becomes a reward model. `steps` replaces the architecture's.
        """
        _check(config)
        if assets is None and config.name == SCRATCH:
            architecture, tokenizer = scratch.describe_scratch(config.alphabet, config.scratch.to_dict(), config.words)
        else:
            architecture, tokenizer = model_files.describe_with_tokenizer(assets or config.name)
            require(tokenizer is not None, f"{config.name} has no tokenizer files.")
        set_chat_template(tokenizer, config.chat_template)
        template = Template(tokenizer, config.template_args.to_dict(), architecture.stop_ids)
        architecture = dataclasses.replace(architecture, stop_ids=template.with_ends_of_turn(template.stop_ids))
        if scorer:
            architecture = as_scorer(architecture, _pad_id(template))
        architecture = architecture if steps is None else with_steps(architecture, steps)
        return cls(config, _decoder(exporting.as_written(architecture), config), tokenizer, template.stop_ids)

    @classmethod
    def without_tokenizer(cls, config: ConfigDict) -> "Policy":
        if config.name == SCRATCH:
            return cls.of(config)
        _check(config)
        architecture = model_files.describe(model_files.locate(config.name, patterns=["config.json"]))
        return cls(config, _decoder(architecture, config), None)

    def room_for_prompts(self, max_new_tokens: int) -> int:
        positions = self.model.architecture.max_positions
        require(max_new_tokens < positions, f"rollout.max_new_tokens must be below the model's {positions} positions.")
        return positions - max_new_tokens

    def first_weights(self, mesh: Mesh, seed: int, start: Decoder | None) -> Weights:
        """The weights that a run begins with: those of `start`, or else of `config.name`."""
        if start is not None:
            return self._adopt(start, mesh, seed)
        if self.config.name == SCRATCH:
            return scratch.random_weights(self.model, mesh, seed)
        if model_files.adapter_at(self.config.name):
            return self._adopt(loading_models.load(self.config.name, dtype=self.model.dtype, mesh=mesh)[0], mesh, seed)
        return loading_models.read_weights(self.config.name, self.model, mesh, seed)

    def _adopt(self, start: Decoder, mesh: Mesh, seed: int) -> Weights:
        """An adapter like ours goes on training. Any other is merged, and ours starts afresh."""
        old = weights_lib.weights_of(start)
        layout = weights_lib.layout(self.model, mesh)
        ours, theirs = ({n: x.shape for n, x in each.items() if weights_lib.is_adapter(n)} for each in (layout, old))
        alike = (start.lora_scale, theirs) == (self.model.lora_scale, ours)
        base = {name: x for name, x in old.items() if not (alike and name in ours)}
        copied = alike and start.frozen_dtype == self.model.frozen_dtype  # quantising again would round again

        def adopt(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
            if name == "head" and start.architecture.labels != self.model.architecture.labels:
                return weights_lib.initial(self.model, name, like, seed)
            if copied or (alike and name in ours):
                return jax.device_put(old[name].astype(like.dtype), like.sharding)
            if weights_lib.is_adapter(name):
                return weights_lib.initial(self.model, name, like, seed)
            merge = jax.jit(
                lambda old: weights_lib.merged(start, old, name).astype(like.dtype), out_shardings=like.sharding
            )
            return merge(base)

        return (
            {name: adopt(name, x) for name, x in layout.items()}
            if copied
            else weights_lib.build(self.model, mesh, adopt)
        )

    def check_same_tokens(self, name: str, tokenizer: Any) -> None:
        same = tokenizer.get_vocab() == self.tokenizer.get_vocab()
        require(same, f"The {name} reads the policy's tokens, so it must have the same tokenizer.")

    def split(self, weights: Weights) -> tuple[Weights, Weights]:
        """The weights that are trained, and those that are not."""
        trained = functools.partial(weights_lib.is_trained, self.model)
        return {n: w for n, w in weights.items() if trained(n)}, {n: w for n, w in weights.items() if not trained(n)}

    def holding(self, *weights: Weights) -> Decoder:
        return weights_lib.filled(self.model, {name: value for part in weights for name, value in part.items()})


def lighter_weights(config: ConfigDict) -> list[str]:
    """The flags that would make this model's weights take less memory."""
    flags = ["dtype=bfloat16"] * (config.dtype != "bfloat16") + ["lora_rank=16"] * (not config.lora_rank)
    if config.lora_rank and config.frozen_dtype != "int4":
        flags.append(f"frozen_dtype={'int4' if config.frozen_dtype == 'int8' else 'int8'}")
    return [f"--config.model.{flag}" for flag in flags]


def _decoder(architecture: Architecture, config: ConfigDict) -> Decoder:
    targets = config.lora_targets.replace(",", " ").split()
    return Decoder(architecture, config.dtype, config.lora_rank, config.lora_alpha, targets, config.frozen_dtype)


def _pad_id(template: Template) -> int | None:
    """transformers reads a score at the last token that is not padding, so a chat must not end on that id."""
    tokenizer = template.tokenizer
    if tokenizer.pad_token and tokenizer.chat_template and template.forms.last_ending.endswith(tokenizer.pad_token):
        return None
    return tokenizer.pad_token_id


def _check(config: ConfigDict) -> None:
    if config.dtype not in _DTYPES:
        raise unknown("model.dtype", config.dtype, _DTYPES)
    require(config.lora_rank >= 0, f"model.lora_rank must be 0 or more, not {config.lora_rank}.")
