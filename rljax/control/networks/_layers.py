"""The usual torso and head.

Like `InputLayer`, they are functions that make their layers in the `Network` that calls them. So its weights are
named Dense_0, Dense_1 and so on from input to output, and stored runs depend on those names.
"""

import dataclasses
import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

ACTIVATIONS = {"tanh": jnp.tanh, "relu": nn.relu, "gelu": nn.gelu, "silu": nn.silu}


def dense(size: int, gain: float = math.sqrt(2)) -> nn.Dense:
    """A linear layer whose first weights are orthogonal, times `gain`."""
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain) if gain else nn.initializers.zeros)


@dataclasses.dataclass(frozen=True)
class MLP:
    """A torso of dense layers, from features [N, F] to [N, widths[-1]]. `activation` is a key of `ACTIVATIONS`."""

    widths: tuple[int, ...]
    activation: str
    layer_norm: bool = False

    def __call__(self, features: Array) -> Array:
        for width in self.widths:
            features = dense(width)(features)
            if self.layer_norm:
                features = nn.LayerNorm()(features)
            features = ACTIVATIONS[self.activation](features)
        return features


@dataclasses.dataclass(frozen=True)
class LinearHead:
    """A head of one linear layer, from features [N, F] to [N, outputs]. `gain` scales its first weights."""

    outputs: int
    gain: float = 1.0

    def __call__(self, features: Array) -> Array:
        return dense(self.outputs, self.gain)(features)
