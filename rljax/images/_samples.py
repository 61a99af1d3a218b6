"""Between a denoiser's samples, whose numbers run from -1 to 1, and images."""

from collections.abc import Sequence

import numpy as np
import PIL.Image
import PIL.ImageOps

from rljax.images._files import of_pixels
from rljax.images._tags import as_text

_SMALLEST_TILE = 64  # pixels. Smaller images are enlarged in a grid.
_GAP = 2
_BACKGROUND = (128, 128, 128)


def is_picture(shape: Sequence[int]) -> bool:
    """Whether samples of this shape are images: [H, W, 1] or [H, W, 3]."""
    return len(shape) == 3 and shape[-1] in (1, 3)


def of_sample(sample: np.ndarray) -> PIL.Image.Image:
    """The image of a sample [H, W, 1] or [H, W, 3]. Numbers beyond -1 and 1 are cut off."""
    return of_samples(np.asarray(sample)[None])[0]


def of_samples(samples: np.ndarray) -> list[PIL.Image.Image]:
    """Internal: `of_sample` for each of [N, H, W, C]."""
    pixels = np.round(127.5 * (np.clip(np.nan_to_num(samples), -1, 1) + 1)).astype(np.uint8)
    return list(map(PIL.Image.fromarray, pixels[..., 0] if pixels.shape[-1] == 1 else pixels))


def passing_tag(picture: PIL.Image.Image) -> str:
    """Internal: `as_text` of an image from `of_samples`, which needs no checks, and is soon forgotten."""
    return as_text(of_pixels(picture.convert("RGB")), lasting=False)


def fitted(picture: PIL.Image.Image, shape: Sequence[int]) -> np.ndarray:
    """Internal: an image's bytes in a sample's `shape`: cropped about its centre, and scaled."""
    height, width, channels = shape
    picture = picture.convert("L" if channels == 1 else "RGB")
    return np.asarray(PIL.ImageOps.fit(picture, (width, height))).reshape(shape)


def grid(samples: np.ndarray) -> PIL.Image.Image:
    """One image of samples [rows, columns, H, W, C]. Small ones are enlarged, without smoothing."""
    rows, columns, height, width, _ = samples.shape
    scale = max(_SMALLEST_TILE // max(height, width), 1)
    across = scale * width + _GAP
    down = scale * height + _GAP
    sheet = PIL.Image.new("RGB", (columns * across + _GAP, rows * down + _GAP), _BACKGROUND)
    for row, column in np.ndindex(rows, columns):
        tile = PIL.ImageOps.scale(of_sample(samples[row, column]), scale, PIL.Image.Resampling.NEAREST)
        sheet.paste(tile, (_GAP + column * across, _GAP + row * down))
    return sheet
