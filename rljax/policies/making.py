"""Making a policy: from a model at hand, or from what `config.model` describes."""

import dataclasses
import functools
import json
import logging
import pathlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rljax.chat import Template
from rljax.chat.jinja import set_chat_template
from rljax.config import Stage, function_name
from rljax.errors import require, unknown
from rljax.models import Decoder, FlaxModel, LanguageModel, precision, scratch
from rljax.models import weights as weights_lib
from rljax.models.architecture import Architecture, as_scorer, with_input_template, with_steps
from rljax.models.encoders import reading
from rljax.models.hf import exporting, model_files
from rljax.policies.decoder import SCRATCH, DecoderPolicy
from rljax.policies.flax_module import DESCRIPTION, FlaxPolicy
from rljax.policies.heads import Heads
from rljax.policies.protocol import Constants, read_outputs
from rljax.types import Rollouts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("rljax")

TextPolicy = DecoderPolicy | FlaxPolicy

_DTYPES = (precision.AUTO, "float32", "bfloat16")
# The keys of `config.model` that only the decoder reads, with the values at which they ask for nothing.
_FOR_THE_DECODER = dict(name="", lora_rank=0, lora_alpha=0, lora_targets="", frozen_dtype="", alphabet="", words=())
_FOR_THE_DECODER |= dict(encoder=reading.AUTO, image_size=0, image_args={}, scratch={})


class Described(NamedTuple):
    policy: TextPolicy
    stated_stop_ids: tuple[int, ...]  # by the model's files. The policy also has its template's end of a turn.


class Scoring(NamedTuple):
    """What a reward model that is being trained reads and gives."""

    template: str | None = ""  # its `input_template`; None keeps the one that the model has
    dimensions: tuple[str, ...] = ()

    def template_after(self, template: str, dimensions: tuple[str, ...]) -> str:
        """The template to use, in a run whose model comes with these. It refuses to rename or drop dimensions."""
        require(
            dimensions in ((), self.dimensions),
            f"The model scores the dimensions {dimensions}, and this method {self.dimensions or 'has one score'}. To "
            "continue training that model, use multi_attribute with the same recipe.dimensions, in the same order.",
        )
        if self.template is None:
            return template
        if template and template != self.template:
            now = f"the template {self.template!r}" if self.template else "no template"
            log.warning(f"The model was trained to read the template {template!r}, and this run gives it {now}.")
        return self.template


def of_model(
    model: LanguageModel,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    *,
    heads: Heads | None = None,
    temperature: float = 1.0,
) -> TextPolicy:
    """The policy that runs a model. It keeps none of its weights, so give the model to `Trainer.init` too.

    Args:
      model: a `models.Decoder`, or any Flax module wrapped by `models.FlaxModel.of`.
      tokenizer: the model's.
      heads: an `Objective`'s, if its recipe has a critic, a head or readouts.
      temperature: the one that responses are sampled at.
    """
    require(
        isinstance(model, Decoder | FlaxModel),
        f"A policy needs a Decoder or a FlaxModel, not a {type(model).__name__}. Wrap it with models.FlaxModel.of.",
    )
    require(temperature > 0, f"A policy's temperature must be above 0, not {temperature}.")
    if isinstance(model, Decoder):
        return DecoderPolicy(_abstract(model), tokenizer, heads or Heads(), temperature)
    return FlaxPolicy(_abstract(model), tokenizer, heads or Heads(), temperature)


def outputs_of(
    model: LanguageModel, batch: Rollouts, mesh: Mesh, budget: int = 0, temperature: float = 1.0, **readouts: Stage
) -> dict[str, np.ndarray]:
    """A frozen model's `logprobs` or `scores` [P, G, T] on a batch's valid rows, and any `readouts`."""
    policy = of_model(model, heads=Heads(tuple(readouts.items())), temperature=temperature)
    constants = Constants(weights_lib.weights_of(model), {})
    return read_outputs(policy, {}, constants, batch, readouts, mesh, budget or policy.reading_budget(mesh))


