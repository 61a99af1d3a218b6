"""The denoisers' losses, advantages and rewards, against slow forms written from their papers."""

import collections
import io
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
import scipy.linalg

from rljax import advantages, losses, rewards
from rljax.advantages._denoising import no_recent_rewards
from rljax.data.samples import Examples
from rljax.rewards import pictures

RNG = np.random.default_rng(0)


def softplus(x):
    return np.logaddexp(0, x)


def test_ddpo_standardises_by_a_prompts_last_16_rewards_and_until_then_by_the_batch():
    history = collections.defaultdict(lambda: collections.deque(maxlen=16))
    memory = no_recent_rewards(3)
    prompts = np.array([2, 0, 2])
    stage = jax.jit(advantages.per_prompt)
    for _ in range(6):
        scores = RNG.standard_normal((3, 4)).astype(np.float32) + prompts[:, None]
        valid = RNG.random((3, 4)) < 0.9
        for prompt, row, counts in zip(prompts, scores, valid, strict=True):
            history[prompt].extend(row[counts])
        pools = [history[prompt] if len(history[prompt]) == 16 else scores[valid] for prompt in prompts]
        expected = [(row - np.mean(pool)) / (np.std(pool) + 1e-6) for row, pool in zip(scores, pools, strict=True)]
        found, memory = stage(scores, valid, prompts, memory)
        np.testing.assert_allclose(found, np.where(valid, expected, 0), atol=1e-5)
    assert len(history[0]) == 16


def test_flow_grpo_divides_by_the_batchs_deviation_or_the_groups():
    scores = np.array([[0.0, 2.0], [10.0, 16.0]])
    valid = np.ones((2, 2), bool)
    np.testing.assert_allclose(advantages.flow_grpo(scores, valid), np.array([[-1, 1], [-3, 3]]) / 41**0.5, rtol=1e-3)
    np.testing.assert_allclose(advantages.flow_grpo(scores, valid, whole_batch=False, clip=0.5), [[-0.5, 0.5]] * 2)


def test_flow_grpos_deviation_is_of_the_valid_rewards_alone():
    scores = np.array([[0.0, 2.0, 99.0], [10.0, 16.0, 99.0]])
    found = jax.jit(advantages.flow_grpo)(scores, scores < 99)
    np.testing.assert_allclose(found, np.array([[-1, 1, 0], [-3, 3, 0]]) / 41**0.5, rtol=1e-3)


def test_dance_grpo_standardises_and_clips_each_reward_before_its_weight():
    parts = RNG.standard_normal((2, 5, 2)) * [1, 100]
    by_reward, total = advantages.dance_grpo(parts, np.ones((2, 5, 2)) * [2, -1], np.ones((2, 5, 3), bool), clip=1.0)
    expected = np.clip((parts - parts.mean(1, keepdims=True)) / parts.std(1, ddof=1, keepdims=True), -1, 1) * [2, -1]
    np.testing.assert_allclose(by_reward[:, :, 1], expected, atol=1e-5)
    np.testing.assert_allclose(total, expected.sum(-1), atol=1e-5)
    kept = advantages.extremes(jnp.array([9.0, 0, 3, 1, 2]), jnp.array([False, True, True, True, True]), keep=2)
    assert kept.tolist() == [False, True, True, False, False]


def test_prdp_takes_the_worse_of_the_plain_and_the_clipped_error():
    new, old, ref = RNG.standard_normal((3, 4, 3)).astype(np.float32)
    scores = RNG.standard_normal(4)
    mask = np.array([[1, 1, 0]] * 3 + [[0, 0, 0]], bool)
    plain = (new - ref)[:, :2].sum(1)
    clipped = np.clip(new - ref, old - ref - 0.3, old - ref + 0.3)[:, :2].sum(1)
    errors = [
        max((q[a] - q[b] - (scores[a] - scores[b]) / 2) ** 2 for q in (plain, clipped))
        for a, b in itertools.combinations(range(3), 2)
    ]
    assert losses.prdp(new, old, ref, scores, mask, beta=2.0, clip=0.3) == pytest.approx(np.mean(errors), rel=1e-5)


