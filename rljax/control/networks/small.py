"""The small networks of control agents. They are Linen modules, whose weights are plain dicts with stable names."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.control.networks.distributions import Categorical, Gaussian

ACTIVATIONS = {"tanh": jnp.tanh, "relu": nn.relu, "gelu": nn.gelu, "silu": nn.silu}
_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # filters, size and stride, from Mnih et al. 2015
_SMALLEST_IMAGE = 36  # that they can read


def dense(size: int, gain: float = math.sqrt(2)) -> nn.Dense:
    return nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain) if gain else nn.initializers.zeros)


def patches(images: Array, size: int, stride: int) -> Array:
    """The windows of [N, H, W, C] that a convolution reads. XLA's own, over several seeds, is very slow on a CPU."""
    count = len(images)
    rows = images.shape[1] // stride
    columns = images.shape[2] // stride
    span = size // stride
    blocks = images[:, : rows * stride, : columns * stride].reshape(count, rows, stride, columns, -1)
    blocks = blocks.swapaxes(2, 3).reshape(count, rows, columns, -1)
    shifted = (blocks[:, i : rows - span + 1 + i, j : columns - span + 1 + j] for i, j in np.ndindex(span, span))
    return jnp.concatenate(list(shifted), -1)


class MLP(nn.Module):
    """From observations [..., *shape], and any further vectors, to [..., outputs], or else to the last hidden layer.

    An image of at least 36 by 36 goes through convolutions first. A smaller one is flattened.
    """

    shape: tuple[int, ...]
    widths: tuple[int, ...]
    activation: str
    outputs: int = 0
    gain: float = 1.0  # of the output layer's first weights
    layer_norm: bool = False

    @nn.compact
    def __call__(self, obs: Array, *more: Array) -> Array:
        lead = obs.shape[: obs.ndim - len(self.shape)]
        x = obs.reshape(-1, *self.shape)
        if len(self.shape) in (2, 3) and sorted(self.shape)[-2] >= _SMALLEST_IMAGE:
            x = x[..., None] if x.ndim == 3 else jnp.moveaxis(x, 1, -1) if self.shape[0] < self.shape[2] else x
            for filters, size, stride in _CONVOLUTIONS:
                x = nn.relu(dense(filters)(patches(x, size, stride)))
        x = jnp.concatenate([y.reshape(len(x), -1) for y in (x, *more)], -1)
        for width in self.widths:
            x = dense(width)(x)
            x = ACTIVATIONS[self.activation](nn.LayerNorm()(x) if self.layer_norm else x)
        return (dense(self.outputs, self.gain)(x) if self.outputs else x).reshape(*lead, -1)


class Ensemble(nn.Module):
    """`count` networks like `member`, on the same inputs. Their outputs are stacked in front."""

    member: nn.Module
    count: int

    @nn.compact
    def __call__(self, *inputs: Array) -> Array:
        # Not `vmap`: a CPU runs separate products faster than a batch of them.
        return jnp.stack([self.member.copy(name=f"member_{i}")(*inputs) for i in range(self.count)])


class Policy(nn.Module):
    """`body`'s outputs as logits, or as the means of a Gaussian whose deviation is the same in every state."""

    body: nn.Module
    discrete: bool
    bounded: bool = False  # keeps the mean in [-1, 1], and the deviation from vanishing

    @nn.compact
    def __call__(self, *inputs: Array) -> Categorical | Gaussian:
        x = self.body(*inputs)
        if self.discrete:
            return Categorical(x)
        log_std = self.param("log_std", nn.initializers.zeros, x.shape[-1:])
        return Gaussian(jnp.tanh(x), jnp.clip(log_std, -5, 2)) if self.bounded else Gaussian(x, log_std)


class ActorCritic(nn.Module):
    """From `memory`, observations [T, E, ...] and `first` [T, E] to the next memory, the policy and values [T, E].

    The two share nothing, unless there is a `core` with memory. That reads the features of `encoder`.
    """

    actor: nn.Module
    critic: nn.Module
    encoder: nn.Module | None = None
    core: nn.Module | None = None

    def __call__(self, memory: Any, obs: Array, first: Array) -> tuple[Any, Categorical | Gaussian, Array]:
        if self.encoder and self.core:
            memory, obs = self.core(memory, self.encoder(obs), first)
        return memory, self.actor(obs), self.critic(obs)[..., 0]


class Scalar(nn.Module):
    """One trained number, from zero."""

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param("bias", nn.initializers.zeros, ())
