"""Telling images, whose bytes are divided by 255, from other observations that happen to be bytes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from rljax.extras import library

# MNIST's side. Bounds alone cannot decide: MiniGrid declares 0 to 255 for its grids of small codes, up to 25 by 25.
_SMALLEST_SIDE = 28


@dataclasses.dataclass(frozen=True)
class Pixels:
    """Which numbers of an observation are divided by 255.

    Attributes:
      divides_bytes: all of them, if the observation is uint8.
      image_parts: the start and the stop of each image within a flattened observation.
    """

    divides_bytes: bool = False
    image_parts: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, space: Any) -> "Pixels":
        if type(space).__name__ == "Box":
            return cls(divides_bytes=_is_image(space))
        return cls(image_parts=tuple(_image_parts(space, 0)))

    def scaled(self, obs: Any) -> Any:
        """As float32. It works on NumPy and JAX arrays."""
        divided = self.divides_bytes and obs.dtype == np.uint8
        obs = obs.astype(np.float32)
        if divided:
            return obs / 255
        if not self.image_parts:
            return obs
        divisors = np.ones(obs.shape[-1], np.float32)
        for start, stop in self.image_parts:
            divisors[start:stop] = 255
        return obs / divisors


def holds_whole_bytes(space: Any) -> bool:
    """Whether it is a box of uint8 whose numbers may reach 255."""
    return hasattr(space, "high") and space.dtype == np.uint8 and bool(np.max(space.high) == 255)


def _is_image(space: Any) -> bool:
    return holds_whole_bytes(space) and sum(side >= _SMALLEST_SIDE for side in space.shape) >= 2


def _image_parts(space: Any, start: int) -> Iterator[tuple[int, int]]:
    """In the order of `gymnasium.spaces.flatten`."""
    spaces = library("gymnasium").spaces
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _image_parts(part, start)
            start += int(spaces.flatdim(part))
    elif _is_image(space):
        yield start, start + int(spaces.flatdim(space))