def test_prdp_stops_a_step_that_has_passed_its_clip_however_small_beta_is():
    zeros = jnp.zeros((2, 1))
    slopes = jax.grad(losses.prdp)(jnp.array([[3e-4], [0]]), zeros, zeros, jnp.array([-59.0, -60]), zeros == 0)
    assert slopes[0, 0] == 0 and slopes[1, 0] == pytest.approx(2 / 3e-5)


def test_the_preference_losses_are_those_of_the_errors():
    errors, of_reference = RNG.random((2, 2, 8))
    winner, loser = errors - of_reference
    found = float(losses.diffusion_dpo(-errors, -of_reference, beta=6.0))
    assert found == pytest.approx(softplus(3 * (winner - loser)).mean(), rel=1e-5)
    assert losses.seppo(-errors, -of_reference, beta=6.0, flips=False) == pytest.approx(found, rel=1e-5)
    sign = np.where(winner < 0, 1, -1)
    assert len(set(sign)) == 2
    expected = softplus(3 * (winner - sign * loser)).mean()
    assert losses.seppo(-errors, -of_reference, beta=6.0) == pytest.approx(expected, rel=1e-5)


def scored(reward, samples, **arguments):
    return np.array(reward(samples=list(samples), **arguments))


@pytest.mark.parametrize("count", [3, 40])  # with fewer samples than numbers, their covariance is singular
def test_the_frechet_reward_is_minus_the_distance_between_two_gaussians(count):
    exemplars = RNG.standard_normal((50, 4)).astype(np.float32) * [1, 2, 3, 4]
    samples = RNG.standard_normal((count, 4)).astype(np.float32) + 1
    ours = np.cov(samples.T)
    theirs = np.cov(exemplars.T)
    root = scipy.linalg.sqrtm(theirs)
    shared = np.sqrt(np.linalg.eigvalsh(root @ ours @ root).clip(0)).sum()
    distance = np.square(samples.mean(0) - exemplars.mean(0)).sum() + np.trace(ours + theirs) - 2 * shared
    found = scored(rewards.frechet_closeness, samples, training_set=Examples([""] * 50, list(exemplars)))
    assert found.mean() == pytest.approx(-distance, rel=1e-4)


def test_the_vendi_reward_counts_directions_and_pays_the_odd_one_out():
    assert scored(rewards.vendi_diversity, np.eye(3)).mean() == pytest.approx(3)
    found = scored(rewards.vendi_diversity, [[1.0, 0], [2, 0], [3, 0], [0, 1]])
    assert found.mean() == pytest.approx(np.exp(-0.75 * np.log(0.75) - 0.25 * np.log(0.25))) and found.argmax() == 3


def test_a_set_reward_that_is_a_mean_gives_each_sample_its_own_part():
    found = scored(rewards.of_set(lambda samples: np.mean(samples)), [0.0, 3.0, 6.0])
    np.testing.assert_allclose(found, [3 - 4.5, 3, 3 + 4.5])  # 3 / 2 times each one's distance from the mean


def test_compressibility_is_minus_the_kilobytes_of_a_jpeg():
    noise = PIL.Image.fromarray(RNG.integers(256, size=(32, 32, 3), dtype=np.uint8))
    file = io.BytesIO()
    noise.save(file, "JPEG", quality=95)
    rough, flat = rewards.compressibility([noise, PIL.Image.new("RGB", (32, 32))])
    assert rough == -len(file.getvalue()) / 1000 < flat


def test_the_classifier_gives_the_probability_of_each_samples_own_prompt():
    examples = Examples(["up", "down"] * 40, list(np.tile([[2.0], [-2.0]], (40, 1)).astype(np.float32)))
    up, down, wrong = rewards.class_probability(["up", "down", "down"], np.array([[2.0], [-2], [2]]), examples)
    assert min(up, down) > 0.8 and wrong == pytest.approx(1 - up)


def test_siglip_compares_each_picture_with_its_own_sentence(monkeypatch):
    class Colours:
        def embed_texts(self, texts):
            return np.eye(3)[[["so red", "so green"].index(text) for text in texts]]

        def embed_images(self, images):
            return np.array([image.getpixel((0, 0)) for image in images]) / 255

    monkeypatch.setattr(pictures, "_siglip", lambda name: Colours())
    red = PIL.Image.new("RGB", (2, 2), "red")
    assert rewards.siglip_likeness(["red", "green"], [red, red], text="so {}", model="colours") == [1, 0]
