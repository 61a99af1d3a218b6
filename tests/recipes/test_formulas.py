"""The formulas that stay with their recipes, against cases worked by hand."""

import math

import jax
import numpy as np
import pytest
from formulas import MASK, OLD, same

from rljax import sampling
from rljax.recipes.policy_gradient import _guidance, _shaping
from rljax.recipes.reward_models import _vpl


def test_vpls_bound(monkeypatch):
    mean, logvar, noise = np.float32([[0.5, -0.5], [1, -1], [0.3, 0.8]])
    monkeypatch.setattr(_vpl, "_posterior", lambda *_: (mean[None], logvar[None]))
    monkeypatch.setattr(_vpl, "_rewards", lambda embeddings, z, head: z)
    monkeypatch.setattr(jax.random, "normal", lambda *_: noise)
    z, variance = mean + np.sqrt(np.exp(logvar)) * noise, np.exp(logvar)
    lead, divergence = (z[0] - z[1]) * 2**0.5 / np.linalg.norm(z), (mean**2 + variance - 1 - logvar).sum() / 2
    bound = jax.jit(lambda *x: _vpl.variational(*x, kl=2.0, cycle=4))
    found = bound(OLD[..., None], MASK, {}, jax.random.key(0), np.zeros((1, 4), int), 3)
    same(found, np.logaddexp(0, -lead) + 2 * 0.55 * divergence)  # halfway from 0.1 to 1


def test_top_p_stops_at_a_sum_that_is_exactly_enough():
    logits = np.float32([0, -math.log(2), -math.log(2)])
    assert np.isfinite(sampling.filter_logits(logits, top_p=0.5)).tolist() == [True, False, False]


def test_self_bleu():
    grams = _shaping.ngram_counts
    most = {gram: count for order in grams("abcdef") for gram, count in order.items()}
    assert _shaping.bleu(grams("abcdef"), most, [6]) == pytest.approx(1)
    assert _shaping.bleu(grams("xyz"), most, [6]) == 0
    precisions = np.cumprod([4 / 5, 3 / 4, 2 / 3, 1 / 2, 0.1])
    expected = math.exp(1 - 6 / 5) * np.mean([precisions[n - 1] ** (1 / n) for n in (3, 4, 5)])
    assert _shaping.bleu(grams("abcdx"), most, [6]) == pytest.approx(expected)


def test_the_hint_rate():
    rates = np.array([0.1, 0.5, 0.7, 0.9])
    assert _guidance.hint_rate_for(0.5, rates, 1 / (1 + np.exp(-8 * (rates - 0.6)))) == pytest.approx(0.6, abs=0.03)
    assert (
        _guidance.hint_rate_for(0.5, rates, np.ones(4)) < 0.05
        and _guidance.hint_rate_for(0.5, rates, np.zeros(4)) > 0.95
    )
