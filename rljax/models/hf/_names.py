"""Where each of our weights lives in a Hugging Face checkpoint. Import and export both ask here."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from rljax.models.architecture import ExpertLayout
from rljax.models.block import Block
from rljax.models.decoder import Decoder

_FUSED = "gate_up_proj"
WRAPPED = "model.language_model."  # where transformers keeps the text model of one that also sees or hears
# Encoders of pictures and sound, and Qwen3.5's head for drafting tokens.
_NOT_TEXT = re.compile(
    r"(model\.)?(mtp|visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio|multi_modal_projector)\."
)


@dataclasses.dataclass(frozen=True)
class Source:
    """The tensors behind one weight. Some hold the outputs of several of our weights, which are then their parts."""

    tensors: np.ndarray  # names, over the weight's leading axes: none, the layers of a stack, or those and the experts
    transposed: bool = False  # it stores [..., in, out]
    sizes: tuple[int, ...] = ()  # the outputs of each part; empty where it holds only this weight
    part: int = 0
    interleaved: bool = False  # the parts take turns, where otherwise one lies under another
    axis: int = -2  # that of the outputs, in our layout

    @property
    def parts(self) -> int:
        return max(len(self.sizes), 1)

    def outputs(self, own: slice = slice(None)) -> slice:
        """Where some of this weight's outputs lie among the tensor's."""
        if not self.sizes:
            return own
        if self.interleaved:
            places = range(self.part, sum(self.sizes), self.parts)[own]
        else:
            places = range(sum(self.sizes[: self.part]), sum(self.sizes[: self.part + 1]))[own]
        return slice(places.start, places.stop, places.step)

    def index(self, own: tuple[slice, ...]) -> tuple[slice, ...]:
        """Where a slice of this weight lies in the tensor."""
        index = list(own)
        if self.sizes:
            index[self.axis] = self.outputs(index[self.axis])
        return self._as_stored(index)

    def shape(self, own: tuple[int, ...]) -> tuple[int, ...]:
        """That of the tensor, given this weight's."""
        shape = list(own)
        if self.sizes:
            shape[self.axis] = sum(self.sizes)
        return self._as_stored(shape)

    def turned(self, x: np.ndarray) -> np.ndarray:
        """From the tensor's order of axes to ours, or back."""
        return x.swapaxes(-1, -2) if self.transposed else x

    def _as_stored(self, axes: list[Any]) -> tuple[Any, ...]:
        return (*axes[:-2], axes[-1], axes[-2]) if self.transposed else tuple(axes)


def prefix(model: Decoder) -> str:
    return "transformer." if model.architecture.gpt2 else "model."


def in_text_model(tensor: str) -> str | None:
    """The name that a tensor would have if the checkpoint held only its text model; None if it is no part of that."""
    if _NOT_TEXT.match(tensor):
        return None
    # Gemma 3 and Mistral 3 are published with a whole language model inside, head and all.
    if tensor.startswith(("language_model.model.", "language_model.lm_head.")):
        return tensor.removeprefix("language_model.")
    return re.sub(r"^(model\.)?language_model\.", "model.", tensor)


def expert_layout(model: Decoder, tensors: Iterable[str]) -> ExpertLayout:
    """That of a checkpoint with these tensors. Most families are published both fused and apart."""
    if model.architecture.family.experts is ExpertLayout.INTERLEAVED:
        return ExpertLayout.INTERLEAVED
    return ExpertLayout.FUSED if any(tensor.endswith(_FUSED) for tensor in tensors) else ExpertLayout.APART


def source(model: Decoder, name: str, experts: ExpertLayout | None = None) -> Source:
    """By default, experts lie as transformers saves them."""
    a = model.architecture
    names = a.family.names
    path = name.split("/")
    if name == "head":
        return Source(np.array("score.weight" if a.labels else "lm_head.weight"))
    if path[0] != "blocks":
        return Source(np.array(prefix(model) + _named(names, path)))
    number = int(path[1])
    block = model.blocks[number]
    path = path[2:]
    first = sum(other.count for other in list(model.blocks)[:number])
    layers = [f"{prefix(model)}{'h' if a.gpt2 else 'layers'}.{first + i}." for i in range(block.count)]
    if path[0] == "experts" and path[1] in ("gate", "up", "down"):
        return _of_experts(block, [x + names["experts"] for x in layers], path[1], path[2], experts or a.family.experts)
    found = Source(np.array([x + _named(names, path) for x in layers]), transposed=a.gpt2 and path[-1] == "weight")
    if path[0] not in ("qkv", "mlp"):
        return found
    # Parallel projections that bear one name are the parts of one tensor.
    parallel = getattr(block, path[0])
    own = names[f"{path[0]}/{path[1]}"]
    sizes = {x: size for x, size in zip(parallel.names, parallel.sizes, strict=True) if names[f"{path[0]}/{x}"] == own}
    axis = -1 if path[-1] == "bias" else -2
    return dataclasses.replace(found, sizes=tuple(sizes.values()), part=list(sizes).index(path[1]), axis=axis)


def _of_experts(block: Block, stems: list[str], projection: str, kind: str, layout: ExpertLayout) -> Source:
    """`kind` is "weight" or "bias"."""
    mixture = block.experts.mixture
    if layout is ExpertLayout.APART:
        return Source(np.array([[f"{x}.{e}.{projection}_proj.{kind}" for e in range(mixture.count)] for x in stems]))
    interleaved = layout is ExpertLayout.INTERLEAVED
    name = ("down_proj" if projection == "down" else _FUSED) + ("_bias" if kind == "bias" else "")
    found = Source(np.array([f"{x}.{name}" for x in stems]), transposed=interleaved and kind == "weight")
    if projection == "down":
        return found
    axis = -1 if kind == "bias" else -2
    part = int(projection == "up")
    return dataclasses.replace(found, sizes=(mixture.width,) * 2, part=part, interleaved=interleaved, axis=axis)


def _named(names: Any, path: list[str]) -> str:
    return names.get("/".join(path)) or f"{names['/'.join(path[:-1])]}.{'bias' if path[-1] == 'bias' else 'weight'}"
