"""DRAGON: Distributional Rewards Optimize Diffusion Generative Models, arXiv:2504.15217."""

import functools
from collections.abc import Sequence

import numpy as np

from rljax.claims import Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments import digits
from rljax.experiments.papers.tasks import drawing
from rljax.rewards import frechet_closeness, weighted

_WANTED = (0, 1, 4)


def exemplars() -> list[Row]:
    return [dict(image=picture) for picture, label in zip(*digits.digits("train"), strict=True) if label in _WANTED]


@functools.cache
def _flat_exemplars() -> np.ndarray:
    return np.array([row["image"].ravel() for row in exemplars()])


def nearest_exemplar(samples: Sequence[np.ndarray]) -> list[float]:
    """Minus each sample's squared distance to the exemplar that is nearest to it."""
    flat = np.clip(samples, -1, 1).reshape(len(samples), 1, -1)
    return (-np.square(flat - _flat_exemplars()).sum(-1).min(1)).tolist()


def any_digit(split: str) -> list[Row]:
    return [{"prompt": ""}]


_SETTINGS = {"steps": 100, "rollout.prompts": 24, "eval.tasks": 32, "eval.reward": "set"}
_SETTINGS |= {"recipe.losses.policy.beta": 50.0, "recipe.collect.noisings": 4, "optimizer.learning_rate": 1e-3}
_OF_THE_SET = {"set": weighted(frechet_closeness, examples=exemplars)}
_OF_EACH_SAMPLE = {"set": weighted(frechet_closeness, 0.0, examples=exemplars), "each": nearest_exemplar}

CLAIM = Claim(
    paper="DRAGON",
    statement=(
        "A reward for whole sets of samples brings their distribution closer to a set of exemplars than a reward for "
        "each sample does."
    ),
    task="`drawing`, with an unconditional diffusion model. The exemplars are the digits 0, 1 and 4.",
    arms=[
        drawing.arm("by set", drawing.config("dragon", _SETTINGS, any_digit, _OF_THE_SET), "diffusion"),
        drawing.arm("by sample", drawing.config("dragon", _SETTINGS, any_digit, _OF_EACH_SAMPLE), "diffusion"),
    ],
    figure="Minus the squared Frechet distance of 256 fresh samples to the exemplars, in pixels",
    rule=Beats(0.5),
    methods=["dragon"],
    shows=["start/score", "eval/spread"],
)
