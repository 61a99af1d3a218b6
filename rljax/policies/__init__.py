"""Models as training sees them: our decoder on packed groups, or any Flax module on padded rows."""

from rljax.policies.decoder import DecoderPolicy
from rljax.policies.flax_module import FlaxPolicy
from rljax.policies.heads import Heads
from rljax.policies.making import of_model
from rljax.policies.protocol import Policy

__all__ = ["DecoderPolicy", "FlaxPolicy", "Heads", "Policy", "of_model"]
