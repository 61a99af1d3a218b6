"""Images, which go wherever text goes.

`as_text` turns an image into a short string, its *tag*, which can be put into any message. The tag holds a digest of
the image, so two texts are equal only if their images are. When a text is tokenised, the image takes the place of its
tag, as a run of negative token ids that hold the same digest. So every cache that is keyed by text or by tokens is
keyed by the images too.
"""

from rljax.images._album import forget_unused, has_passing, passing_over, restore, stored
from rljax.images._files import MAX_BYTES, Image, Source, image_of, is_pixels, of_bytes
from rljax.images._parts import is_image_part, is_text_part, text_of_parts, written_image
from rljax.images._samples import fitted, grid, is_picture, of_sample, of_samples, passing_tag
from rljax.images._showing import readable
from rljax.images._tags import (
    as_text,
    cut_before_image,
    in_text,
    in_tokens,
    split,
    token_ids,
    with_names,
    within,
    without_images,
)

__all__ = [
    "MAX_BYTES", "Image", "Source", "as_text", "cut_before_image", "fitted", "forget_unused", "grid", "has_passing",
    "image_of", "in_text", "in_tokens", "is_image_part", "is_picture", "is_pixels", "is_text_part", "of_bytes",
    "of_sample", "of_samples", "passing_over", "passing_tag", "readable", "restore", "split", "stored", "text_of_parts",
    "token_ids", "with_names", "within", "without_images", "written_image",
]  # fmt: skip
