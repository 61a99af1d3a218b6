"""The recipes for stale samples, against their papers' formulas written out on whole rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_gradient, fixed_rollouts, gradient, lines, plain_logprobs, prompts_of, quick, update

import rljax
from rljax import losses
from rljax.learners import TextLearner

REWARDS = np.array([[1, 0, 0.5], [0.2, 0.2, 0.2], [1, np.nan, 0]])
BATCH = fixed_rollouts([9, 1, 5], [[6, 3, 1], [5, 5, 2], [4, 1, 6]], REWARDS)
MASK = BATCH.mask & BATCH.valid[..., None]
DRIFT = np.random.default_rng(0).standard_normal(MASK.shape).astype(np.float32) + 0.4  # trainer less sampler
CENTRED = REWARDS - np.nanmean(REWARDS, -1, keepdims=True)
GRPO = np.nan_to_num(CENTRED / (np.nanstd(REWARDS, -1, ddof=1, keepdims=True) + 1e-6))[..., None]
PER_ROW = MASK / BATCH.mask.sum(-1, keepdims=True) / 8


def logprobs(policy, params):
    return plain_logprobs(policy.holding(params), prompts_of(BATCH), BATCH.tokens)


@functools.partial(jax.jit, static_argnums=0)
def plain_gradient(policy, params, coefficients):
    return jax.grad(lambda params: (coefficients * logprobs(policy, params)).sum())(params)


def started(method):
    learner = TextLearner(quick(method=method))
    state = learner.init()
    params = state.train.policy.params
    sampled = np.asarray(logprobs(learner.policy, params)) - DRIFT
    batch = BATCH.replace(sampler_logprobs=sampled).adding(unfiltered_logprobs=sampled)
    return learner, state, batch, lambda coefficients: plain_gradient(learner.policy, params, np.float32(coefficients))


@pytest.mark.parametrize("method", ["tis", "decoupled_ppo"])
def test_token_weights(method):
    learner, state, batch, plain = started(method)
    ratio = np.exp(DRIFT)
    assert (ratio[MASK] > 5).any()
    weights = np.minimum(ratio, 2) * PER_ROW if method == "tis" else ratio * (ratio <= 5) * MASK / MASK.sum()
    assert_same_gradient(gradient(learner, state, batch)[0], plain(-weights * GRPO))


def test_vcpo():
    learner, state, batch, plain = started("vcpo")
    ratio, norms = np.exp((DRIFT * MASK).sum(-1, dtype=float)), np.zeros((3, 3))
    assert ratio.max() > 8
    for at in zip(*np.nonzero(BATCH.valid), strict=True):
        only = np.zeros(MASK.shape)
        only[at] = MASK[at]
        norms[at] = sum(np.square(x).sum() for x in plain(only).values())
    baseline = np.nansum(ratio**2 * norms * REWARDS, -1, keepdims=True) / (ratio**2 * norms).sum(-1, keepdims=True)
    spread = np.nanstd(REWARDS, -1, keepdims=True)
    advantages = np.nan_to_num((REWARDS - baseline) / np.where(spread > 1e-8, spread, 1))
    expected = plain(-(np.minimum(ratio, 8) * advantages)[..., None] * PER_ROW)
    assert_same_gradient(gradient(learner, state, batch)[0], expected, tolerance=1e-3)

    size = ratio[BATCH.valid].sum() ** 2 / (8 * np.square(ratio[BATCH.valid]).sum())
    _, metrics = update(learner, state, batch, 1)
    assert metrics["learning_rate"] == pytest.approx(1e-3 * size**0.5, rel=1e-3)
    trained = ratio[[0, 2]][BATCH.valid[[0, 2]]]  # the tied group is skipped
    assert metrics["effective_sample_size"] == pytest.approx(trained.sum() ** 2 / (5 * (trained**2).sum()), rel=1e-3)


def test_tis_without_staleness_is_grpo(tmp_path):
    for method in ("tis", "grpo"):
        rljax.train(quick(method=method), tmp_path / method)
    norms = [[line["grad_norm"] for line in lines(tmp_path / method)[1:]] for method in ("tis", "grpo")]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [0.5, 2, 0]), ({"drop": True}, [0.5, 0, 0]), ({"per_sequence": True}, [1.5, 1.5, 0])],
)
def test_importance_weights_by_hand(settings, expected):
    new, old, mask = jnp.log(jnp.array([0.1, 0.6, np.nan])), jnp.log(jnp.full(3, 0.2)), jnp.array([True, True, False])
    np.testing.assert_allclose(losses.importance_weights(new, old, mask, **settings), expected, rtol=1e-5)
    assert not jax.grad(lambda x: losses.importance_weights(x, old, mask, **settings).sum())(new).any()


def test_effective_sample_size_by_hand():
    logs, zeros, mask = np.log([[1], [3], [np.nan]]), np.zeros((3, 1)), np.array([[True], [True], [False]])
    assert losses.effective_sample_size(logs, zeros, mask) == pytest.approx(16 / 20)
    assert losses.effective_sample_size(1000 * logs, zeros, mask) == pytest.approx(1 / 2)
    assert losses.effective_sample_size(logs, zeros, mask & False) == 1
