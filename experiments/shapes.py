"""Teaches SmolVLM-256M-Instruct to count the shapes in an image of 256 pixels. docs/vision.md has the figures.

To see that it counts from the image, evaluate it with `--config.data.source.shuffled=True`, which gives each held-out
question another question's image.
"""

import math
import random
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import PIL.Image
import PIL.ImageDraw
from ml_collections import ConfigDict

import rljax

COLOURS = {"red": (220, 40, 40), "green": (40, 160, 70), "blue": (40, 90, 220), "yellow": (240, 190, 20)}
KINDS = ("circle", "square", "triangle")
QUESTION = "How many shapes are there? Answer with a number."
_SMOOTHING = 4  # an image is drawn so many times larger, and then shrunk
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBER = re.compile(rf"[0-9]+|\b(?:{'|'.join(_NUMBER_WORDS)})\b")


class Shape(NamedTuple):
    """Places and sizes are shares of the image's side."""

    kind: str
    colour: str
    x: float
    y: float
    radius: float


def scatter(rng: random.Random, count: int, radii: tuple[float, float] = (0.06, 0.11)) -> list[Shape]:
    """So many random shapes that do not touch."""
    while True:
        shapes: list[Shape] = []
        for _ in range(20 * count):
            radius = rng.uniform(*radii)
            x, y = (rng.uniform(radius, 1 - radius) for _ in range(2))
            if all(math.hypot(x - other.x, y - other.y) > 1.3 * (radius + other.radius) for other in shapes):
                shapes.append(Shape(rng.choice(KINDS), rng.choice(list(COLOURS)), x, y, radius))
            if len(shapes) == count:
                return shapes


def draw(shapes: Sequence[Shape], size: int) -> PIL.Image.Image:
    side = size * _SMOOTHING
    picture = PIL.Image.new("RGB", (side, side), "white")
    pen = PIL.ImageDraw.Draw(picture)
    for shape in shapes:
        circle = (shape.x * side, shape.y * side, shape.radius * side)
        if shape.kind == "circle":
            pen.circle(circle[:2], circle[2], fill=COLOURS[shape.colour])
        else:
            pen.regular_polygon(circle, 4 if shape.kind == "square" else 3, fill=COLOURS[shape.colour])
    return picture.reduce(_SMOOTHING)


def pictures(
    split: str,
    *,
    most: int = 6,
    train: int = 384,
    held_out: int = 192,
    size: int = 256,
    seed: int = 0,
    shuffled: bool = False,
) -> list[dict[str, Any]]:
    """Images of 1 to `most` shapes, with each count equally often. The two splits are drawn from different seeds."""
    rng = random.Random(f"{split} {seed}")
    counts = [1 + index % most for index in range(held_out if split == "test" else train)]
    drawn = [draw(scatter(rng, count), size) for count in counts]
    if shuffled:
        rng.shuffle(drawn)
    return [
        {"prompt": [{"role": "user", "content": QUESTION}], "image": picture, "answer": count, "solution": str(count)}
        for picture, count in zip(drawn, counts, strict=True)
    ]


def numbers_in(text: str) -> list[int]:
    """The whole numbers of a text, whether in digits or in words."""
    found = _NUMBER.findall(text.lower())
    return [int(number) if number.isdigit() else _NUMBER_WORDS.index(number) for number in found]


def right_count(completions: list[Any], answer: list[int], finished: list[bool], **_: Any) -> list[float]:
    """1 for a reply that stops by itself and whose only number is the count."""
    return [
        float(stopped and numbers_in(rljax.rewards.answer_text(completion)) == [count])
        for completion, count, stopped in zip(completions, answer, finished, strict=True)
    ]


def get_config(variant: str = "") -> ConfigDict:
    return rljax.text_config(
        variant,
        source=pictures,
        smoke_source=rljax.config.bind(pictures, train=12, held_out=6, size=32),
        rewards={"right_count": right_count},
        settings={
            "model.name": "HuggingFaceTB/SmolVLM-256M-Instruct",
            "model.image_size": 256,
            "steps": 64,
            "rollout.prompts": 12,
            "rollout.group_size": 8,
            "rollout.max_new_tokens": 5,
            "optimizer.learning_rate": 1e-5,
            "optimizer.schedule": "linear",
            "eval.temperature": 0.0,
            "checkpoint.every": 32,
            "log.show_every": 16,
        },
    )


if __name__ == "__main__":
    rljax.run_experiment(get_config)
