"""Diffusion and flow matching as pure functions: noising, and samplers that give each step's log-probability.

Time runs from 1, which is pure noise, to 0, which is a clean sample. Arrays are [B, ...], with a time for each row.
"""

from rljax.diffusion._processes import Diffusion, Flow, Gaussian, Predict, Process, denoising_error
from rljax.diffusion._sampler import Paths, Sampler, guided

__all__ = ["Diffusion", "Flow", "Gaussian", "Paths", "Predict", "Process", "Sampler", "denoising_error", "guided"]
