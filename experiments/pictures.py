"""A new U-Net learns to draw your own images, and RL then tunes it for a reward. The defaults are for one GPU.

    rljax train --config=pictures --config.data.path=FOLDER --workdir=runs/pictures

A subfolder's name is the label of its images. A word of the variant chooses the reward:

    pictures              small JPEG files
    pictures:classifier   images that a classifier, fitted to your folder, takes for their label
    pictures:siglip       images that SigLIP finds like "a picture of LABEL"
    pictures:sft          none: it only learns the images
"""

import numpy as np
from ml_collections import ConfigDict

import rljax
from rljax.data.json_rows import Row
from rljax.errors import require
from rljax.rewards import class_probability, compressibility, siglip_likeness, weighted

REWARDS = {
    "jpeg": weighted(compressibility),
    "classifier": weighted(class_probability),
    "siglip": weighted(siglip_likeness, text="a picture of {}"),
}
SETTINGS = {
    "model.name": "unet",
    "model.shape": (32, 32, 3),
    "steps": 200,
    "optimizer.learning_rate": 1e-4,
    "eval.every": 20,
    "eval.tasks": 32,
    "eval.steps": 40,
    "eval.temperature": 0.0,
}
PRETRAINING = {
    "steps": 5000,
    "rollout.prompts": 128,
    "optimizer.learning_rate": 5e-4,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": 200,
    "eval.every": 500,
}
# With the paper's 0.04, the smallest JPEG is a flat image, and a classifier is fooled by a few dots.
METHOD_SETTINGS = {"flow_grpo": {"recipe.losses.kl.coef": 2.0}}


def with_reward(variant: str) -> tuple[str, dict[str, ConfigDict]]:
    """The variant without the word that names its reward, and that reward."""
    words = [word.strip() for word in variant.split(",")]
    names = [word for word in words if word in REWARDS] or ["jpeg"]
    require(len(names) == 1, f"A variant names one reward, not {' and '.join(names)}.")
    return ",".join(word for word in words if word not in REWARDS), {names[0]: REWARDS[names[0]]}


def stripes(split: str, kind: str) -> list[Row]:
    """Stands in for a folder, under `smoke`."""
    rng = np.random.default_rng(len(split))
    rows = []
    for _ in range(8):
        across = np.broadcast_to(rng.integers(256, size=(8, 1, 3), dtype=np.uint8), (8, 8, 3))
        for prompt, picture in (("across", across), ("down", across.swapaxes(0, 1))):
            own = dict(chosen=picture, rejected=picture.swapaxes(0, 1)) if kind == "pairs" else dict(image=picture)
            rows.append(own | {"prompt": prompt})
    return rows


def get_config(variant: str = "") -> ConfigDict:
    variant, rewards = with_reward(variant)
    source = stripes if "smoke" in variant.split(",") else None
    return rljax.denoiser_config(
        variant,
        rewards=rewards,
        source=source,
        settings=SETTINGS,
        method_settings=METHOD_SETTINGS,
        pretraining=PRETRAINING,
    )


if __name__ == "__main__":
    rljax.run_experiment(get_config)
