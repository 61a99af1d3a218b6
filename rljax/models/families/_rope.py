"""Reading a rotary embedding from a config's `rope_parameters`, in each of the ways to stretch one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rljax.errors import require
from rljax.models.architecture import Rope

PART = "partial_rotary_factor"
CONTEXT = "original_max_position_embeddings"
_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", CONTEXT},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor", CONTEXT},
    "proportional": {"factor", PART},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", CONTEXT},
}


def read_rope(settings: Mapping[str, Any], size: int, max_positions: int) -> Rope:
    """For the first `size` features of a head."""
    kind = settings.get("rope_type", "default")
    require(kind in _KEYS, f"rope_type {kind!r} is not implemented. rljax has: {', '.join(_KEYS)}.")
    for key in sorted(set(settings) - _KEYS[kind] - {"rope_type", "type", "rope_theta"}):
        require((key, settings[key]) == (PART, 1), f"The rope setting {key} is not implemented for this model.")
    plain = 1 / np.float32(settings["rope_theta"]) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    if kind == "llama3":
        return _llama3(plain, settings)
    if kind in ("longrope", "yarn"):
        factor = settings.get("factor") or max_positions / settings[CONTEXT]
        return (_yarn if kind == "yarn" else _longrope)(plain, settings, factor)
    if kind == "proportional":  # the slowest waves stand still
        plain[int(settings.get(PART, 1) * size // 2) :] = 0
    return Rope(_floats(plain / settings.get("factor", 1)))


def read_partial_rope(settings: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    """For a family that turns only the share of each head that `partial_rotary_factor` gives."""
    rest = {key: value for key, value in settings.items() if key != PART}
    return read_rope(rest, int(head_dim * settings.get(PART, 1)), max_positions)


def _llama3(plain: np.ndarray, settings: Mapping[str, Any]) -> Rope:
    """Waves that turn often within the original context are kept, slow ones are stretched, and those between blend."""
    turns = settings[CONTEXT] * plain / (2 * math.pi)
    low = settings["low_freq_factor"]
    high = settings["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return Rope(_floats(plain * (kept + (1 - kept) / settings["factor"])))


def _yarn(plain: np.ndarray, settings: Mapping[str, Any], factor: float) -> Rope:
    """As Llama 3's, but it blends by a wave's index, not by its turns, and sharpens attention."""

    def index_of_wave(turns: float) -> float:
        """Of the wave that turns so often within the original context."""
        return len(plain) * math.log(settings[CONTEXT] / (2 * math.pi * turns), settings["rope_theta"])

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = max(index_of_wave(settings.get("beta_fast") or 32), 0)
    last = min(index_of_wave(settings.get("beta_slow") or 1), 2 * len(plain) - 1)
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    stretched = np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)
    if settings.get("attention_factor") is not None:
        scale = settings["attention_factor"]
    elif settings.get("mscale") and settings.get("mscale_all_dim"):
        scale = sharpening(settings["mscale"]) / sharpening(settings["mscale_all_dim"])
    else:
        scale = sharpening(1)
    return Rope(_floats(plain * (1 - stretched + stretched / factor)), scale, reach=int(factor * settings[CONTEXT]))


def _longrope(plain: np.ndarray, settings: Mapping[str, Any], factor: float) -> Rope:
    """Each wave has a factor for short rows, and another for long ones."""
    for key in ("short_factor", "long_factor"):
        require(np.shape(settings[key]) == plain.shape, f"The rope setting {key} must list {len(plain)} numbers.")
    short = _floats(plain / np.array(settings["short_factor"], np.float32))
    long = _floats(plain / np.array(settings["long_factor"], np.float32))
    scale = settings.get("attention_factor")
    if scale is None:
        scale = math.sqrt(1 + math.log(max(factor, 1), settings[CONTEXT]))
    if long == short:
        return Rope(short, scale)
    return Rope(short, scale, context=settings[CONTEXT], long_frequencies=long)


def _floats(frequencies: np.ndarray) -> tuple[float, ...]:
    return tuple(frequencies.tolist())
