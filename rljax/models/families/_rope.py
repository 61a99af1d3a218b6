"""Reading a rotary embedding (RoPE) from a config's `rope_parameters`, with each way of scaling it to longer rows."""

import math

import numpy as np

from rljax.errors import require
from rljax.models.architecture import Rope
from rljax.models.families._types import JsonObject

_PARTIAL = "partial_rotary_factor"
CONTEXT = "original_max_position_embeddings"
# The settings that each rope_type may have, besides those that all may.
_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", CONTEXT},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor", CONTEXT},
    "proportional": {"factor", _PARTIAL},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", CONTEXT},
}


def read_rope(settings: JsonObject, size: int, max_positions: int) -> Rope:
    """Reads the RoPE that rotates the first `size` features of a head."""
    kind = settings.get("rope_type", "default")
    require(kind in _KEYS, f"rope_type {kind!r} is not implemented. rljax has: {', '.join(_KEYS)}.")
    for key in sorted(set(settings) - _KEYS[kind] - {"rope_type", "type", "rope_theta"}):
        does_nothing = key == _PARTIAL and settings[key] == 1
        require(does_nothing, f"The rope setting {key} is not implemented for this model.")
    frequencies = 1 / np.float32(settings["rope_theta"]) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    if kind == "llama3":
        return _llama3(frequencies, settings)
    if kind in ("longrope", "yarn"):
        factor = settings.get("factor") or max_positions / settings[CONTEXT]
        if kind == "yarn":
            return _yarn(frequencies, settings, factor)
        return _longrope(frequencies, settings, factor)
    if kind == "proportional":  # the lowest frequencies do not rotate at all
        frequencies[int(settings.get(_PARTIAL, 1) * size // 2) :] = 0
    return Rope(_floats(frequencies / settings.get("factor", 1)))


def read_partial_rope(settings: JsonObject, head_dim: int, max_positions: int) -> Rope:
    """As `read_rope`, for a family that rotates only the share of each head that `partial_rotary_factor` gives."""
    rest = {key: value for key, value in settings.items() if key != _PARTIAL}
    return read_rope(rest, int(head_dim * settings.get(_PARTIAL, 1)), max_positions)


def _llama3(frequencies: np.ndarray, settings: JsonObject) -> Rope:
    """Llama 3's scaling: high frequencies are kept, low ones are divided by the factor, and the rest are blended."""
    turns = settings[CONTEXT] * frequencies / (2 * math.pi)  # within the original context
    low = settings["low_freq_factor"]
    high = settings["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return Rope(_floats(frequencies * (kept + (1 - kept) / settings["factor"])))


def _yarn(frequencies: np.ndarray, settings: JsonObject, factor: float) -> Rope:
    """YaRN: as Llama 3's scaling, but the blend is linear in a frequency's index, and attention is sharpened."""

    def index_that_turns(turns: float) -> float:
        """The index of the frequency that makes so many turns within the original context."""
        return len(frequencies) * math.log(settings[CONTEXT] / (2 * math.pi * turns), settings["rope_theta"])

    def attention_factor(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = max(index_that_turns(settings.get("beta_fast") or 32), 0)
    last = min(index_that_turns(settings.get("beta_slow") or 1), 2 * len(frequencies) - 1)
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    stretched = np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1)
    if settings.get("attention_factor") is not None:
        scale = settings["attention_factor"]
    elif settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = attention_factor(settings["mscale"]) / attention_factor(settings["mscale_all_dim"])
    else:
        scale = attention_factor(1)
    scaled = frequencies * (1 - stretched + stretched / factor)
    return Rope(_floats(scaled), scale, reach=int(factor * settings[CONTEXT]))


def _longrope(frequencies: np.ndarray, settings: JsonObject, factor: float) -> Rope:
    """LongRoPE: each frequency has a factor for short rows, and another for long ones."""
    for key in ("short_factor", "long_factor"):
        fits = np.shape(settings[key]) == frequencies.shape
        require(fits, f"The rope setting {key} must list {len(frequencies)} numbers.")
    short = _floats(frequencies / np.array(settings["short_factor"], np.float32))
    long = _floats(frequencies / np.array(settings["long_factor"], np.float32))
    scale = settings.get("attention_factor")
    if scale is None:
        scale = math.sqrt(1 + math.log(max(factor, 1), settings[CONTEXT]))
    if long == short:
        return Rope(short, scale)
    return Rope(short, scale, context=settings[CONTEXT], long_frequencies=long)


def _floats(frequencies: np.ndarray) -> tuple[float, ...]:
    return tuple(frequencies.tolist())
