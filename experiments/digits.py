"""A flow model learns to draw scikit-learn's 8x8 digits from careless labels, and RL teaches it to draw the right one.

    rljax train --config=digits --workdir=runs/digits
    rljax sample --workdir=runs/digits

Two classifiers are fitted to different halves of the training digits, with their true labels. One gives the reward.
The other is of another kind, gives no reward, and judges: eval/score is the share of samples that it takes for the
digit that was asked for. The digits are those of Alpaydin and Kaynak, in the UCI Machine Learning Repository.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax.data.json_rows import Row
from rljax.rewards import class_probability, weighted

_DARKEST = 16  # of scikit-learn's pixels, from 0


@functools.cache
def digits(part: str) -> tuple[np.ndarray, np.ndarray]:
    """The images [N, 8, 8, 1] and true labels of "test", "train", or one of its halves: "reward" or "judge"."""
    from sklearn import datasets

    loaded = datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(loaded.target))
    test, train = np.split(order, [len(order) // 5])
    chosen = {"test": test, "train": train, "reward": train[::2], "judge": train[1::2]}[part]
    return (loaded.images[chosen, ..., None] * 2 / _DARKEST - 1).astype(np.float32), loaded.target[chosen]


def rows(split: str, kind: str, *, random_labels: float = 0.6) -> list[Row]:
    """Digits of which a share have `random_labels`. In a pair, the right digit is preferred to another."""
    pictures, labels = digits(split)
    rng = np.random.default_rng(len(labels))
    if kind == "pairs":
        others = [rng.choice(np.flatnonzero(labels != label)) for label in labels]
        return [dict(prompt=labels[i], chosen=pictures[i], rejected=pictures[j]) for i, j in enumerate(others)]
    labels = np.where(rng.random(len(labels)) < random_labels, rng.integers(10, size=len(labels)), labels)
    return [dict(prompt=label, image=picture) for label, picture in zip(labels, pictures, strict=True)]


def examples_for_the_reward() -> list[Row]:
    return [dict(prompt=label, image=picture) for picture, label in zip(*digits("reward"), strict=True)]


@functools.cache
def _judge() -> Any:
    from sklearn import svm

    pictures, labels = digits("judge")
    return svm.SVC().fit(pictures.reshape(len(pictures), -1), labels)


def judged(samples: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """The digit that the judge sees in each sample."""
    return _judge().predict(np.clip(samples, -1, 1).reshape(len(samples), -1))


def right_digit(prompts: Sequence[str], samples: Sequence[np.ndarray]) -> list[bool]:
    return [str(digit) == prompt for digit, prompt in zip(judged(samples), prompts, strict=True)]


REWARDS = {
    "classifier": weighted(class_probability, examples=examples_for_the_reward),
    "judge": weighted(right_digit, 0.0),
}
SETTINGS = {
    "model.shape": (8, 8, 1),
    "steps": 200,
    "rollout.prompts": 20,
    "rollout.group_size": 8,
    "optimizer.learning_rate": 5e-4,
    "optimizer.schedule": "linear",
    "eval.every": 50,
    "eval.tasks": 200,
    "eval.steps": 40,
    "eval.temperature": 0.0,
    "eval.reward": "judge",
}
PRETRAINING = {
    "steps": 6000,
    "rollout.prompts": 256,
    "optimizer.learning_rate": 2e-3,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": 50,
    "eval.every": 500,
}
# The papers' clips and betas suit images of thousands of numbers, and these have 64.
_WIDER_CLIP: dict[str, object] = {"recipe.losses.policy.low": 0.01, "recipe.losses.policy.high": 0.01}
METHOD_SETTINGS: dict[str, dict[str, object]] = {
    "flow_grpo": _WIDER_CLIP | {"recipe.losses.kl.coef": 0.5},  # with less, the background grows specks
    "ddpo": _WIDER_CLIP,
    "dance_grpo": _WIDER_CLIP,
    "prdp": {"recipe.losses.policy.beta": 0.3, "recipe.losses.policy.clip": 0.01, "recipe.epochs": 4},
    "diffusion_dpo": {"recipe.losses.policy.beta": 50.0, "rollout.prompts": 128},
    "seppo": {"recipe.losses.policy.beta": 10.0, "rollout.prompts": 128},
    "dragon": {"recipe.losses.policy.beta": 50.0, "rollout.prompts": 64},
}


def get_config(variant: str = "") -> ConfigDict:
    config = rljax.denoiser_config(
        variant,
        rewards=REWARDS,
        source=rows,
        settings=SETTINGS,
        method_settings=METHOD_SETTINGS,
        pretraining=PRETRAINING,
    )
    if "phases" in config:  # SePPO learns from its rows' own samples, which must be the preferred ones
        config.phases.rl.data.source.random_labels = 0.0
    return config


if __name__ == "__main__":
    rljax.run_experiment(get_config)
