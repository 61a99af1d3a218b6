"""The U-Net of diffusers, `UNet2DModel`, with its settings and the names of its layers."""

import math
from collections.abc import Callable

import einops
import jax
import jax.numpy as jnp
from flax import linen
from jax import Array

from rljax.errors import require, unknown

_LONGEST_PERIOD = 10_000
_ACTIVATIONS = {"silu": jax.nn.silu, "swish": jax.nn.silu, "mish": jax.nn.mish, "relu": jax.nn.relu}
_CHOICES = {
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D"),
    "downsample_type": ("conv", "resnet"),
    "upsample_type": ("conv", "resnet"),
    "resnet_time_scale_shift": ("default", "scale_shift"),
    "act_fn": tuple(_ACTIVATIONS),
}


class UNet(linen.Module):
    """A U-Net for pictures [B, H, W, C] (Ho et al. 2020, arXiv:2006.11239). The defaults make a small one.

    All fields but `labels` are those of diffusers' `UNet2DModel`, with 0 where that has None. There is no dropout,
    since the sampler and the trainer must compute the same outputs.

    Attributes:
      block_out_channels: the width of each block. Each but the last halves the picture.
      layers_per_block: residual layers in each block on the way down. On the way up there is one more.
      labels: how many there are. Label k is diffusers' class k - 1, and one more class after those stands for none.
      down_block_types: "DownBlock2D" or "AttnDownBlock2D" for each block. By default, none has attention.
      up_block_types: "UpBlock2D" or "AttnUpBlock2D" for each, from the smallest picture up.
      add_attention: whether the middle block has attention.
      attention_head_dim: the width of a head; 0 for a single head.
      norm_num_groups: of each group norm.
      attn_norm_num_groups: of the norm before the middle block's attention. With 0, that norm is like the others, or
        is left out under "scale_shift".
      norm_eps: is added to a group's variance.
      act_fn: "silu", "swish", "mish" or "relu".
      resnet_time_scale_shift: "default" adds the time to a layer's features, and "scale_shift" also scales them.
      time_embedding_dim: 0 for four times the first block's width.
      flip_sin_to_cos: whether the time's cosines come before its sines.
      freq_shift: 1 makes the lowest of the time's frequencies exactly 1 / 10,000, and 0 a little higher.
      center_input_sample: whether the input x becomes 2 x - 1.
      downsample_padding: 1 pads all sides before halving, and 0 only the bottom and the right.
      downsample_type: how a block with attention halves the picture: "conv" or "resnet".
      upsample_type: how such a block doubles it.
      mid_block_scale_factor: divides the output of each of the middle block's layers.
    """

    block_out_channels: tuple[int, ...] = (32, 64, 64)
    layers_per_block: int = 1
    labels: int = 0
    down_block_types: tuple[str, ...] = ()
    up_block_types: tuple[str, ...] = ()
    add_attention: bool = True
    attention_head_dim: int = 0
    norm_num_groups: int = 8
    attn_norm_num_groups: int = 0
    norm_eps: float = 1e-5
    act_fn: str = "silu"
    resnet_time_scale_shift: str = "default"
    time_embedding_dim: int = 0
    flip_sin_to_cos: bool = True
    freq_shift: float = 0
    center_input_sample: bool = False
    downsample_padding: int = 1
    downsample_type: str = "conv"
    upsample_type: str = "conv"
    mid_block_scale_factor: float = 1

    @property
    def down_blocks(self) -> tuple[str, ...]:
        """Internal: `down_block_types`, with its default written out."""
        return self.down_block_types or ("DownBlock2D",) * len(self.block_out_channels)

    @property
    def up_blocks(self) -> tuple[str, ...]:
        """Internal: `up_block_types`, with its default written out."""
        return self.up_block_types or ("UpBlock2D",) * len(self.block_out_channels)

    @linen.compact
    def __call__(self, x: Array, time: Array, label: Array) -> Array:
        _check_settings(self)
        _check_shape(self, x.shape[1:])
        widths = self.block_out_channels
        context = _ACTIVATIONS[self.act_fn](_context(self, time, label))
        if self.center_input_sample:
            x = 2 * x - 1
        hidden = _convolution(widths[0], "conv_in")(x)
        skips = [hidden]

        for block, (kind, width) in enumerate(zip(self.down_blocks, widths, strict=True)):
            name = f"down_blocks.{block}"
            attends = kind == "AttnDownBlock2D"
            for layer in range(self.layers_per_block):
                hidden = _residual(self, f"{name}/resnets.{layer}", hidden, context, width)
                if attends:
                    hidden = _attention(self, f"{name}/attentions.{layer}", hidden, self.norm_num_groups)
                skips.append(hidden)
            if block < len(widths) - 1:
                hidden = _halved(self, f"{name}/downsamplers.0", hidden, context, attends)
                skips.append(hidden)

        hidden = _middle(self, hidden, context)

        for block, (kind, width) in enumerate(zip(self.up_blocks, reversed(widths), strict=True)):
            name = f"up_blocks.{block}"
            attends = kind == "AttnUpBlock2D"
            for layer in range(self.layers_per_block + 1):
                joined = jnp.concatenate([hidden, skips.pop()], -1)
                hidden = _residual(self, f"{name}/resnets.{layer}", joined, context, width)
                if attends:
                    hidden = _attention(self, f"{name}/attentions.{layer}", hidden, self.norm_num_groups)
            if block < len(widths) - 1:
                hidden = _doubled(self, f"{name}/upsamplers.0", hidden, context, attends)

        hidden = jax.nn.silu(_norm(self, "conv_norm_out", self.norm_num_groups)(hidden))
        small = linen.initializers.normal(1e-3)
        return linen.Conv(x.shape[-1], (3, 3), padding=1, kernel_init=small, name="conv_out")(hidden)


