"""A denoiser of points in the plane, small enough to watch: eight Gaussians on a ring.

    rljax train --config=points --workdir=runs/points
    rljax sample --workdir=runs/points

Each label names a mode, but in the data a point lies at its label's mode only half of the time. The reward is 1 for a
point near that mode. With `dragon`, a set of points is also rewarded for being spread as the data is.
"""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax.data.json_rows import Row

_ANGLES = np.arange(8) * 2 * np.pi / 8
MODES = 1.5 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)
DEVIATION = 0.1


def rows(split: str, kind: str, *, random_labels: float = 4 / 7) -> list[Row]:
    """Points of which a share have `random_labels`. In a pair, one at the label's mode is preferred to another."""
    count = 4096 if split == "train" else 512
    rng = np.random.default_rng(count)
    labels = rng.integers(8, size=count)

    def points_at(modes: np.ndarray) -> np.ndarray:
        return MODES[modes % 8] + DEVIATION * rng.standard_normal((count, 2))

    if kind == "pairs":
        pairs = zip(labels, points_at(labels), points_at(labels + rng.integers(1, 8, count)), strict=True)
        return [dict(prompt=label, chosen=chosen, rejected=rejected) for label, chosen, rejected in pairs]
    modes = np.where(rng.random(count) < random_labels, rng.integers(8, size=count), labels)
    return [dict(prompt=label, sample=point) for label, point in zip(labels, points_at(modes), strict=True)]


def at_its_mode(prompts: Sequence[str], samples: Sequence[np.ndarray]) -> list[bool]:
    """Whether each point is within four deviations of the mode that its label names."""
    return (np.linalg.norm(samples - MODES[list(map(int, prompts))], axis=1) < 4 * DEVIATION).tolist()


SETTINGS = {
    "model.shape": (2,),
    "model.args.width": 64,
    "steps": 100,
    "optimizer.learning_rate": 3e-4,
    "eval.every": 20,
    "eval.samples": 16,
    "eval.reward": "at_its_mode",
}
PRETRAINING = {
    "steps": 1000,
    "rollout.prompts": 256,
    "optimizer.learning_rate": 5e-3,
    "optimizer.schedule": "cosine",
    "eval.every": 200,
}
# The papers' clips and betas suit images of thousands of numbers, and a point has two.
_WIDER_CLIP: dict[str, object] = {"recipe.losses.policy.low": 0.2, "recipe.losses.policy.high": 0.2}
METHOD_SETTINGS: dict[str, dict[str, object]] = {
    "flow_grpo": _WIDER_CLIP,
    "ddpo": _WIDER_CLIP,
    "dance_grpo": _WIDER_CLIP,
    "prdp": {"recipe.losses.policy.beta": 0.3, "recipe.losses.policy.clip": 0.2, "steps": 40},
    "diffusion_dpo": {"recipe.losses.policy.beta": 5.0, "rollout.prompts": 128},
    "seppo": {"recipe.losses.policy.beta": 5.0, "rollout.prompts": 128, "recipe.collect.round_steps": 20},
    "dragon": {"recipe.losses.policy.beta": 5.0, "rollout.prompts": 64},
}


def get_config(variant: str = "") -> ConfigDict:
    rewards = [at_its_mode]
    if "dragon" in variant:
        rewards.append(rljax.rewards.frechet_closeness)  # type: ignore[arg-type]
    config = rljax.denoiser_config(
        variant,
        rewards=rewards,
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