def of_config(
    config: ConfigDict,
    assets: pathlib.Path | None = None,
    scorer: bool = False,
    steps: Mapping[str, object] | None = None,
    seed: int = 0,
    scoring: Scoring = Scoring(),  # noqa: B008
) -> Described:
    """The policy of `config.model`. For a decoder it reads only small files, so mistakes show before any download.

    Args:
      config: the node `model`.
      assets: a workdir's copy of the model's small files, which stands in for `config.name`.
      scorer: makes a reward model of a language model.
      steps: replaces the architecture's.
      seed: for `config.make`.
      scoring: of that reward model.
    """
    own = bool(assets and (assets / DESCRIPTION).exists())
    if config.make:
        require(
            own or not assets,
            "The run to start from trained rljax's decoder, so this run cannot use a model of its own (model.make).",
        )
        return _of_module(config, assets, scoring if scorer else None, steps, seed)
    require(
        not own,
        "That run trained a Flax module of its own, which a workdir cannot hold. Give the function that makes it, as "
        "in text_config(model=make) or rljax.runtime.load_model(workdir, model=make).",
    )
    _check(config)
    if assets is None and config.name == SCRATCH:
        architecture, tokenizer = _describe_scratch(config)
    else:
        architecture, tokenizer = model_files.describe_with_tokenizer(assets or config.name, _may_see(config))
        architecture = _as_asked(architecture, config)
        require(tokenizer is not None, f"{config.name} has no tokenizer files.")
    template = _template(config, tokenizer, architecture.stop_ids)
    architecture = dataclasses.replace(architecture, stop_ids=template.with_ends_of_turn(template.stop_ids))
    if scorer:
        input_template = scoring.template_after(architecture.input_template, architecture.dimensions)
        architecture = as_scorer(architecture, _pad_id(template), scoring.dimensions)
        architecture = with_input_template(architecture, input_template)
    if steps is not None:
        architecture = with_steps(architecture, dict(steps))
    model = _decoder(exporting.as_written(architecture), config)
    return Described(DecoderPolicy(model, tokenizer, name=config.name), template.stop_ids)


def without_tokenizer(config: ConfigDict, device: jax.Device | None = None) -> DecoderPolicy:
    """The decoder of `config.model`, from its configs alone, as it would be on a `device` or the one at hand."""
    _check(config)
    if config.name == SCRATCH:
        architecture, _ = _describe_scratch(config)
    else:
        folder = model_files.locate(config.name, model_files.CONFIG_FILES)
        architecture = _as_asked(model_files.describe(folder, sees=_may_see(config)), config)
    return DecoderPolicy(_decoder(architecture, config, device), name=config.name)


def lighter_weights(config: ConfigDict, device: jax.Device | None = None) -> list[str]:
    """The flags that would make the weights of `config.model` take less memory, on a `device` or the one at hand."""
    flags: list[str] = []
    if config.make:
        return flags
    is_narrow_by_default = config.dtype == precision.AUTO and precision.has_bfloat16(device or jax.local_devices()[0])
    if config.dtype != "bfloat16" and not is_narrow_by_default:
        flags.append("dtype=bfloat16")
    if not config.lora_rank:
        flags.append("lora_rank=16")
    elif config.frozen_dtype != "int4":
        flags.append(f"frozen_dtype={'int4' if config.frozen_dtype == 'int8' else 'int8'}")
    return [f"--config.model.{flag}" for flag in flags]