def _check_settings(net: UNet) -> None:
    for field, choices in _CHOICES.items():
        setting = getattr(net, field)
        for value in setting if isinstance(setting, tuple) else [setting]:
            if value not in choices:
                raise unknown(f"U-Net {field}", str(value), choices)
    widths = net.block_out_channels
    require(
        isinstance(widths, tuple) and widths and min(widths) >= 1,
        f"A U-Net's block_out_channels must be a tuple of widths, such as (32, 64), not {widths!r}.",
    )
    require(
        len(net.down_blocks) == len(net.up_blocks) == len(widths),
        f"A U-Net's down_block_types and up_block_types need an entry for each of its block_out_channels, {widths}.",
    )
    require(net.layers_per_block >= 1, f"A U-Net's layers_per_block must be 1 or more, not {net.layers_per_block}.")
    require(
        net.norm_num_groups >= 1 and not any(width % net.norm_num_groups for width in widths),
        f"A U-Net's block_out_channels, {widths}, must be multiples of its norm_num_groups, {net.norm_num_groups}.",
    )
    require(net.downsample_padding in (0, 1), f"downsample_padding must be 0 or 1, not {net.downsample_padding}.")


def _check_shape(net: UNet, shape: tuple[int, ...]) -> None:
    require(len(shape) == 3, f"A U-Net's samples must be pictures [H, W, C], not of the shape {shape}.")
    blocks = len(net.block_out_channels)
    factor = 2 ** (blocks - 1)
    require(
        not shape[0] % factor and not shape[1] % factor,
        f"A U-Net of {blocks} blocks needs pictures whose sides are multiples of {factor}, not {shape[1]}x{shape[0]}.",
    )


# These functions add layers to the U-Net that calls them. A name is diffusers', with "/" between a module and its part.


def _context(net: UNet, time: Array, label: Array) -> Array:
    """One vector [B, width] of the time and the label."""
    features = net.block_out_channels[0]
    half = features // 2
    angles = time[:, None] * jnp.exp(-math.log(_LONGEST_PERIOD) * jnp.arange(half) / (half - net.freq_shift))
    waves = [jnp.cos(angles), jnp.sin(angles)] if net.flip_sin_to_cos else [jnp.sin(angles), jnp.cos(angles)]
    hidden = jnp.pad(jnp.concatenate(waves, -1), ((0, 0), (0, features % 2)))
    width = net.time_embedding_dim or 4 * features
    hidden = jax.nn.silu(linen.Dense(width, name="time_embedding/linear_1")(hidden))
    hidden = linen.Dense(width, name="time_embedding/linear_2")(hidden)
    if not net.labels:
        return hidden
    classes = linen.Embed(net.labels + 1, width, embedding_init=linen.initializers.normal(1), name="class_embedding")
    return hidden + classes(jnp.where(label > 0, label - 1, net.labels))


