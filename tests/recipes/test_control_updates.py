"""One round of each control agent on linear networks, against its paper's losses differentiated numerically."""

import dataclasses
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rljax.control import ActionSpec, ArraySpec, Descent, Net, Spec, Transitions
from rljax.control._scales import Moments, Scales
from rljax.control.networks import Categorical, Gaussian
from rljax.control.specs import ActionPart
from rljax.recipes import control

DISCRETE = Spec(ArraySpec((2,)), ActionSpec.of(ActionPart(np.array(0), np.array(1))))
CONTINUOUS = Spec(ArraySpec((2,)), ActionSpec.of(ActionPart(-np.ones(1), np.ones(1))))
RATE, NOISE = 0.1, 0.7
DESCENT = Descent(dict(rate=RATE, learning_rate=RATE, clip_norm=0.0), optax.sgd(RATE))


def drawn(seed, *shape):
    return 0.5 * np.random.default_rng(seed).standard_normal(shape)


OBS, NEXT, ACTION, REWARD = 2 * drawn(0, 6, 2), 2 * drawn(1, 6, 2), np.tanh(drawn(2, 6, 1)), drawn(3, 6)
CHOICE, DISCOUNT = np.array([0, 1, 1, 0, 1, 0]), np.array([0.9, 0, 0.81, 0.9, 0, 0.9])
BATCH = Transitions(OBS, ACTION, REWARD, NEXT, DISCOUNT == 0, None, None, {"discount": DISCOUNT})


@pytest.fixture(autouse=True)
def fixed_noise(monkeypatch):
    monkeypatch.setattr(jax.random, "normal", lambda key, shape: jnp.full(shape, NOISE))


@dataclasses.dataclass(frozen=True)
class Module:
    fn: object

    def run(self, params, variables, inputs, training):
        return self.fn(params["w"], *inputs), variables


def net(w, target=None, fn=lambda w, *inputs: jnp.concatenate(inputs, -1) @ w):
    params = {"w": np.float32(w)}
    moments = DESCENT.transformation.init(params)
    return Net(Module(fn), params, moments, None if target is None else {"w": np.float32(target)})


def learned(agent, state, batch=BATCH, round=0):
    given = dict(fresh=batch, memory=(), replay=1, data=None, expert=None, round=round, optimizer=DESCENT)
    fns = dict(sample=lambda *_: batch, windows=lambda *_: batch, shared=lambda x, _: x)
    return jax.jit(lambda x: agent.learn(x, types.SimpleNamespace(**given, **fns), jax.random.key(0))[0])(state)


def descended(loss, w, scale=1.0):
    nudges = 1e-6 * np.eye(np.size(w)).reshape(np.size(w), *np.shape(w))
    return w - scale * RATE * np.reshape([(loss(w + x) - loss(w - x)) / 2e-6 for x in nudges], np.shape(w))


def assert_weights(found, w, target=None):
    np.testing.assert_allclose(found.params["w"], w, atol=2e-5)
    if target is not None:
        np.testing.assert_allclose(found.delayed["w"], target, atol=2e-5)


def q_of(w, obs, action):
    """[critics, N, outputs]."""
    return np.concatenate([obs, action], -1) @ w


def log_density(x, mean, log_std):
    return -0.5 * ((x - mean) / np.exp(log_std)) ** 2 - log_std - 0.5 * math.log(2 * math.pi)


def squashed(w, obs):
    mean, spread = (obs @ w).T
    log_std = -5 + 7 * (np.tanh(spread) + 1) / 2
    x = mean + np.exp(log_std) * NOISE
    return np.tanh(x)[:, None], log_density(x, mean, log_std) - np.log(1 - np.tanh(x) ** 2)


def soft_actor(actor, critic, alpha, combine):
    def loss(w):
        action, logprob = squashed(w, OBS)
        return np.mean(alpha * logprob - combine(q_of(critic, OBS, action)[..., 0], 0))

    return descended(loss, actor)


def temperature(actor, alpha, target, scale=1.0):
    return descended(lambda w: -np.exp(w) * np.mean(squashed(actor, OBS)[1] + target), math.log(alpha), scale)


@pytest.mark.parametrize(("round", "copied"), [(3, False), (4, True)])
def test_dqn(round, copied):
    q, target, rows = drawn(4, 2, 2), drawn(5, 2, 2), np.arange(6)
    y = REWARD + DISCOUNT * (NEXT @ target)[rows, (NEXT @ q).argmax(-1)]
    expected = descended(lambda w: np.mean(((OBS @ w)[rows, CHOICE] - y) ** 2), q)
    agent = control.DQN(DISCRETE, None, target_every=5)
    found = learned(agent, {"q": net(q, target)}, BATCH._replace(action=CHOICE), round)
    assert_weights(found["q"], expected, expected if copied else target)


