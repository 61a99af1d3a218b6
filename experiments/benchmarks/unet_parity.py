"""Compares rljax's U-Net with diffusers' on real weights, and checks that its export gives the same there.

python experiments/benchmarks/unet_parity.py [MODEL]
"""

import sys
import tempfile

import diffusers
import jax
import numpy as np
import torch

from rljax.models.denoisers.denoiser import Denoiser
from rljax.models.hf.diffusers_format import export_denoiser, load_denoiser

TIMESTEPS = np.array([0, 10, 250, 500, 750, 999], np.float32)
TARGET = 1e-3


def their_output(unet: torch.nn.Module, x: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return unet(torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(TIMESTEPS)).sample.permute(0, 2, 3, 1).numpy()


def main(name: str = "google/ddpm-cifar10-32") -> None:
    denoiser = load_denoiser(name)
    x = np.random.default_rng(0).standard_normal((len(TIMESTEPS), *denoiser.shape), np.float32)
    with jax.default_matmul_precision("highest"):
        ours = np.asarray(jax.jit(Denoiser.__call__)(denoiser, x, TIMESTEPS, np.zeros(len(x), np.int32)))
    theirs = their_output(diffusers.DDPMPipeline.from_pretrained(name).unet, x)
    with tempfile.TemporaryDirectory() as folder:
        export_denoiser(denoiser, folder)
        exported = their_output(diffusers.DDPMPipeline.from_pretrained(folder).unet, x)

    print(f"{name}: {sum(weight.size for weight in denoiser.weights.values()):,} weights, {denoiser.process}")
    for timestep, our_row, their_row in zip(TIMESTEPS, ours, theirs, strict=True):
        difference = np.abs(our_row - their_row).max()
        print(f"timestep {timestep:3.0f}: differs by {difference:.1e}, in outputs up to {np.abs(their_row).max():.1f}")
    print(f"In diffusers, the export differs from the original by {np.abs(exported - theirs).max():.1e}")
    if not np.abs(np.stack([ours, exported]) - theirs).max() <= TARGET:
        sys.exit(f"The target of {TARGET} is missed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
