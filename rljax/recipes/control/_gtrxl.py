"""PPO with a gated Transformer-XL as its memory."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax.control.agent import within
from rljax.errors import require
from rljax.recipes.control._ppo import PPO


@dataclasses.dataclass(frozen=True, kw_only=True)
class GTrXL(PPO):
    """Parisotto et al. 2020, "Stabilizing Transformers for Reinforcement Learning", arXiv:1910.06764.

    The paper trains with V-MPO. Here each step attends to the `window` before it, within its episode, so that training
    sees what acting saw.
    """

    width: int = within(64, 1)
    layers: int = within(2, 1)
    heads: int = within(4, 1)
    window: int = within(32, 1)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        require(self.width % (2 * self.heads) == 0, "recipe.agent.width must be a multiple of twice its heads.")

    def network(self) -> nn.Module:
        return self.around(Layers(self.heads), self.width)

    def first_memory(self, count: int) -> Any:
        return {"inputs": jnp.zeros((count, self.layers, self.window, self.width)), "age": jnp.zeros(count, int)}


class Layers(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, memory: dict[str, Array], x: Array, first: Array) -> tuple[dict[str, Array], Array]:
        """For `x` [T, E, W]. The memory has each layer's last inputs, and how many of them are of this episode."""
        x = x.swapaxes(0, 1)
        (_, layers, window, width) = memory["inputs"].shape
        time = np.arange(len(first))
        age = time - jax.lax.cummax(jnp.where(first.T, time, -memory["age"][:, None]), 1)
        distance = time[:, None] + window - np.arange(window + len(time))
        visible = (distance >= 0) & (distance <= jnp.minimum(age, window)[..., None])
        kept = []
        for layer in range(layers):
            kept.append(jnp.concatenate([jax.lax.stop_gradient(memory["inputs"][:, layer]), x], 1))
            attended = RelativeAttention(self.heads)(nn.LayerNorm()(kept[-1]), distance.clip(0, window), visible)
            x = Gate()(x, nn.relu(attended))
            x = Gate()(x, nn.relu(nn.Dense(width)(nn.relu(nn.Dense(width)(nn.LayerNorm()(x))))))
        inputs = jnp.stack(kept, 1)[:, :, -window:]
        return {"inputs": inputs, "age": jnp.minimum(age[:, -1] + 1, window)}, x.swapaxes(0, 1)


class RelativeAttention(nn.Module):
    """Dai et al. 2019, arXiv:1901.02860. The last T of `x` [E, K, W] attend to all, at `distance` [T, K]."""

    heads: int

    @nn.compact
    def __call__(self, x: Array, distance: np.ndarray, visible: Array) -> Array:
        width = x.shape[-1]
        shape = (self.heads, x.shape[-1] // self.heads)
        angles = np.arange(distance.max() + 1)[:, None] * 1e4 ** -np.linspace(0, 1, width // 2, endpoint=False)
        waves = np.concatenate([np.sin(angles), np.cos(angles)], -1).astype(np.float32)
        q, k, v, r = (nn.DenseGeneral(shape, use_bias=False)(y) for y in (x[:, -len(distance) :], x, x, waves))
        u, w = (self.param(name, nn.initializers.zeros, shape) for name in ("content_bias", "position_bias"))
        scores = jnp.einsum("ethd,ekhd->ehtk", q + u, k) + jnp.einsum("ethd,tkhd->ehtk", q + w, r[distance])
        weights = jax.nn.softmax(scores * shape[1] ** -0.5, where=visible[:, None])
        return nn.DenseGeneral(width, (-2, -1))(jnp.einsum("ehtk,ekhd->ethd", weights, v))


class Gate(nn.Module):
    """A GRU's gate in place of `x + y`. It starts nearly shut, so that a layer starts near the identity."""

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        def mixed(x: Array) -> Array:
            return nn.Dense(x.shape[-1], use_bias=False)(y) + nn.Dense(x.shape[-1], use_bias=False)(x)

        reset = nn.sigmoid(mixed(x))
        update = nn.sigmoid(mixed(x) - self.param("bias", nn.initializers.constant(2.0), x.shape[-1:]))
        return (1 - update) * x + update * jnp.tanh(mixed(reset * x))
