"""A denoiser whose start is exactly N(0, 1), and which can only shift each of its steps."""

import jax.numpy as jnp
from flax import linen

import rljax
from rljax.runtime import pipeline

STEPS = 4


class Shifted(linen.Module):
    process: str

    @linen.compact
    def __call__(self, x, time, labels):
        shifts = self.param("shifts", linen.initializers.zeros, (STEPS,))
        t = time[:, None] / 1000
        exact = (2 * t - 1) * x / ((1 - t) ** 2 + t**2) if self.process == "flow" else 0 * x
        return exact + shifts[jnp.clip(jnp.round(time * STEPS / 1000).astype(int) - 1, 0)][:, None]


def position(samples):
    return [sample[0] for sample in samples]


def config_of(method, changes=None, process="diffusion", rewards=(position,), source=lambda split: [{"prompt": ""}]):
    settings = {"model.shape": (1,), "model.process": process, "sampler.steps": STEPS, "sampler.summed": True}
    settings |= {"rollout.prompts": 4, "rollout.group_size": 64, "optimizer.learning_rate": 0.05}
    config = rljax.denoiser_config(
        method, rewards=rewards, source=source, settings=settings, model=lambda: Shifted(process)
    )
    return rljax.config.override(config, changes or {})


def trained(config):
    """The learner and its last state, without a workdir."""
    learner = config.recipe.learner(config)
    state = learner.init()
    for step in range(1, config.steps + 1):
        state = pipeline.run_step(learner, state, step).state
    return learner, state
