"""Checkpoints in FP8 or MXFP4, whose matrices are dequantised as they are read. Activations are never rounded."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rljax.errors import UsageError, require
from rljax.models.hf._tensors import Index, Tensor

_METHODS = ("fp8", "mxfp4", "compressed-tensors")
_FP8 = ("F8_E4M3", "F8_E5M2")
# These say how to round activations and caches.
_UNUSED_SCALES = ("activation_scale", ".input_scale", ".k_scale", ".v_scale")
# A 4-bit float is a sign and one of these sizes. A byte holds two, the first in its low half.
_FP4_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4 = np.concatenate([_FP4_SIZES, -_FP4_SIZES])
_FP4_PAIRS = np.stack([_FP4[np.arange(256) % 16], _FP4[np.arange(256) // 16]], axis=-1)
_MX_BLOCK = 32  # inputs that share a scale


@dataclasses.dataclass(frozen=True)
class Scheme:
    """What a checkpoint's `quantization_config` says that its tensors do not."""

    mxfp4: bool = False  # or else FP8
    block: tuple[int, ...] = ()  # the outputs and inputs that share a scale, where FP8 has a grid of them


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """Reads the scheme from the contents of config.json. It is None for a checkpoint that is not quantised."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not settings:
        return None
    method = settings.get("quant_method")
    _check(method in _METHODS, f"quant_method={method!r}")
    if method == "mxfp4":
        return Scheme(mxfp4=True)
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    _check(settings.get("expert_dtype", "fp8") == "fp8", f"expert_dtype={settings.get('expert_dtype')!r}")
    return Scheme(block=tuple(settings.get("weight_block_size", (128, 128)) or ()))


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    """Reads the settings that llm-compressor writes."""
    _check(settings.get("format") in ("float-quantized", "naive-quantized"), f"format={settings.get('format')!r}")
    _check(not settings.get("transform_config"), "a transform_config")
    _check((settings.get("sparsity_config") or {}).get("format", "dense") == "dense", "a sparsity_config")
    blocks = set()
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        is_fp8 = weights.get("type") == "float" and weights.get("num_bits") == 8 and weights.get("symmetric", True)
        _check(is_fp8, "weights that are not symmetric 8-bit floats")
        _check(weights.get("strategy") in ("tensor", "channel", "block"), f"strategy={weights.get('strategy')!r}")
        if weights["strategy"] == "block":
            blocks.add(tuple(weights.get("block_structure") or ()))
    _check(len(blocks) <= 1, "more than one block_structure")
    return Scheme(block=blocks.pop() if blocks else ())


def _check(implemented: object, what: str) -> None:
    require(
        implemented,
        f"The model's quantization_config has {what}, which is not implemented. rljax reads FP8 and MXFP4. "
        "Name the model that this one was made from; model.frozen_dtype can round that.",
    )


def dequantized(tensors: Mapping[str, Tensor], scheme: Scheme) -> dict[str, Tensor]:
    """Returns the checkpoint's tensors as they would be if it were not quantised. No values are read yet."""
    found = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNUSED_SCALES)}

    def pop_scales(name: str, *candidates: str) -> Tensor:
        for candidate in candidates:
            if candidate in found:
                return found.pop(candidate)
        raise UsageError(f"The checkpoint has {name} without its scales, {candidates[0]}.")

    for name, tensor in tensors.items():
        if scheme.mxfp4 and name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            found[stem] = _Mxfp4(name, found.pop(name), pop_scales(name, f"{stem}_scales"))
        elif not scheme.mxfp4 and tensor.dtype in _FP8:
            found[name] = _Fp8(name, tensor, pop_scales(name, f"{name}_scale_inv", f"{name}_scale"), scheme.block)
    return found


class _Fp8:
    """8-bit floats [..., out, in], times a scale for the whole tensor, for each row, or for each block."""

    dtype = "F32"

    def __init__(self, name: str, values: Tensor, scales: Tensor, block: tuple[int, ...]):
        self.values = values
        self.scales = scales
        self.shape = values.shape
        rank = len(self.shape)
        self.grid = (1,) * rank if math.prod(scales.shape) == 1 else scales.shape  # the scales along each axis
        misfit = f"{name} has shape {list(self.shape)}, which its scales of shape {list(scales.shape)} do not fit."
        require(len(self.grid) == rank, misfit)
        self.spans = []  # along each axis, how many values share a scale
        stated_spans = ((1,) * rank + block)[-rank:]
        for length, scale_count, stated in zip(self.shape, self.grid, stated_spans, strict=True):
            # A scale serves a block of the stated size, the whole axis, or a single row.
            fitting = [span for span in (stated, length, 1) if math.ceil(length / span) == scale_count]
            require(fitting, misfit)
            self.spans.append(fitting[0])

    def __getitem__(self, index: Index) -> np.ndarray:
        scales = _read_scales(self.scales, (slice(None),) * len(self.scales.shape)).reshape(self.grid)
        for axis, (part, length, span) in enumerate(zip(index, self.shape, self.spans, strict=True)):
            if self.grid[axis] > 1:
                scales = scales.take(np.arange(length)[part] // span, axis)
        return self.values[index].astype(np.float32) * scales


class _Mxfp4:
    """gpt-oss's experts [E, in, out], from pairs of 4-bit floats [E, out, in / 32, 16] and scales [E, out, in / 32]."""

    dtype = "F32"

    def __init__(self, name: str, blocks: Tensor, scales: Tensor):
        fits = blocks.dtype == "U8" and len(scales.shape) == 3 and blocks.shape == (*scales.shape, _MX_BLOCK // 2)
        require(fits, f"{name} and its scales do not have the shapes and types of MXFP4.")
        self.blocks = blocks
        self.scales = scales
        experts, outputs, count = scales.shape
        self.shape = (experts, count * _MX_BLOCK, outputs)

    def __getitem__(self, index: Index) -> np.ndarray:
        experts, inputs, outputs = index
        start, stop, step = inputs.indices(self.shape[1])
        first = start // _MX_BLOCK  # a device's share may begin or end within a block
        blocks = (experts, outputs, slice(first, math.ceil(stop / _MX_BLOCK)))
        scales = _read_scales(self.scales, blocks)
        values = _FP4_PAIRS.take(self.blocks[*blocks, :], axis=0).reshape(*scales.shape, _MX_BLOCK)
        values *= scales[..., None]
        skipped = first * _MX_BLOCK
        return values.reshape(*scales.shape[:2], -1)[..., start - skipped : stop - skipped : step].swapaxes(1, 2)


def _read_scales(tensor: Tensor, index: Index) -> np.ndarray:
    """Reads scales as float32. One that is stored as a byte is the exponent of a power of two, plus 127."""
    if tensor.dtype == "U8":
        return np.ldexp(np.float32(1), tensor[index].astype(np.int32) - 127)
    return tensor[index].astype(np.float32)
