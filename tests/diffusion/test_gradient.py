"""A denoiser's gradient is the plain one, however it is cut up, and on however many devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import call_forked

import rljax
from rljax import mesh as meshes
from rljax.experiments import points
from rljax.runtime import phases, pipeline
from rljax.training import Trainer

SETTINGS = {"rollout.prompts": 3, "rollout.group_size": 4, "sampler.steps": 6, "sampler.guidance": 2.0}
SETTINGS |= {"model.args.width": 64, "recipe.minibatches": 1, "recipe.losses.kl.coef": 0.5}


def distance(samples):
    return [-np.abs(sample).sum() for sample in samples]


def moved(changes=None, method="dance_grpo"):
    """A learner, a state whose weights are no longer the reference's, and a batch of its own."""
    config = phases.run_named(points.get_config(f"{method},smoke"))
    config.rewards = {"distance": rljax.rewards.weighted(distance)}
    config = rljax.config.override(config, SETTINGS | {"eval.reward": ""} | (changes or {}))
    learner = config.recipe.learner(config)
    state = learner.init()
    rng = np.random.default_rng(0)
    policy = state.train.policy
    params = {name: w + 0.02 * rng.standard_normal(w.shape, np.float32) for name, w in sorted(policy.params.items())}
    state = state.replace(train=type(state.train)(policy.replace(params=params)))
    return learner, state.train.policy, pipeline.collect(learner, state, 1)[1].data


def gradient_of(trainer, state, batch):
    arrays = trainer.prepare(state, batch, 1, jax.random.key(0))
    gradient, measured = trainer.gradient(state, batch, arrays)
    return meshes.fetch(gradient), measured, arrays


def assert_close(ours, theirs):
    largest = max(np.abs(part).max() for part in theirs.values())
    assert largest > 1e-3
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4 * largest, err_msg=name)


@pytest.mark.newest
def test_it_is_that_of_every_step_at_once_even_with_room_for_two_steps():
    learner, state, batch = moved()
    model = learner.trainer.model(state)
    ours, measured, arrays = gradient_of(learner.trainer, state, batch)
    assert measured["gap"] / measured["sampled"] < 1e-5  # a tenth of the narrowest clip

    x, next_x, time, next_time = (
        batch.extras[name].reshape(72, -1) for name in ("states", "next_states", "times", "next_times")
    )
    labels = np.repeat(batch.prompt_tokens[:, 0], 24)
    size = time - next_time

    def means(weights):
        plain, told = (model.holding(weights)(x, 1000 * time[:, 0], each) for each in (0 * labels, labels))
        velocity = plain + 2 * (told - plain)
        return x - size * velocity - size * 0.3**2 * (x + (1 - time) * velocity) / time / 2

    def loss(weights):
        variance = 0.3**2 * size
        logprobs = (-jnp.square(next_x - means(weights)) / (2 * variance)).mean(1)
        kl = (jnp.square(means(weights) - means(state.reference)) / (2 * variance)).mean(1)
        return (0.5 * kl - arrays["advantages"].ravel() * logprobs).mean(where=batch.mask.ravel())

    plain = jax.jit(jax.grad(loss))(state.params)
    assert_close(ours, plain)
    tight = Trainer(learner.trainer.policy, learner.trainer.objective, learner.trainer.optimizer, micro_batch_tokens=2)
    assert_close(gradient_of(tight, state, batch)[0], plain)


def test_an_accelerator_is_told_to_multiply_in_full_float32():
    learner, state, _ = moved()
    model = learner.trainer.model(state)
    inputs = (jnp.zeros((1, 2)), jnp.zeros(1), jnp.zeros(1, jnp.int32))
    gradient = jax.jit(jax.grad(lambda weights: model.holding(weights)(*inputs).sum()))
    products = [line for line in gradient.lower(state.params).as_text().splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_memory_does_not_grow_with_the_steps():
    def working_bytes(steps):
        changes = {"sampler.steps": steps, "compute.micro_batch_tokens": 8, "model.args.width": 256}
        learner, state, batch = moved(changes, "gspo")  # whose loss needs a whole path before any gradient
        trainer = learner.trainer
        call = next(trainer.calls(state, batch, trainer.prepare(state, batch, 1, jax.random.key(0))))
        program = trainer.summed_gradient.program.lower(state.params, trainer.constants(state), *call)
        return program.compile().memory_analysis().temp_size_in_bytes

    # Keeping the activations of 400 more steps would take at least 400 * 4 * 256 * 4 bytes.
    assert working_bytes(416) - working_bytes(16) < 100_000


def on_eight_devices():
    learner, state, batch = moved({"mesh.fsdp": 2})
    assert learner.mesh.size == 8 and any(not w.is_fully_replicated for w in state.params.values())
    one = Trainer(learner.trainer.policy, learner.trainer.objective, learner.trainer.optimizer, meshes.single())
    alone = jax.device_put(state, jax.NamedSharding(one.mesh, jax.P()))
    gradient, measured, _ = gradient_of(one, alone, batch)
    assert measured["gap"] / measured["sampled"] < 1e-5
    assert_close(gradient_of(learner.trainer, state, batch)[0], gradient)


def test_eight_devices_give_the_gradient_of_one():
    call_forked(on_eight_devices, devices=8)
