"""A user's optax transformation and schedule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import few_sums, fixed_rollouts, gradient, update

import rljax
from rljax import UsageError
from rljax.learners import TextLearner
from rljax.training import Optimizer

BATCH = fixed_rollouts([5, 9], [[3, 8], [8, 2]])


def config_of(changes=None, **arguments):
    config = rljax.text_config("smoke", source=few_sums, **arguments)
    return rljax.config.override(config, changes or {})


def test_muon_orthogonalises_each_layers_projection_and_leaves_norms_to_adam():
    changes = {"optimizer.learning_rate": 0.1, "optimizer.clip_norm": 0, "optimizer.warmup_steps": 2}
    learner = TextLearner(config_of(changes, optimizer=optax.contrib.muon))
    state = learner.init()
    before = jax.device_get(state.train.policy.params)
    slopes = jax.device_get(gradient(learner, state, BATCH)[0])
    state, metrics = update(learner, state, BATCH, 1)
    moved = {name: np.asarray(weight) - before[name] for name, weight in state.train.policy.params.items()}
    assert metrics["learning_rate"] == 0.05

    # The same optimiser on two matrices and a vector, written as a Flax model would hold them.
    wide, norm = (next(name for name in sorted(moved) if part in name) for part in ("mlp/up", "norm/scale"))
    assert moved[wide].shape == (2, 128, 64) and moved[norm].shape == (2, 64)
    plain = {"first": slopes[wide][0].T, "second": slopes[wide][1].T, "scale": slopes[norm][1]}
    muon = optax.contrib.muon(0.05)
    expected, _ = jax.jit(muon.update)(plain, muon.init(plain), plain)
    np.testing.assert_allclose(moved[wide], [expected["first"].T, expected["second"].T], atol=2e-4)
    np.testing.assert_allclose(moved[norm][1], expected["scale"], atol=1e-5)


def test_a_schedule_follows_the_warm_up():
    def halving(learning_rate, steps, *, every=1):
        assert steps == 4
        return optax.exponential_decay(learning_rate, every, 0.5)

    changes = {"steps": 6, "optimizer.warmup_steps": 2, "optimizer.learning_rate": 2.0}
    optimizer = Optimizer.of(config_of(changes, schedule=halving))
    assert [optimizer.rate(step) for step in range(1, 7)] == pytest.approx([1, 2, 2, 1, 0.5, 0.25])


def test_a_schedule_that_is_already_made_is_refused():
    with pytest.raises(UsageError, match=r"must be a function of \(learning_rate, steps\)"):
        Optimizer.of(config_of(schedule=optax.cosine_decay_schedule(1e-3, 100)))


def test_accumulating_and_a_state_with_an_empty_array_resume(tmp_path):
    def make(learning_rate):
        empty = optax.GradientTransformation(lambda _: jnp.zeros(0), lambda updates, state, _: (updates, state))
        return optax.MultiSteps(optax.chain(empty, optax.sgd(learning_rate)), 2)

    rljax.train(config_of({"steps": 1}, optimizer=make), tmp_path)
    state = rljax.train(config_of(optimizer=make), tmp_path).train.policy.optimizer
    assert (state.gradient_step, state.mini_step, state.inner_opt_state[0].shape) == (1, 1, (0,))


def test_the_settings_of_a_partial_are_recorded():
    config = config_of(optimizer=functools.partial(optax.adamw, b2=0.95))
    assert rljax.config.record(config)["optimizer"]["make"]["b2"] == 0.95


@pytest.mark.parametrize(
    ("changes", "optimizer", "message"),
    [
        ({}, optax.adam(0.1), "must be a function that makes the optimizer"),
        ({}, lambda rate: rate, "must return an optax transformation"),
        ({}, optax.lbfgs, "needs more than the gradient"),
        ({"optimizer.weight_decay": 0.1}, optax.sgd, "would never see it"),
    ],
)
def test_mistakes_are_named_at_set_up(changes, optimizer, message):
    with pytest.raises(UsageError, match=message):
        TextLearner(config_of(changes, optimizer=optimizer))