def test_sac():
    actor, critic, target = drawn(4, 2, 2), drawn(5, 2, 3, 1), drawn(6, 2, 3, 1)
    state = {"actor": net(actor), "critic": net(critic, target), "log_alpha": net(math.log(0.3), fn=lambda w: w)}
    found = learned(control.SAC(CONTINUOUS, None, polyak=0.2, entropy_scale=0.5), state)

    action, logprob = squashed(actor, NEXT)
    y = REWARD + DISCOUNT * (q_of(target, NEXT, action)[..., 0].min(0) - 0.3 * logprob)
    critic = descended(lambda w: ((q_of(w, OBS, ACTION)[..., 0] - y) ** 2).sum() / 6, critic)
    assert_weights(found["critic"], critic, 0.8 * target + 0.2 * critic)
    assert_weights(found["actor"], soft_actor(actor, critic, 0.3, np.min))
    assert_weights(found["log_alpha"], temperature(actor, 0.3, -0.5))


def test_dsac_t():
    actor, old_actor, critic, target = drawn(4, 2, 2), drawn(7, 2, 2), drawn(5, 2, 3, 2), drawn(6, 2, 3, 2)
    state = {"actor": net(actor, old_actor), "critic": net(critic, target), "spread": np.float32([0, 0.2])}
    state["log_alpha"] = net(math.log(0.3), fn=lambda w: w)
    found = learned(control.DSACT(CONTINUOUS, None, polyak=0.2, updates=1), state)

    def estimates(w, obs=OBS, action=ACTION):
        outputs = q_of(w, obs, action)
        return outputs[..., 0], np.logaddexp(0, outputs[..., 1])

    action, logprob = squashed(old_actor, NEXT)
    later, widths = estimates(target, NEXT, action)
    y = REWARD + DISCOUNT * (later.min(0) - 0.3 * logprob)
    z = y + DISCOUNT * np.where(later[0] < later[1], widths[0], widths[1]) * NOISE
    q, deviation = estimates(critic)
    bound = np.array([[deviation[0].mean()], [0.8 * 0.2 + 0.2 * deviation[1].mean()]])  # the first has no past
    weights = np.clip(bound**2 / (deviation**2 + 0.1), 0.1, 10)
    slope = (deviation**2 - np.clip(z - q, -3 * bound, 3 * bound) ** 2 / 2) / (deviation + 0.1)
    critic = descended(
        lambda w: (weights * ((estimates(w)[0] - y) ** 2 / 2 + estimates(w)[1] * slope)).sum() / 6, critic
    )
    np.testing.assert_allclose(found["spread"], bound[:, 0], rtol=1e-5)
    assert_weights(found["critic"], critic, 0.8 * target + 0.2 * critic)
    improved = soft_actor(actor, critic, 0.3, np.min)
    assert_weights(found["actor"], improved, 0.8 * old_actor + 0.2 * improved)
    assert_weights(found["log_alpha"], temperature(actor, 0.3, -1, scale=3))


@pytest.mark.parametrize(("round", "scale"), [(1, 0), (2, 0.5)])
def test_residual(round, scale):
    base, actor, old_actor = drawn(8, 2, 1), drawn(4, 3, 1), drawn(7, 3, 1)
    critic, target = drawn(5, 2, 3, 1), drawn(6, 2, 3, 1)
    state = {"actor": net(actor, old_actor), "critic": net(critic, target)}
    state["base"] = net(base, fn=lambda w, obs: Gaussian(obs @ w, 0.0))
    settings = dict(updates=1, critics=2, polyak=0.2, reach=0.4, noise=0.5, actor_scale=0.5, critic_rounds=2)
    found = learned(control.Residual(CONTINUOUS, None, **settings), state, round=round)

    def corrected(w, obs, noise=0.0):
        return np.clip(obs @ base + 0.4 * np.tanh(np.concatenate([obs, obs @ base], -1) @ w) + noise, -1, 1)

    y = REWARD + DISCOUNT * q_of(target, NEXT, corrected(old_actor, NEXT, 0.3))[..., 0].min(0)
    critic = descended(lambda w: ((q_of(w, OBS, ACTION)[..., 0] - y) ** 2).sum() / 6, critic)
    actor = descended(lambda w: -q_of(critic, OBS, corrected(w, OBS)).mean(), actor, scale)
    assert_weights(found["critic"], critic, 0.8 * target + 0.2 * critic)
    assert_weights(found["actor"], actor, 0.8 * old_actor + 0.2 * actor)


def test_iql():
    actor, value, critic, target = drawn(4, 2, 1), drawn(8, 2, 1), drawn(5, 2, 3, 1), drawn(6, 2, 3, 1)
    state = {"value": net(value), "critic": net(critic, target)}
    state["actor"] = net(actor, fn=lambda w, obs: Gaussian(obs @ w, jnp.zeros(1)))
    found = learned(control.IQL(CONTINUOUS, None, expectile=0.8, beta=9.0, polyak=0.2), state)

    q = q_of(target, OBS, ACTION).min(0)
    value = descended(lambda w: np.mean(np.abs(0.8 - (q < OBS @ w)) * (q - OBS @ w) ** 2), value)
    weights = np.minimum(np.exp(9 * (q - OBS @ value)), 100)
    assert 0 < (weights == 100).sum() < 6
    y = REWARD + DISCOUNT * (NEXT @ value)[:, 0]
    critic = descended(lambda w: ((q_of(w, OBS, ACTION)[..., 0] - y) ** 2).sum() / 6, critic)
    assert_weights(found["value"], value)
    assert_weights(found["actor"], descended(lambda w: -np.mean(weights * log_density(ACTION, OBS @ w, 0)), actor))
    assert_weights(found["critic"], critic, 0.8 * target + 0.2 * critic)


