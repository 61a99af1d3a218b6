"""SePPO: Semi-Policy Preference Optimization for Diffusion Alignment, arXiv:2410.05255."""

import functools
from collections.abc import Sequence

import numpy as np

from rljax.claims import Arm, Beats, Claim
from rljax.data.json_rows import Row
from rljax.experiments import digits
from rljax.experiments.papers.tasks import drawing
from rljax.experiments.papers.tasks.small import Settings


@functools.cache
def _usual_ink() -> np.ndarray:
    pictures, labels = digits.digits("train")
    return np.array([np.median(pictures[labels == digit].mean((1, 2, 3))) for digit in range(10)])


def thick_digits(split: str) -> list[Row]:
    """The half of each digit's pictures that have the most ink, with their true labels."""
    pairs = zip(*digits.digits(split), strict=True)
    return [dict(prompt=label, image=picture) for picture, label in pairs if picture.mean() > _usual_ink()[label]]


def right_and_thick(prompts: Sequence[str], samples: Sequence[np.ndarray]) -> list[bool]:
    is_thick = np.clip(samples, -1, 1).mean((1, 2, 3)) > _usual_ink()[list(map(int, prompts))]
    return (is_thick & digits.right_digit(prompts, samples)).tolist()


_REWARDS = {"judge": right_and_thick}
_SETTINGS: Settings = {"steps": 210, "rollout.prompts": 64, "optimizer.learning_rate": 3e-3}
_SEPPO: Settings = {"recipe.losses.policy.beta": 10.0, "recipe.collect.round_steps": 30}


def arm(name: str, method: str, changes: Settings) -> Arm:
    settings = _SETTINGS | (_SEPPO if method == "seppo" else {}) | changes
    return drawing.arm(name, drawing.config(method, settings, thick_digits, _REWARDS), "diffusion")


CLAIM = Claim(
    paper="SePPO",
    statement=(
        "Contrasting preferred images with an earlier checkpoint's samples beats fine-tuning on the preferred images."
    ),
    task=(
        "`drawing`, with a diffusion model, where digits with thick strokes are preferred. There are seven rounds, as "
        "in the paper."
    ),
    arms=[arm("seppo", "seppo", {}), arm("sft", "sft", {})],
    figure="Fraction of samples that show the digit asked for, with more ink than that digit's median",
    rule=Beats(0.05),
    methods=["seppo"],
    versions=5,
    shows=["start/score", "eval/spread"],
    note=(
        "Both arms learn the preferred digits well, and fine-tuning does so sooner. Once the policy's samples look "
        "like the preferred set, the contrast has nothing left to push away."
    ),
)
