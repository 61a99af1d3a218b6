"""One Flax NNX decoder for every supported family, with LoRA and Hugging Face import and export."""

from rljax.models.decoder import Decoder
from rljax.models.hf._merging import merge
from rljax.models.hf.exporting import export
from rljax.models.hf.loading_models import load
from rljax.models.hf.peft import export_adapter
from rljax.models.scratch import from_scratch

__all__ = ["Decoder", "export", "export_adapter", "from_scratch", "load", "merge"]
