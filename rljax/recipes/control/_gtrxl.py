"""PPO with a gated Transformer-XL as its memory."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from rljax.control import Tree, within
from rljax.errors import require
from rljax.recipes.control._ppo import PPO


@dataclasses.dataclass(frozen=True, kw_only=True)
class GTrXL(PPO):
    """Parisotto et al. 2020, "Stabilizing Transformers for Reinforcement Learning", arXiv:1910.06764.

    The paper trains with V-MPO. Here each step attends to the `window` before it, within its episode, so that training
    sees what acting saw.

    Attributes:
      width: of the transformer.
      window: how many earlier steps each layer attends to.
    """

    width: int = within(64, 1)
    layers: int = within(2, 1)
    heads: int = within(4, 1)
    window: int = within(32, 1)

    def check(self, rollout: ConfigDict) -> None:
        super().check(rollout)
        require(self.width % (2 * self.heads) == 0, "recipe.agent.width must be a multiple of twice its heads.")

    def network(self) -> nn.Module:
        return self.around(GatedTransformer(self.heads), self.width)

    def first_memory(self, count: int) -> Tree:
        return {"inputs": jnp.zeros((count, self.layers, self.window, self.width)), "age": jnp.zeros(count, int)}


class GatedTransformer(nn.Module):
    """The core of `GTrXL`. Its memory has each layer's last "inputs", and their "age": how many are of this episode."""

    heads: int

    @nn.compact
    def __call__(self, memory: dict[str, Array], features: Array, first: Array) -> tuple[dict[str, Array], Array]:
        """The next memory and the outputs [T, E, W], from `features` [T, E, W] and `first` [T, E]."""
        stream = features.swapaxes(0, 1)
        _, layers, window, width = memory["inputs"].shape
        time = np.arange(len(first))
        episode_start = jax.lax.cummax(jnp.where(first.T, time, -memory["age"][:, None]), 1)
        age = time - episode_start
        distance = time[:, None] + window - np.arange(window + len(time))  # from each step back to each key
        visible = (distance >= 0) & (distance <= jnp.minimum(age, window)[..., None])
        layer_inputs = []
        for layer in range(layers):
            with_past = jnp.concatenate([jax.lax.stop_gradient(memory["inputs"][:, layer]), stream], 1)
            layer_inputs.append(with_past)
            attended = RelativeAttention(self.heads)(nn.LayerNorm()(with_past), distance.clip(0, window), visible)
            stream = Gate()(stream, nn.relu(attended))
            # Linen numbers layers as they are made, and stored runs have the outer one first.
            outer = nn.Dense(width)
            inner = nn.Dense(width)
            stream = Gate()(stream, nn.relu(outer(nn.relu(inner(nn.LayerNorm()(stream))))))
        inputs = jnp.stack(layer_inputs, 1)[:, :, -window:]
        return {"inputs": inputs, "age": jnp.minimum(age[:, -1] + 1, window)}, stream.swapaxes(0, 1)


class RelativeAttention(nn.Module):
    """Transformer-XL's attention, by content and by distance (Dai et al. 2019, arXiv:1901.02860)."""

    heads: int

    @nn.compact
    def __call__(self, inputs: Array, distance: np.ndarray, visible: Array) -> Array:
        """The last T of `inputs` [E, K, W] attend to those that are `visible` [E, T, K], at `distance` [T, K]."""
        width = inputs.shape[-1]
        head_size = width // self.heads
        shape = (self.heads, head_size)
        angles = np.arange(distance.max() + 1)[:, None] * 1e4 ** -np.linspace(0, 1, width // 2, endpoint=False)
        sinusoids = np.concatenate([np.sin(angles), np.cos(angles)], -1).astype(np.float32)
        queries = nn.DenseGeneral(shape, use_bias=False)(inputs[:, -len(distance) :])
        keys = nn.DenseGeneral(shape, use_bias=False)(inputs)
        values = nn.DenseGeneral(shape, use_bias=False)(inputs)
        distance_keys = nn.DenseGeneral(shape, use_bias=False)(sinusoids)
        content_bias = self.param("content_bias", nn.initializers.zeros, shape)
        position_bias = self.param("position_bias", nn.initializers.zeros, shape)
        by_content = jnp.einsum("ethd,ekhd->ehtk", queries + content_bias, keys)
        by_distance = jnp.einsum("ethd,tkhd->ehtk", queries + position_bias, distance_keys[distance])
        weights = jax.nn.softmax((by_content + by_distance) * head_size**-0.5, where=visible[:, None])
        return nn.DenseGeneral(width, (-2, -1))(jnp.einsum("ehtk,ekhd->ethd", weights, values))


class Gate(nn.Module):
    """A GRU's gate in place of `stream + branch`. It starts nearly shut, so that a layer starts near the identity."""

    @nn.compact
    def __call__(self, stream: Array, branch: Array) -> Array:
        width = stream.shape[-1]

        def mixed_with_branch(other: Array) -> Array:
            return nn.Dense(width, use_bias=False)(branch) + nn.Dense(width, use_bias=False)(other)

        reset = nn.sigmoid(mixed_with_branch(stream))
        update = nn.sigmoid(mixed_with_branch(stream) - self.param("bias", nn.initializers.constant(2.0), (width,)))
        return (1 - update) * stream + update * jnp.tanh(mixed_with_branch(reset * stream))
