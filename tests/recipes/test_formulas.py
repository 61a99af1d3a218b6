"""Each formula against a case worked by hand, or a slow form written from its paper."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rljax import advantages, losses, sampling
from rljax.recipes import _online
from rljax.recipes.policy_gradient import (
    _guidance,
    _shaping,
)
from rljax.recipes.reward_models import _vpl

A = jnp.array
YES = jnp.ones((1, 4), bool)
MASK = jnp.arange(4) < A([[1, 2, 3, 4]])[..., None]
CORRECT = A([[True, False, True, False]])
RNG = np.random.default_rng(2)
OLD = A(-RNG.random((1, 4, 4)) - 0.5, jnp.float32) * MASK
NEW = OLD + A(0.4 * RNG.standard_normal((1, 4, 4)), jnp.float32) * MASK
SIGNED = A([[1.0, -2, -1, 0.5]])[..., None] * MASK


def same(actual, expected):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, np.shape(actual)), rtol=1e-4, atol=1e-5)


def slope(fn, at=NEW):
    return jax.grad(lambda x: fn(x).sum())(at)


def test_gae_steps_over_masked_tokens():
    rewards, values, mask = [0, 9, 0.5, 1, 9], [0.2, np.nan, 0.4, 0.6, np.nan], [True, False, True, True, False]
    found, returns = advantages.gae(rewards, values, mask, gamma=0.5, lam=0.5)
    # The errors are 0, 0.4 and 0.4, and each advantage adds a quarter of the next.
    same(found, [0.125, 0, 0.5, 0.4, 0])
    same(returns, [0.325, 0, 0.9, 1, 0])
    same(advantages.token_rewards(3.0, mask), [0, 0, 0, 3, 0])
    same(advantages.whiten([1, np.nan, 2, 3, 0], mask), [-1, 0, 0, 1, 0])


def test_leave_one_out():
    same(advantages.leave_one_out([1, 0, 0.5, np.nan]), [0.75, -0.75, 0, 0])


@pytest.mark.parametrize(("right", "k"), [(1, 2), (2, 3), (3, 1), (0, 2), (5, 3), (6, 2)])
def test_pass_at_k_is_the_mean_standardised_outcome_of_a_responses_subsets(right, k):
    rewards = np.arange(6) < right
    subsets = np.array(list(itertools.combinations(range(6), k)))
    passed = rewards[subsets].any(1)
    scores = (passed - passed.mean()) / (passed.std() + 1e-6)
    same(advantages.pass_at_k(rewards, k=k), [scores[(subsets == i).any(1)].mean() for i in range(6)])
    same(advantages.pass_at_k([*rewards, np.nan], k=k)[:6], advantages.pass_at_k(rewards, k=k))


def test_the_kl_estimators_have_the_gradients_that_the_docs_say():
    logits, q = A([0.5, -1.0, 0.2]), jnp.log(A([0.2, 0.3, 0.5]))
    p = jax.nn.softmax(logits)
    forward = slope(lambda z: jax.nn.softmax(z) * (jax.nn.log_softmax(z) - q), logits)
    reverse = slope(lambda z: jnp.exp(q) * (q - jax.nn.log_softmax(z)), logits)
    for name, expected in {"k1": 0, "k2": forward, "k3": reverse, "k3+": forward}.items():
        same(slope(lambda z, name=name: p * losses.kl(jax.nn.log_softmax(z), q, estimator=name), logits), expected)
    same(losses.kl(jnp.log(p), q, estimator="k3+"), losses.kl(jnp.log(p), q))


def test_value_clip_dual_clip_and_aggregations():
    same(losses.value_clip(A([1.0, 1, 0.2]), jnp.zeros(3), A([2.0, -1, 1])), [1.125, 2, 0.32])
    same(losses.ppo_clip(jnp.log(A([5.0, 5])), jnp.zeros(2), A([-1.0, 1]), dual=3), [3, -1.2])
    mask = np.array([[[1, 1], [1, 0]], [[1, 0], [0, 0]]], bool)
    same(losses.sequence_sum(mask), mask / 3)
    same(losses.constant_length(mask), mask / 6)
    same(losses.prompt_mean(mask), mask / np.array([6, 2])[:, None, None])


def test_the_kl_penalty_and_its_controller():
    (rewards, coef), memory = _online.kl_penalised(
        2.0, A([[1.0] * 4]), OLD + MASK, OLD, MASK, beta=0.1, target=1, horizon=8
    )
    same(rewards[0, 1], [-0.2, 0.8, 0, 0])
    same([coef, memory], [0.2, 2 * (1 + 0.2 * 4 / 8)])
    same(_online.less_kl(1.0, OLD + 1, OLD, MASK, beta=0.1), [[0.9, 0.8, 0.7, 0.6]])


def test_baselines():
    rewards, both = A([[1.0, 0, 1, 0]]), jnp.ones((2, 2), bool)
    same(advantages.opo(rewards, YES, MASK), rewards - 0.4)
    same(advantages.max_rl(A([[1.0, 0, 0, 0], [0] * 4]), jnp.ones((2, 4), bool)), [[3, -1, -1, -1], [0] * 4])
    same(advantages.lite_ppo(A([[0.0, 2], [4, 6]]), both), np.array([-1, 1]) / np.sqrt(20 / 3))
    same(advantages.remax(rewards, A([0.25])), rewards - 0.25)
    same(advantages.asymre(rewards, YES), rewards - 0.4)
    returns = np.array([1, 0, 0, 1, 1, 1, 0, 0, 0, 0])
    found = advantages.reinforce_pp(advantages.token_rewards(rewards, MASK), MASK)
    same(found[MASK], (returns - 0.4) / returns.std(ddof=1))
    # The second reward is a thousand times as large, and counts only by its weight. It is missing in the second group.
    parts = A([[[1, 0], [0, 1000]], [[1, np.nan], [0, np.nan]]])
    same(advantages.gdpo(parts, A([1.0, 3]), both, eps=0), np.array([[-2, 2], [1, -1]]) / np.sqrt(10 / 3))


def test_selection_and_weighting():
    rewards = A([[1.0, 0, 0, 0]])
    plain = advantages.group_relative(rewards)
    same(advantages.mgpo(rewards, rewards > 0, YES, lam=0), plain)
    same(advantages.mgpo(rewards, rewards > 0, YES), plain / (0.5**0.25 * 1.5**0.75))
    picks = np.array([advantages.filter_best_and_random(rewards, YES, jax.random.key(i))[0] for i in range(30)])
    assert picks[:, 0].all() and (picks.sum(1) == 2).all() and picks.any(0).all()
    correct = A([[True, False], [False, False]])
    among, own = advantages.copo_global(1.0 * correct, correct, correct | True, A([1.0, 3]))
    same([among, own], [[0.5**0.5, -(0.5**0.5)], [0.5, 0]])
    same(losses.copo(OLD, OLD, 1.0, A([[-3.0] * 4]), A([[0.25] * 4])), 2)


def test_token_objectives():
    ratio = jnp.exp(NEW - OLD)
    clipped = slope(lambda x: losses.ppo_clip(x, OLD, SIGNED))
    assert ((clipped == 0) & MASK).any()
    same(slope(lambda x: losses.rec(x, OLD, SIGNED, weigh=True)), clipped)
    same(slope(lambda x: losses.rec(x, OLD, SIGNED)), clipped / ratio)
    same(slope(lambda x: losses.remix(x, OLD, OLD, SIGNED)), clipped)
    same(losses.remix(jnp.log(A([2.5, 2.1])), jnp.log(A([2.0, 2])), jnp.zeros(2), 1.0), [-2.2, -2.1])
    same(slope(lambda x: losses.cispo(x, OLD, SIGNED, MASK)), -SIGNED * jnp.minimum(ratio, 1.2))
    gate = jax.nn.sigmoid(jnp.where(SIGNED > 0, 1, 1.05) * (ratio - 1))
    same(slope(lambda x: losses.sapo(x, OLD, SIGNED)), -SIGNED * 4 * gate * (1 - gate) * ratio)
    new, old = jnp.log(A([0.1, 0.8, 0.8, 0.2])), jnp.log(A([0.01, 0.5, 0.5, 0.5]))
    same(losses.dppo(new, old, A([1.0, 1, -1, -1])), [-10, 0, 1.6, 0])
    same(advantages.overlong_penalty(1.0, MASK, 4, share=0.5), [[1, 1, 0.75, 0.5]])


def test_gspo_is_the_clip_of_a_geometric_mean():
    def slow(x):
        ratios = jnp.exp((x - OLD).sum(-1, where=MASK) / MASK.sum(-1))
        return -jnp.minimum(ratios * SIGNED[..., 0], jnp.clip(ratios, 0.9, 1.1) * SIGNED[..., 0]) / 4

    ours = slope(lambda x: losses.sequence_mean(MASK) * losses.gspo(x, OLD, SIGNED, MASK, low=0.1, high=0.1))
    same(ours, slope(slow))


def test_mirror_descent_and_distillation():
    moved = (NEW - OLD).sum(-1, keepdims=True)
    same(slope(lambda x: losses.opmd(x, OLD, SIGNED, MASK, tau=2)), (2 * moved - SIGNED) * MASK)
    logits, old = A([0.5, -1.0, 0.2]), jnp.log(A([0.2, 0.3, 0.5]))
    exact = slope(lambda z: jax.nn.softmax(z) * (jax.nn.log_softmax(z) - old), logits)
    same(
        slope(lambda z: jnp.exp(old) * losses.mdpo(jax.nn.log_softmax(z), old, 0.0, 0.75), logits),
        4 * exact,
    )
    same(slope(lambda z: losses.reverse_kl(jax.nn.log_softmax(z), 0 * old, old), logits), exact)


def test_a_distilled_tokens_weight_is_a_constant():
    same(slope(lambda x: losses.reverse_kl(x, OLD, 2 * OLD)), jnp.exp(NEW - OLD) * (NEW - 2 * OLD))


def test_the_weight_of_a_stale_token_stays_as_it_was_before_the_update():
    sampler, old, new = np.log(np.float32([[0.2], [0.3], [0.33]]))
    same(jax.jit(losses.importance_weighted_clip)(new, old, sampler, 1.0, np.ones(1, bool)), -1.5 * 1.1)


def test_igpo_discounts_later_turns():
    # Gains of 0.5 and 0 and outcomes of 1 and 0.5 have the mean 0.5, and the sample variance 1/6.
    beliefs, ids = np.log([[[0.25, 0.75], [0.25, 0.25]]]), np.tile([0, 1], (1, 2, 1))
    gains = jax.jit(lambda *x: advantages.igpo(*x, gamma=0.5))
    same(gains(beliefs, np.float32([[1, 0.5]]), 0.0 * ids, ids >= 0, ids), 6**0.5 * np.array([[0.25, 0.5], [-0.5, 0]]))


def test_tpos_similarities_get_no_gradient():
    def loss(hidden):
        return losses.tpo(NEW, OLD, hidden, MASK, 0 * MASK, A([[1.0, 0, 0.5, 0]]), steps=1).sum()

    value, slopes = jax.jit(jax.value_and_grad(loss))(np.random.default_rng(0).random((1, 4, 4, 2), np.float32))
    assert value > 0 and not slopes.any()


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


def test_rover():
    mask = A([True, True, False])
    found = losses.rover(A([0.5, 0.25, 0]), 0.0, A([9, 0.5, 9]), 0.0, 1.0 * mask, mask)
    same(found, [1, 0.5625, 0])


def test_pacs():
    correct, rises = [True, False, False, False], np.asarray((NEW - OLD).sum(-1))[0]
    scores = [rises[i] - np.delete(rises, i).mean() for i in range(4)]
    expected = [
        2 * math.log1p(math.exp(-s)) if c else 2 / 3 * math.log1p(math.exp(s))
        for s, c in zip(scores, correct, strict=True)
    ]
    same(losses.pacs(NEW, OLD, A([correct]), MASK), expected)


def test_drpo():
    s, w = np.asarray(NEW.sum(-1) / MASK.sum(-1))[0], np.exp((1 - np.arange(1, 5) / 4) / 0.1)
    expected = (w[0] * s[0] + w[2] * s[2]) / (w[0] + w[2]) - 10 * np.log(np.exp(s[[1, 3]] / 10).mean())
    same(losses.drpo(NEW, CORRECT, MASK, 4), -expected)
    same(losses.drpo(NEW, YES, MASK, 4), 0)
    at, weights = OLD - 0.3 * MASK, losses.token_mean(MASK)
    excess = losses.drpo_excess_kl(at, OLD, MASK)
    whole = slope(lambda x: jnp.maximum((weights * (OLD - x)).sum() - 1e-4, 0) ** 2 / 2, at)
    same(slope(lambda x: weights * losses.drpo_kl_hinge(x, OLD, excess), at), whole)


def test_copg_on_its_own_samples_is_rloo_with_the_kl_in_the_reward_and_so_is_p3o():
    rewards = A([[1.0, 0, 0.5, 0]])
    shaped = _online.less_kl(rewards, NEW, OLD, MASK, beta=0.3)
    rloo = -losses.sequence_sum(MASK) * advantages.leave_one_out(shaped)[..., None]
    same(slope(lambda x: losses.copg(x, OLD, rewards, MASK, beta=0.3)), 2 * rloo)
    same(slope(lambda x: losses.p3o(x, NEW, shaped, MASK)), rloo)
    ahead = NEW + 0.3 * MASK * A([[1.0, 0, 0, 0]])[..., None]
    same(slope(lambda x: losses.p3o(x, NEW, A([[1.0, 0, 0, 0]]), MASK), ahead), 0)


def test_length_rewards():
    same(advantages.laser_length_bonus(1.0 * CORRECT, CORRECT, MASK, 4), [[1.5, 0, 1, 0]])
    same(advantages.kimi_length_penalty(0.0, CORRECT, YES, MASK, 1, weight=6), [[3, 0, -1, -3]])
    first, memory = advantages.hapo_length_reward(
        jnp.full(2, jnp.inf), 0.0, CORRECT, YES.at[0, 0].set(False), MASK, A([1])
    )
    same(first, 0)
    same(memory, [np.inf, 3])
    same(advantages.hapo_length_reward(A([2.0]), 0.0, CORRECT, YES, MASK, A([0]))[0], [[0.5**0.5, 0, -0.7, -1]])
    same(advantages.preference_as_reward(A([[math.log(3)]]), A([[0, math.log(3), np.nan]])), 0.625)


def test_self_bleu():
    grams = _shaping.ngram_counts
    most = {gram: count for order in grams("abcdef") for gram, count in order.items()}
    assert _shaping.bleu(grams("abcdef"), most, [6]) == pytest.approx(1)
    assert _shaping.bleu(grams("xyz"), most, [6]) == 0
    precisions = np.cumprod([4 / 5, 3 / 4, 2 / 3, 1 / 2, 0.1])
    expected = math.exp(1 - 6 / 5) * np.mean([precisions[n - 1] ** (1 / n) for n in (3, 4, 5)])
    assert _shaping.bleu(grams("abcdx"), most, [6]) == pytest.approx(expected)


def test_schedules_and_the_hint_rate():
    steps = A([1, 6, 11, 21, 99])
    same(losses.chord_schedule(steps, peak=0.9, valley=0.1, warmup=10, decay=20), [0, 0.45, 0.9, 0.5, 0.1])
    same(slope(lambda x: losses.chord_imitation(x, phi=True), jnp.log(A([0.2]))), -0.16)
    same(losses.convex_kl(0.0, 0.0, 1.0, A([50, 51, 61, 999])) / losses.kl(0.0, 1.0), [1, 0.9, 0.8, 0.5])
    rates = np.array([0.1, 0.5, 0.7, 0.9])
    assert _guidance.hint_rate_for(0.5, rates, 1 / (1 + np.exp(-8 * (rates - 0.6)))) == pytest.approx(0.6, abs=0.03)
    assert (
        _guidance.hint_rate_for(0.5, rates, np.ones(4)) < 0.05
        and _guidance.hint_rate_for(0.5, rates, np.zeros(4)) > 0.95
    )


def test_a_multiplier_grows_while_its_reward_is_short_of_the_threshold():
    parts, values = jnp.full((1, 4, 2), 0.5), jnp.zeros((1, 4, 4, 3))
    (mixed, returns), memory = advantages.lagrangian(
        jnp.zeros((2, 2)), parts, 2 * parts, values, OLD + MASK, OLD, MASK, thresholds=(0.9, 0.1), beta=0.1
    )
    same(returns[0, 1, :2], [[0.5, 0.5, -0.2], [0.5, 0.5, -0.1]])
    same(mixed, advantages.whiten(returns[..., 2], MASK))  # both rewards are constant, so only the KL penalty is left
    same(memory[0], [0.01, -0.01])


def test_hypervolume():
    front = A([[1.0, 3], [3, 1], [0, 0]])
    same([advantages.hypervolume_contribution(A(x), front) for x in ([2.0, 2], [1.0, 2], [4.0, 4])], [1, 0, 11])
    memory, ones = advantages.hypervolume_scaling.init_memory(2), jnp.ones((1, 1, 2))
    for step, score in enumerate([0.0, 1, 0], 1):
        (rewards, _), memory = advantages.hypervolume_scaling(memory, 1.0, score * ones, ones, A(step), every=2)
    same(rewards, 0.5 + 1.5 * math.tanh(0.25))
