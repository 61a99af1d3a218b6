"""Dividing the bytes of images by 255, and leaving alone other observations that happen to be bytes."""

import dataclasses

import jax
import numpy as np

from rljax.types import Tree


@dataclasses.dataclass(frozen=True)
class Pixels:
    """Which numbers of an observation are divided by 255.

    Attributes:
      divides_bytes: every array that is uint8.
      image_arrays: these arrays of a Dict or Tuple, by their places in `jax.tree.leaves`.
      image_parts: the start and the stop of each image within a flattened observation.
    """

    divides_bytes: bool = False
    image_arrays: tuple[int, ...] = ()
    image_parts: tuple[tuple[int, int], ...] = ()

    def scaled(self, obs: Tree) -> Tree:
        """The observations as float32. It works on NumPy and JAX arrays."""
        arrays, structure = jax.tree.flatten(obs)
        return jax.tree.unflatten(structure, [self._scaled(array, place) for place, array in enumerate(arrays)])

    def _scaled(self, array: jax.Array, place: int) -> jax.Array:
        floats = array.astype(np.float32)
        if place in self.image_arrays or (self.divides_bytes and array.dtype == np.uint8):
            return floats / 255
        if not self.image_parts:
            return floats
        divisors = np.ones(array.shape[-1], np.float32)
        for start, stop in self.image_parts:
            divisors[start:stop] = 255
        return floats / divisors
