"""Two small networks for denoising. Each is called as `network(x, time, condition)`, and gives the shape of `x`."""

import math

import einops
import jax
import jax.numpy as jnp
from flax import linen
from jax import Array

from rljax.errors import require

_TIME_FEATURES = 32
_LONGEST_PERIOD = 10_000
_HEAD_WIDTH = 32


def time_features(time: Array, width: int = _TIME_FEATURES) -> Array:
    """Sines and cosines [B, width] of a process's `network_time` [B]."""
    frequencies = jnp.exp(-math.log(_LONGEST_PERIOD) * jnp.arange(width // 2) / (width // 2))
    angles = time[:, None] * frequencies
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


class _Context(linen.Module):
    """One vector [B, width] of the time and the condition."""

    width: int
    labels: int

    @linen.compact
    def __call__(self, time: Array, condition: Array) -> Array:
        if jnp.issubdtype(condition.dtype, jnp.integer):
            embed = linen.Embed(self.labels + 1, self.width, embedding_init=linen.initializers.normal(1), name="labels")
            told = embed(condition)
        else:
            told = linen.Dense(self.width, name="condition")(condition)
        return jax.nn.silu(linen.Dense(self.width, name="time")(time_features(time)) + told)


class MLP(linen.Module):
    """Residual blocks on a sample's flattened numbers. It suits points, actions and very small pictures.

    Its condition is a label's number [B], from 1, with 0 for none; or else any features [B, F].

    Attributes:
      width: of each block.
      depth: the number of blocks.
      labels: how many there are.
    """

    width: int = 256
    depth: int = 3
    labels: int = 0

    @linen.compact
    def __call__(self, x: Array, time: Array, condition: Array) -> Array:
        context = _Context(self.width, self.labels, name="context")(time, condition)
        flat = jax.lax.collapse(x, 1)
        hidden = linen.Dense(self.width, name="input")(flat)
        for block in range(self.depth):
            inner = linen.Dense(self.width, name=f"up_{block}")(hidden + context)
            hidden += linen.Dense(self.width, name=f"down_{block}")(jax.nn.silu(inner)) / self.depth
        output = linen.Dense(flat.shape[-1], kernel_init=linen.initializers.normal(1e-3), name="output")(hidden)
        return output.reshape(x.shape)


class Transformer(linen.Module):
    """A diffusion transformer (Peebles and Xie 2023, arXiv:2212.09748), with learned positions.

    A picture [H, W, C] is cut into patches. A sequence [N, C], such as a chunk of actions, has a token for each item.
    Its condition is as for `MLP`.

    Attributes:
      width: of each token.
      depth: the number of blocks.
      labels: how many there are.
      patch: the side of a patch, in pixels.
    """

    width: int = 128
    depth: int = 4
    labels: int = 0
    patch: int = 2

    @linen.compact
    def __call__(self, x: Array, time: Array, condition: Array) -> Array:
        context = _Context(self.width, self.labels, name="context")(time, condition)[:, None]
        tokens = self._tokens(x)
        positions = self.param("positions", linen.initializers.normal(0.5), (tokens.shape[1], self.width))
        hidden = linen.Dense(self.width, name="input")(tokens) + positions
        for block in range(self.depth):
            hidden = _Block(name=f"block_{block}")(hidden, context)
        hidden, _ = _Modulation(name="last")(hidden, context)
        output = linen.Dense(tokens.shape[-1], kernel_init=linen.initializers.normal(1e-3), name="output")(hidden)
        if x.ndim < 4:
            return output.reshape(x.shape)
        rows = x.shape[1] // self.patch
        return einops.rearrange(output, "b (h w) (p q c) -> b (h p) (w q) c", h=rows, p=self.patch, q=self.patch)

    def _tokens(self, x: Array) -> Array:
        if x.ndim < 4:
            return x.reshape(*x.shape[:2], -1)
        require(
            x.ndim == 4 and not x.shape[1] % self.patch and not x.shape[2] % self.patch,
            f"Samples of the shape {x.shape[1:]} cannot be cut into patches of {self.patch} pixels.",
        )
        return einops.rearrange(x, "b (h p) (w q) c -> b (h w) (p q c)", p=self.patch, q=self.patch)


class _Modulation(linen.Module):
    """Layer norm whose scale and shift come from the context, and a gate that starts closed."""

    @linen.compact
    def __call__(self, hidden: Array, context: Array) -> tuple[Array, Array]:
        settings = linen.Dense(3 * hidden.shape[-1], kernel_init=linen.initializers.zeros, name="settings")(context)
        scale, shift, gate = jnp.split(settings, 3, -1)
        return linen.LayerNorm(use_bias=False, use_scale=False)(hidden) * (1 + scale) + shift, gate


class _Block(linen.Module):
    @linen.compact
    def __call__(self, hidden: Array, context: Array) -> Array:
        width = hidden.shape[-1]
        heads = 1 if width % _HEAD_WIDTH else width // _HEAD_WIDTH
        normed, gate = _Modulation(name="before_attention")(hidden, context)
        projected = linen.Dense(3 * width, name="qkv")(normed).reshape(*hidden.shape[:2], 3, heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(projected, axis=2))
        hidden += gate * linen.Dense(width, name="out")(attended.reshape(hidden.shape))
        normed, gate = _Modulation(name="before_mlp")(hidden, context)
        return hidden + gate * linen.Dense(width, name="down")(jax.nn.gelu(linen.Dense(4 * width, name="up")(normed)))
