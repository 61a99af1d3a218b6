"""Models as training sees them: our decoder on packed groups, any Flax module on padded rows, or a denoiser."""

from rljax.policies.decoder import DecoderPolicy
from rljax.policies.denoiser import DenoiserPolicy
from rljax.policies.flax_module import FlaxPolicy
from rljax.policies.heads import Heads
from rljax.policies.making import of_model
from rljax.policies.protocol import Policy

__all__ = ["DecoderPolicy", "DenoiserPolicy", "FlaxPolicy", "Heads", "Policy", "of_model"]
