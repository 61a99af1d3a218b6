"""DDPO tunes google/ddpm-cifar10-32, a trained diffusion model of 32x32 images. The defaults are for one GPU.

    rljax train --config=cifar --workdir=runs/cifar
    rljax export --workdir=runs/cifar --output=exported

The model has no labels, and RL needs no data. The reward is for small JPEG files. With `cifar:siglip` it is for
images like the sentence in `rewards.siglip.text`. `cifar:sft` and `cifar:diffusion_dpo` learn from `data.path`.
"""

from ml_collections import ConfigDict

import rljax
from rljax.experiments import pictures
from rljax.rewards import siglip_likeness, weighted

SETTINGS = {
    "model.name": "google/ddpm-cifar10-32",
    "model.lora_rank": 4,
    "steps": 100,
    "sampler.steps": 20,
    "optimizer.learning_rate": 3e-4,
    "eval.every": 10,
    "eval.tasks": 16,
    "eval.steps": 50,
}
_SMOKE = {"model.shape": (8, 8, 3), "model.process": "diffusion", "model.lora_rank": 0}


def get_config(variant: str = "") -> ConfigDict:
    variant, rewards = pictures.with_reward(variant)
    if "siglip" in rewards:
        rewards["siglip"] = weighted(siglip_likeness, text="a photo of a red car")
    if "smoke" in variant.split(","):
        settings = SETTINGS | _SMOKE
        return rljax.denoiser_config(
            variant, method="ddpo", rewards=rewards, source=pictures.stripes, settings=settings
        )
    return rljax.denoiser_config(variant, method="ddpo", rewards=rewards, settings=SETTINGS)


if __name__ == "__main__":
    rljax.run_experiment(get_config)
