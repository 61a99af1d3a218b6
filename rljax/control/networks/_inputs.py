"""The input layer, which turns an observation of any structure into one vector of features."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rljax.control.networks._layers import dense
from rljax.control.specs import ArraySpec
from rljax.types import Tree

# Each layer's filters, size and stride. The first are those of Mnih et al. 2015, which leave nothing of a small image.
_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALLEST_SIDE = 36
_SMALL_CONVOLUTIONS = ((32, 4, 2), (64, 4, 2), (64, 3, 1))


@dataclasses.dataclass(frozen=True)
class InputLayer:
    """From observations [...], and any further vectors [..., N] such as a critic's actions, to features [..., F].

    Each image goes through convolutions of its own. Every other array is flattened, and all are concatenated.

    Attributes:
      arrays: of one observation, as in `Spec.arrays`.
    """

    arrays: tuple[ArraySpec, ...]

    def __call__(self, obs: Tree, *vectors: Array) -> Array:
        features = []
        for spec, array in zip(self.arrays, jax.tree.leaves(obs), strict=True):
            batch_shape = array.shape[: array.ndim - len(spec.shape)]
            rows = array.reshape(-1, *spec.shape)
            if spec.image_axes:
                rows = _convolved(rows, spec.image_axes)
            features.append(rows.reshape(*batch_shape, -1))
        features += [vector.reshape(*batch_shape, -1) for vector in vectors]
        return jnp.concatenate(features, -1)


def _convolved(images: Array, image_axes: tuple[int, int]) -> Array:
    """The last feature maps of N images. Colours and stacked frames alike become channels."""
    images = jnp.moveaxis(images, image_axes, (1, 2))
    maps = images.reshape(*images.shape[:3], -1)
    layers = _CONVOLUTIONS if min(maps.shape[1:3]) >= _SMALLEST_SIDE else _SMALL_CONVOLUTIONS
    for filters, size, stride in layers:
        maps = nn.relu(dense(filters)(patches(maps, size, stride)))
    return maps


def patches(images: Array, size: int, stride: int) -> Array:
    """The windows [N, rows, columns, size * size * C] that a convolution reads in [N, H, W, C].

    A dense layer on them is that convolution. XLA's own, mapped over several seeds, is very slow on a CPU.
    `stride` must divide `size`.
    """
    count = len(images)
    rows = images.shape[1] // stride
    columns = images.shape[2] // stride
    span = size // stride
    blocks = images[:, : rows * stride, : columns * stride].reshape(count, rows, stride, columns, -1)
    blocks = blocks.swapaxes(2, 3).reshape(count, rows, columns, -1)
    shifted = [blocks[:, i : rows - span + 1 + i, j : columns - span + 1 + j] for i, j in np.ndindex(span, span)]
    return jnp.concatenate(shifted, -1)
