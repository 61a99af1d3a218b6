"""The online losses, each against a case worked by hand, or a slow form written from its paper."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from formulas import CORRECT, MASK, NEW, OLD, SIGNED, YES, advantages, losses, same, slope

A = jnp.array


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


def test_tpos_similarities_get_no_gradient():
    def loss(hidden):
        return losses.tpo(NEW, OLD, hidden, MASK, 0 * MASK, A([[1.0, 0, 0.5, 0]]), steps=1).sum()

    value, slopes = jax.jit(jax.value_and_grad(loss))(np.random.default_rng(0).random((1, 4, 4, 2), np.float32))
    assert value > 0 and not slopes.any()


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
    shaped = advantages.sequence_kl_penalty(rewards, NEW, OLD, MASK, beta=0.3)
    rloo = -losses.sequence_sum(MASK) * advantages.leave_one_out(shaped)[..., None]
    same(slope(lambda x: losses.copg(x, OLD, rewards, MASK, beta=0.3)), 2 * rloo)
    same(slope(lambda x: losses.p3o(x, NEW, shaped, MASK)), rloo)
    ahead = NEW + 0.3 * MASK * A([[1.0, 0, 0, 0]])[..., None]
    same(slope(lambda x: losses.p3o(x, NEW, A([[1.0, 0, 0, 0]]), MASK), ahead), 0)


def test_the_schedules_of_chord_and_remix():
    steps = A([1, 6, 11, 21, 99])
    same(losses.chord_schedule(steps, peak=0.9, valley=0.1, warmup=10, decay=20), [0, 0.45, 0.9, 0.5, 0.1])
    same(slope(lambda x: losses.chord_imitation(x, phi=True), jnp.log(A([0.2]))), -0.16)
    same(losses.convex_kl(0.0, 0.0, 1.0, A([50, 51, 61, 999])) / losses.kl(0.0, 1.0), [1, 0.9, 0.8, 0.5])