def _of_module(
    config: ConfigDict,
    assets: pathlib.Path | None,
    scoring: Scoring | None,
    steps: Mapping[str, object] | None,
    seed: int,
) -> Described:
    for key, unset in _FOR_THE_DECODER.items():
        require(
            config[key] == unset or not config[key],
            f"model.{key} is for rljax's decoder, and model.make gives the model here. Set it to {unset!r}.",
        )
    require(
        config.dtype in (precision.AUTO, "float32"),
        "model.dtype is for rljax's decoder, and model.make gives the model here. Set it to 'auto'.",
    )
    make = Stage.of(config.make)
    model, tokenizer = _made(make, seed)
    saved = json.loads((assets / DESCRIPTION).read_bytes()) if assets else {}
    if assets:  # it has the chat template that the run used
        stored = model_files.read_tokenizer(assets)
        same = stored.get_vocab() == tokenizer.get_vocab()
        require(same, "The tokenizer that model.make now returns is not the one that the run was trained with.")
        tokenizer = stored
    template = _template(config, tokenizer, model.architecture.stop_ids)
    model = model.with_stop_ids(template.with_ends_of_turn(template.stop_ids))
    model = model.with_steps(saved.get("steps", {}) if steps is None else steps)
    input_template = saved.get("template", "")
    dimensions = tuple(saved.get("dimensions", ()))
    if scoring is not None:
        input_template = scoring.template_after(input_template, dimensions)
        dimensions = scoring.dimensions
    if scoring is not None or saved.get("scorer"):
        model = model.as_scorer(dimensions=dimensions).with_input_template(input_template)
    policy = FlaxPolicy(_abstract(model), tokenizer, make=functools.partial(_model_of, make))
    if assets:
        policy.check_same_weights(saved["shapes"], "The run's model")
    return Described(policy, template.stop_ids)


def _made(make: Stage, seed: int) -> tuple[FlaxModel, "PreTrainedTokenizerBase"]:
    with nnx.use_eager_sharding(False):  # or an annotated parameter would need its mesh already
        made = make.call_on(seed=seed)
    name = function_name(make.fn)
    require(isinstance(made, tuple | list) and len(made) == 2, f"{name}(seed) must return a module and its tokenizer.")
    module, tokenizer = made
    require(
        hasattr(tokenizer, "apply_chat_template"),
        f"{name}(seed) must return a module and then a tokenizer of transformers, not a {type(tokenizer).__name__}. "
        "rljax.models.character_tokenizer makes a small one.",
    )
    return FlaxModel.of(module, tokenizer, seed), tokenizer


def _model_of(make: Stage, seed: int) -> FlaxModel:
    return _made(make, seed)[0]


def _abstract(model: weights_lib.Model) -> weights_lib.Model:
    return weights_lib.filled(model, weights_lib.layout(model, None))


def _template(config: ConfigDict, tokenizer: "PreTrainedTokenizerBase", stop_ids: tuple[int, ...]) -> Template:
    set_chat_template(tokenizer, config.chat_template)
    return Template(tokenizer, config.template_args.to_dict(), stop_ids)


def _describe_scratch(config: ConfigDict) -> tuple[Architecture, "PreTrainedTokenizerBase"]:
    of_images = (config.encoder, config.image_size, config.image_args.to_dict())
    return scratch.describe_scratch(config.alphabet, config.scratch.to_dict(), config.words, *of_images)


def _may_see(config: ConfigDict) -> bool:
    return config.encoder != reading.NONE


def _as_asked(architecture: Architecture, config: ConfigDict) -> Architecture:
    return reading.as_asked(architecture, config.encoder, config.image_size, config.image_args.to_dict())


def _decoder(architecture: Architecture, config: ConfigDict, device: jax.Device | None = None) -> Decoder:
    dtype = precision.default_dtype(architecture, device) if config.dtype == precision.AUTO else config.dtype
    targets = config.lora_targets.replace(",", " ").split()
    # A random encoder has everything to learn.
    train_encoder = config.encoder == reading.TRAINED or (config.encoder == reading.AUTO and config.name == SCRATCH)
    lora = (config.lora_rank, config.lora_alpha, targets)
    return Decoder(architecture, dtype, *lora, config.frozen_dtype, train_encoder)


def _pad_id(template: Template) -> int | None:
    """transformers reads a score at the last token that is not padding, so a chat must not end on that id."""
    tokenizer = template.tokenizer
    if tokenizer.pad_token and tokenizer.chat_template and template.forms.last_ending.endswith(tokenizer.pad_token):
        return None
    return tokenizer.pad_token_id


def _check(config: ConfigDict) -> None:
    reading.check_choice(config.encoder)
    if config.dtype not in _DTYPES:
        raise unknown("model.dtype", config.dtype, _DTYPES)
    require(config.lora_rank >= 0, f"model.lora_rank must be 0 or more, not {config.lora_rank}.")
