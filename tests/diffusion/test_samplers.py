"""The samplers against exact values: for Gaussian data, the best network is known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from rljax import UsageError
from rljax.diffusion import Diffusion, Flow, Gaussian, Sampler, denoising_error, guided

DETERMINISTIC = dict(noise=0.0)
DANCE_GRPO = dict(noise=0.3, growing=False)
FLOW_GRPO = dict(noise=0.7, growing=True)


def velocity(mean, spread):
    """The exact flow to N(mean, spread^2)."""

    def predict(x, time):
        t = time[:, None] / 1000
        return -mean + (t - (1 - t) * spread**2) * (x - (1 - t) * mean) / ((1 - t) ** 2 * spread**2 + t**2)

    return predict


def drawn(sampler, predict, rows=200, numbers=1000):
    first = jax.random.normal(jax.random.key(0), (rows, numbers))
    return np.asarray(sampler.samples(predict, Flow(), first, jax.random.split(jax.random.key(1), rows)))


def exact_moments(sampler, predict):
    """Every step is affine in x, so a mean and a variance can be carried through without sampling."""

    def advance(moments, times):
        mean, variance = moments
        x = jnp.stack([mean, mean + 1])[:, None]
        step = sampler.transition(predict, Flow(), x, jnp.full(2, times[0]), jnp.full(2, times[1]))
        slope = step.mean[1, 0] - step.mean[0, 0]
        return (step.mean[0, 0], slope**2 * variance + step.deviation[0] ** 2), None

    (mean, variance), _ = jax.lax.scan(advance, (0.0, 1.0), (sampler.times[:-1], sampler.times[1:]))
    return float(mean), float(variance) ** 0.5


@pytest.mark.parametrize(
    ("steps", "deviations"), [(10, (0.431, 0.441, 0.479)), (40, (0.481, 0.485, 0.496)), (400, (0.499, 0.497, 0.500))]
)
def test_few_steps_narrow_a_flows_samples_by_known_amounts(steps, deviations):
    for settings, deviation in zip((DETERMINISTIC, DANCE_GRPO, FLOW_GRPO), deviations, strict=True):
        moments = exact_moments(Sampler(steps, **settings), velocity(2.0, 0.5))
        assert moments == pytest.approx((2.0, deviation), abs=2.5e-3)  # the table is of 200,000 samples


def test_samples_have_those_moments():
    samples = drawn(Sampler(10, **FLOW_GRPO), velocity(2.0, 0.5))
    assert (samples.mean(), samples.std()) == pytest.approx((2.0, 0.479), abs=4e-3)


@pytest.mark.parametrize("weight", [0.0, 0.5, 1.0, 2.0])
def test_rlg_between_two_gaussians_moves_the_mean_by_its_weight(weight):
    blend = guided(velocity(0.0, 1.0), velocity(1.0, 1.0), weight)
    assert exact_moments(Sampler(400, **DETERMINISTIC), blend) == pytest.approx((weight, 1.0), abs=5e-3)


def test_a_diffusion_step_is_the_formula():
    alphas = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    now = alphas[299]
    then = alphas[199]
    x = np.array([[0.5, 3.0]])
    noise = np.array([[0.2, -0.4]])
    clean = np.clip((x - (1 - now) ** 0.5 * noise) / now**0.5, -1, 1)
    deviation = 0.5 * ((1 - then) / (1 - now) * (1 - now / then)) ** 0.5
    mean = then**0.5 * clean + (1 - then - deviation**2) ** 0.5 * noise

    def predict(x, time):
        assert time == 299
        return noise

    step = Sampler(eta=0.5).transition(predict, Diffusion(clip=1.0), x, jnp.array([0.3]), jnp.array([0.2]))
    np.testing.assert_allclose(step.mean, mean, rtol=1e-5)
    np.testing.assert_allclose(step.deviation, [deviation], rtol=1e-5)


@pytest.mark.parametrize("process", [Diffusion(), Diffusion(velocity=True), Flow()])
def test_the_exact_network_for_one_point_has_no_error_and_samples_it(process):
    def predict(x, time):
        if isinstance(process, Flow):
            return (x - 3) / (time[:, None] / 1000)
        alpha = jnp.cumprod(1 - jnp.linspace(1e-4, 0.02, 1000))[time.astype(int)][:, None]
        noise = (x - 3 * alpha**0.5) / (1 - alpha) ** 0.5
        return alpha**0.5 * noise - (1 - alpha) ** 0.5 * 3 if process.velocity else noise

    noise = jax.random.normal(jax.random.key(0), (3, 2))
    errors = denoising_error(predict, process, jnp.full((3, 2), 3.0), noise, jnp.array([0.1, 0.5, 1.0]))
    np.testing.assert_allclose(errors, 0, atol=1e-7)
    samples = Sampler(5, noise=0.0).samples(predict, process, noise, jax.random.split(jax.random.key(1), 3))
    np.testing.assert_allclose(samples, 3, atol=1e-3)


@pytest.mark.parametrize("summed", [False, True])
def test_a_paths_log_probabilities_are_those_of_its_steps(summed):
    sampler = Sampler(4, summed=summed, shift=3.0)
    np.testing.assert_allclose(sampler.times, [1, 0.9, 0.75, 0.5, 0])
    first = jax.random.normal(jax.random.key(0), (2, 3))
    keys = jax.random.split(jax.random.key(1), 2)
    paths = sampler.paths(lambda x, time: 0.5 * x, Diffusion(), first, keys)
    for index in range(3):
        times = [jnp.full(2, time) for time in sampler.times[index : index + 2]]
        step = sampler.transition(lambda x, time: 0.5 * x, Diffusion(), paths.states[:, index], *times)
        densities = scipy.stats.norm.logpdf(paths.states[:, index + 1], step.mean, step.deviation[:, None])
        np.testing.assert_allclose(paths.logprobs[:, index], densities.sum(1) / (1 if summed else 3), rtol=1e-4)
    assert not paths.deviations[:, -1].any() and not paths.logprobs[:, -1].any()
    alone = sampler.samples(lambda x, time: 0.5 * x, Diffusion(), first[1:], keys[1:])
    np.testing.assert_allclose(alone, paths.states[1:, -1], rtol=1e-5)


def test_the_gradient_of_a_sampled_steps_log_probability_is_the_score():
    # Through the sample too, it would be 0: the sample moves with the mean.
    def logprob(mean):
        step = Gaussian(mean, jnp.array([0.5]))
        return Sampler(summed=True).logprobs(step, step.draw(jnp.array([[1.0, -2.0]])))[0]

    np.testing.assert_allclose(jax.jit(jax.grad(logprob))(np.float32([[3, 4]])), [[1 / 0.5, -2 / 0.5]])


@pytest.mark.parametrize("settings", [dict(steps=0), dict(eta=1.5), dict(noise=-1.0), dict(shift=0.0)])
def test_a_sampler_refuses_settings_that_mean_nothing(settings):
    with pytest.raises(UsageError, match=next(iter(settings)).rstrip("s")):
        Sampler(**settings)
