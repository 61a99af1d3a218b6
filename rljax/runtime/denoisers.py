"""Loading the denoiser that a run has left in its workdir, and sampling from it."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from etils import epath

from rljax import mesh as meshes
from rljax import models
from rljax.diffusion import Sampler
from rljax.errors import require
from rljax.learners.sources.denoised import sampler_of
from rljax.models import Denoiser
from rljax.models.denoisers.denoiser import Blend
from rljax.policies.denoiser import DenoiserPolicy
from rljax.policies.denoiser_making import begins_trained
from rljax.runtime import compile_cache
from rljax.runtime.trained import Make, denoisers_of
from rljax.runtime.workdir import kept
from rljax.runtime.workdir.checkpoints import Step
from rljax.sampling.denoising import Drawer

_STEPS_WITHOUT_A_RUN = 50


def load_denoiser(source: epath.PathLike, *, step: Step = None, model: Make | None = None) -> Denoiser:
    """The denoiser of a workdir, or of a name or folder in diffusers' format.

    Args:
      source: where it is.
      step: of a workdir: that of a kept checkpoint, or "best". By default the latest.
      model: the function that makes the run's network, if it has one of its own.
    """
    if kept.is_run(source):
        return denoisers_of(source, step, model)[0]
    require(step is None, f"{source} is not the workdir of a run, so it has no step {step}.")
    return models.load_denoiser(str(source))


def sample_denoiser(
    source: epath.PathLike,
    prompts: Sequence[str] = (),
    *,
    samples: int = 8,
    step: Step = None,
    steps: int | None = None,
    guidance: float | None = None,
    temperature: float | None = None,
    rlg: float | None = None,
    seed: int = 0,
    model: Make | None = None,
) -> np.ndarray:
    """Samples [prompts, samples, ...] from a denoiser, as its run evaluates. `images.grid` makes a picture of them.

    Args:
      source: as for `load_denoiser`, like `step` and `model`.
      prompts: its labels. By default each of them, or without labels one row.
      samples: for each prompt.
      steps: of denoising.
      guidance: classifier-free; 1 for none.
      temperature: the share of the sampler's noise, from 0 to 1.
      rlg: goes so far from the model that the run, or its phase, began with: 0 is that one, and 1 the trained one.
    """
    require(not isinstance(prompts, str), "`prompts` must be a list of labels.")
    require(samples >= 1, f"samples must be at least 1, not {samples}.")
    compile_cache.enable("auto")
    drawn: Denoiser | Blend
    if kept.is_run(source):
        denoiser, reference = denoisers_of(source, step, model)
        config = kept.run_of(source, step).header()["config"]
        if begins_trained(config):
            rlg = config["eval"]["rlg"] if rlg is None else rlg
        else:
            require(rlg in (None, 1), f"RLG needs a run that began with a trained model, and {source} did not.")
        drawn = denoiser if rlg is None or rlg == 1 else Blend(reference, denoiser, rlg)
        sampler = sampler_of(config["sampler"])
        sampler = dataclasses.replace(sampler, steps=config["eval"]["steps"] or sampler.steps)
        guidance = config["sampler"]["guidance"] if guidance is None else guidance
        temperature = config["eval"]["temperature"] if temperature is None else temperature
    else:
        require(rlg in (None, 1), f"RLG needs a run, which has the model that it began with. {source} is none.")
        drawn = denoiser = load_denoiser(source, step=step)
        sampler = Sampler(_STEPS_WITHOUT_A_RUN)
    if steps is not None:
        sampler = dataclasses.replace(sampler, steps=steps)
    if temperature is not None:
        sampler = sampler.at_temperature(temperature)
    guidance = 1.0 if guidance is None else guidance
    require(guidance == 1 or denoiser.labels, "Guidance needs a model with labels.")
    labels = [denoiser.label_of(str(prompt)) for prompt in prompts or denoiser.labels or [""]]
    mesh = meshes.single()
    drawer = Drawer(sampler, guidance, mesh, DenoiserPolicy(denoiser, sampler, guidance).token_budget(mesh, 1))
    flat = drawer.samples(drawn, np.repeat(labels, samples), jax.random.key(seed))
    return flat.reshape(len(labels), samples, *denoiser.shape)