def test_the_critics_of_f_dvl_and_recoil_and_the_scale_of_the_gumbel_loss():
    dvl = control.FDVL(CONTINUOUS, None, divergence="reverse_kl", temperature=2.0)
    slopes = jax.jit(jax.grad(dvl.value_loss))(np.float32([-2, 4]))
    np.testing.assert_allclose(slopes, np.expm1([-1, 2]) / 2 / 2 * math.exp(-2), rtol=1e-5)
    q, later = drawn(4, 2, 6), drawn(5, 6)
    assert dvl.critic_loss(q, BATCH, later) == pytest.approx(((q - REWARD - DISCOUNT * later) ** 2).sum() / 12)
    # The first three steps are the expert's, and the fifth terminates.
    y = [4, 4, 4, -2 + later[3] / 2, -4, -2 + later[5] / 2]
    found = jax.jit(control.ReCOIL(CONTINUOUS, None, gamma=0.5, bound=2.0).critic_loss)(q, BATCH, later)
    assert found == pytest.approx(((q - y) ** 2).sum() / 6)


def test_ppo():
    def log_policy(w):
        return OBS @ w[:, :2] - np.logaddexp.reduce(OBS @ w[:, :2], -1, keepdims=True)

    w, time = drawn(4, 2, 3), np.arange(6)
    old, valid = log_policy(w)[time, CHOICE] + drawn(5, 6), time != 4
    fields = OBS, CHOICE, REWARD, NEXT, time == 1, time == 3, valid, {"first": time == 0, "logprobs": old}
    steps = jax.tree.map(lambda x: jnp.asarray(x[:, None]), Transitions(*fields))
    state = {"net": net(w, fn=lambda w, memory, obs, first: (memory, Categorical(obs @ w[:, :2]), obs @ w[:, 2]))}
    settings = dict(gamma=0.9, lam=0.8, value_coef=0.3, entropy_coef=0.2, epochs=1, minibatches=1)
    found = learned(control.PPO(DISCRETE, None, **settings), state, steps)

    values, later = OBS @ w[:, 2], NEXT @ w[:, 2]
    credit = REWARD + 0.9 * np.array([values[1], 0, values[3], later[3], 0, later[5]]) - values
    credit[[0, 2]] += 0.9 * 0.8 * credit[[1, 3]]
    whitened = (credit - credit[valid].mean()) / credit[valid].std(ddof=1)

    def loss(w):
        ratio, entropy = np.exp(log_policy(w)[time, CHOICE] - old), -(np.exp(log_policy(w)) * log_policy(w)).sum(-1)
        gain = np.minimum(ratio * whitened, np.clip(ratio, 0.8, 1.2) * whitened)
        return (-gain + 0.3 * (OBS @ w[:, 2] - credit - values) ** 2 / 2 - 0.2 * entropy)[valid].mean()

    assert_weights(found["net"], descended(loss, w))


def test_a_decision_transformer_predicts_each_action_and_observation_and_the_next_return():
    def heads(w, steps):
        means = {"action": w[:1], "obs": w[1:3], "to_go": w[3:]}
        return {name: Gaussian(x * steps["time"][..., None], jnp.zeros(len(x))) for name, x in means.items()}

    w, time, valid = drawn(4, 4), np.arange(1.0, 7), np.arange(6) < 4
    steps = BATCH._replace(valid=valid, extras={"to_go": REWARD, "time": time})
    agent = control.DecisionTransformer(CONTINUOUS, None, state_coef=0.3, return_coef=0.2)
    found = learned(agent, {"net": net(w, fn=heads), "scale": 2.0}, jax.tree.map(lambda x: x[None], steps))

    def loss(w):
        means = time[:4, None] * w
        errors = means[:, 0] - ACTION[:4, 0], means[:, 1:3] - OBS[:4], means[:3, 3] - REWARD[1:4] / 2
        return sum(coef * np.mean(x**2) / 2 for coef, x in zip((1, 0.3, 0.2), errors, strict=True))

    assert_weights(found["net"], descended(loss, w))


def test_rewards_are_scaled_by_discounted_sums_within_episodes_and_both_observations_alike():
    ones, first = np.ones((4, 1), np.float32), np.arange(4)[:, None] == 2
    steps = Transitions(3 * ones, None, 2 * ones, 7 * ones, None, None, ones > 0, {"first": first})

    @jax.jit
    def scaled():
        scales, total = Scales(Moments(1.0, 4.0, 9.0), Moments.first()).with_rewards(steps, jnp.full(1, 8.0), 0.5)
        return scales.of_transitions(steps), total

    found, total = scaled()
    assert total == 3
    np.testing.assert_allclose(found.reward, 2 / np.std([6, 5, 2, 3]), rtol=1e-5)
    np.testing.assert_allclose([found.obs, found.next_obs], [ones, 3 * ones], rtol=1e-5)
