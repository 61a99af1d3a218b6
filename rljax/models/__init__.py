"""Language models: one Flax NNX decoder for every supported family, and a wrapper for any other Flax module.

The decoder has LoRA, and is loaded from and exported to Hugging Face's format. A `Denoiser` is a diffusion or flow
model.
"""

from rljax.models.architecture import Architecture, LayerKind, Mixture, Rope
from rljax.models.decoder import Decoder
from rljax.models.denoisers.denoiser import Denoiser
from rljax.models.families.registering import llama_fields, register_family
from rljax.models.flax_model import FlaxModel, LanguageModel
from rljax.models.hf._merging import merge
from rljax.models.hf.diffusers_format import export_denoiser, load_denoiser
from rljax.models.hf.exporting import export
from rljax.models.hf.loading_models import load
from rljax.models.hf.loading_siglip import load_siglip
from rljax.models.hf.peft import export_adapter
from rljax.models.scratch import character_tokenizer, from_scratch
from rljax.models.weights import trained

__all__ = [
    "Architecture", "Decoder", "Denoiser", "FlaxModel", "LanguageModel", "LayerKind", "Mixture", "Rope",
    "character_tokenizer", "export", "export_adapter", "export_denoiser", "from_scratch", "llama_fields", "load",
    "load_denoiser", "load_siglip", "merge", "register_family", "trained",
]  # fmt: skip