def _middle(net: UNet, x: Array, context: Array) -> Array:
    width = x.shape[-1]
    x = _residual(net, "mid_block/resnets.0", x, context, width) / net.mid_block_scale_factor
    if net.add_attention:
        usual_groups = net.norm_num_groups if net.resnet_time_scale_shift == "default" else 0
        groups = net.attn_norm_num_groups or usual_groups
        x = _attention(net, "mid_block/attentions.0", x, groups) / net.mid_block_scale_factor
    return _residual(net, "mid_block/resnets.1", x, context, width) / net.mid_block_scale_factor


def _residual(
    net: UNet, name: str, x: Array, context: Array, width: int, resize: Callable[[Array], Array] | None = None
) -> Array:
    activation = _ACTIVATIONS[net.act_fn]
    hidden = activation(_norm(net, f"{name}/norm1", net.norm_num_groups)(x))
    if resize:
        x = resize(x)
        hidden = resize(hidden)
    hidden = _convolution(width, f"{name}/conv1")(hidden)
    norm = _norm(net, f"{name}/norm2", net.norm_num_groups)
    scales = net.resnet_time_scale_shift == "scale_shift"
    told = linen.Dense(2 * width if scales else width, name=f"{name}/time_emb_proj")(context)[:, None, None]
    if scales:
        scale, shift = jnp.split(told, 2, -1)
        hidden = norm(hidden) * (1 + scale) + shift
    else:
        hidden = norm(hidden + told)
    if x.shape[-1] != width:
        x = linen.Conv(width, (1, 1), name=f"{name}/conv_shortcut")(x)
    return x + _convolution(width, f"{name}/conv2")(activation(hidden))


def _attention(net: UNet, name: str, x: Array, groups: int) -> Array:
    """Self-attention among all pixels, added to `x`. With 0 `groups`, no norm comes before it."""
    width = x.shape[-1]
    head_width = net.attention_head_dim or width
    heads = width // head_width
    require(heads >= 1, f"A U-Net's attention_head_dim, {head_width}, must be from 0 to its block's width, {width}.")
    pixels = jax.lax.collapse(_norm(net, f"{name}/group_norm", groups)(x) if groups else x, 1, 3)
    projected = [linen.Dense(heads * head_width, name=f"{name}/to_{part}")(pixels) for part in "qkv"]
    attended = jax.nn.dot_product_attention(*(each.reshape(*each.shape[:2], heads, head_width) for each in projected))
    return x + linen.Dense(width, name=f"{name}/to_out.0")(jax.lax.collapse(attended, 2)).reshape(x.shape)


def _halved(net: UNet, name: str, x: Array, context: Array, attends: bool) -> Array:
    if attends and net.downsample_type == "resnet":
        return _residual(net, name, x, context, x.shape[-1], _averaged)
    padding = [(net.downsample_padding, 1)] * 2
    return linen.Conv(x.shape[-1], (3, 3), strides=2, padding=padding, name=f"{name}/conv")(x)


def _doubled(net: UNet, name: str, x: Array, context: Array, attends: bool) -> Array:
    if attends and net.upsample_type == "resnet":
        return _residual(net, name, x, context, x.shape[-1], _repeated)
    return _convolution(x.shape[-1], f"{name}/conv")(_repeated(x))


def _averaged(x: Array) -> Array:
    return einops.reduce(x, "b (h 2) (w 2) c -> b h w c", "mean")


def _repeated(x: Array) -> Array:
    return einops.repeat(x, "b h w c -> b (h 2) (w 2) c")


def _convolution(width: int, name: str) -> linen.Conv:
    return linen.Conv(width, (3, 3), padding=1, name=name)


def _norm(net: UNet, name: str, groups: int) -> linen.GroupNorm:
    # The fast variance loses digits where a group's mean is large.
    return linen.GroupNorm(groups, epsilon=net.norm_eps, use_fast_variance=False, name=name)
