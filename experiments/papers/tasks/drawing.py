"""`drawing`: a small denoiser of 8x8 digits, which has learnt from careless labels, and so often draws the wrong one.

It is the experiment `digits` with a network a fifth of the size. One classifier gives the reward, and another judges.
"""

import functools
from collections.abc import Mapping

from ml_collections import ConfigDict

import rljax
from rljax.claims import Arm
from rljax.data.json_rows import Row
from rljax.experiments import digits
from rljax.experiments.papers.tasks.small import Settings
from rljax.recipes.text_defaults import Function

RIGHT_DIGIT = "Fraction of samples in which the judge sees the requested digit"

_CLIPS = (".low", ".high", ".clip")
_SETTINGS: Settings = {
    "model.shape": (8, 8, 1),
    "model.args.width": 128,
    "model.args.depth": 2,
    "optimizer.learning_rate": 2e-3,
    "optimizer.schedule": "linear",
    "rollout.prompts": 20,
    "eval.tasks": 100,
    "eval.reward": "judge",
    "checkpoint.best": False,
    "log.samples": 0,
}
_START: Settings = {
    "steps": 3000,
    "rollout.prompts": 256,
    "optimizer.learning_rate": 5e-3,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": 50,
}


def each_digit(split: str) -> list[Row]:
    return [{"prompt": digit} for digit in range(10)]


def config(
    method: str,
    settings: Settings,
    source: Function = each_digit,
    rewards: Mapping[str, Function] | None = None,
) -> ConfigDict:
    """A method's config, with the clip that `digits` gives it."""
    clips = {key: value for key, value in digits.METHOD_SETTINGS.get(method, {}).items() if key.endswith(_CLIPS)}
    return rljax.denoiser_config(
        method, rewards=rewards or digits.REWARDS, source=source, settings=_SETTINGS | clips | settings
    )


@functools.cache
def start(process: str) -> Arm:
    return Arm(f"drawing by {process}", config("sft", _START | {"model.process": process}, digits.rows))


def arm(name: str, config: ConfigDict, process: str) -> Arm:
    """An arm that starts from the shared model of a process."""
    return Arm(name, config, uses={"init_from": start(process)})
