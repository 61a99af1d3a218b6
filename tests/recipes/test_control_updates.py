"""One round of each control agent on linear networks, against its paper's losses differentiated numerically."""

import dataclasses
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from ml_collections import ConfigDict

from rljax.control import ActionSpec, ArraySpec, Descent, Experience, Net, Spec, Transitions
from rljax.control._scales import Moments, Scales
from rljax.control.networks import Categorical, Gaussian
from rljax.control.specs import ActionPart
from rljax.recipes import control
from rljax.recipes.control.costs import LagrangianPPO, LagrangianSAC
from rljax.recipes.control.demonstrations import H2O
from rljax.recipes.control.goals import TD3, ForwardBackward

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


def test_td3():
    actor, old_actor, critic, target = drawn(4, 2, 1), drawn(7, 2, 1), drawn(5, 2, 3, 1), drawn(6, 2, 3, 1)
    state = {"actor": net(actor, old_actor), "critic": net(critic, target)}
    found = learned(TD3(CONTINUOUS, None, updates=1, polyak=0.2, target_noise=1.0, noise_limit=0.5), state)

    action = np.clip(np.tanh(NEXT @ old_actor) + 0.5, -1, 1)
    y = REWARD + DISCOUNT * q_of(target, NEXT, action)[..., 0].min(0)
    critic = descended(lambda w: ((q_of(w, OBS, ACTION)[..., 0] - y) ** 2).sum() / 6, critic)
    actor = descended(lambda w: -q_of(critic, OBS, np.tanh(OBS @ w))[0].mean(), actor)
    assert_weights(found["critic"], critic, 0.8 * target + 0.2 * critic)
    assert_weights(found["actor"], actor, 0.8 * old_actor + 0.2 * actor)


def test_forward_backward():
    def forward(w, *inputs, xp=np):
        return xp.concatenate(inputs, -1) @ w[:10].reshape(2, 5, 2)

    def both(w, *inputs):
        return inputs[0] @ w[10:] if len(inputs) == 1 else forward(w, *inputs, xp=jnp)

    def policy(w, obs):
        return np.tanh(np.concatenate([obs, tasks], -1) @ w)

    weights, target, actor, task = drawn(4, 12, 2), drawn(5, 12, 2), drawn(6, 4, 1), np.float32([1, -2])
    settings = dict(batch=6, task_size=2, state_tasks=1.0, orthonormality=0.3, polyak=0.2, noise=1.0, noise_limit=0.5)
    state = {"representation": net(weights, target, both), "actor": net(actor), "task": task}
    found = learned(ForwardBackward(CONTINUOUS, None, **settings), state)

    backward = NEXT @ weights[10:]
    np.testing.assert_allclose(found["task"], 0.8 * task + 0.2 * REWARD @ backward / 6, atol=2e-5)
    tasks = np.roll(backward, 1, 0)
    next_action = np.clip(policy(actor, NEXT) + 0.5, -1, 1)
    y = DISCOUNT[:, None] * (forward(target, NEXT, next_action, tasks) @ (NEXT @ target[10:]).T).min(0)
    others = ~np.eye(6, dtype=bool)

    def loss(w):
        b = NEXT @ w[10:]
        errors = [np.mean((m - y)[others] ** 2) / 2 - np.trace(m) / 6 for m in forward(w, OBS, ACTION, tasks) @ b.T]
        return sum(errors) + 0.3 * (np.mean((b @ b.T)[others] ** 2) - 2 * np.sum(b**2) / 6)

    weights = descended(loss, weights)
    assert_weights(found["representation"], weights, 0.8 * target + 0.2 * weights)
    noise = np.minimum(0.5, 1 - policy(actor, OBS))  # the gradient passes through the clipping

    def actor_loss(w):
        return -(forward(weights, OBS, policy(w, OBS) + noise, tasks) * tasks).sum(-1).min(0).mean()

    assert_weights(found["actor"], descended(actor_loss, actor))


def test_h2os_classifiers(monkeypatch):
    nothing = dict.fromkeys(["loss", "skipped_updates", "grad_norm"], np.zeros(()))
    monkeypatch.setattr(control.SAC, "learn", lambda self, state, experience, key: (state, nothing))

    def outputs(w, obs, action, next_obs):
        return jnp.concatenate([obs, action], -1) @ w[:3], jnp.concatenate([obs, action, next_obs], -1) @ w[3:]

    inputs = np.concatenate([OBS, ACTION, NEXT], -1) + 0.2 * NOISE

    def loss(w):  # the last three transitions are real
        prior = inputs[:, :3] @ w[:3]
        chances = 1 / (1 + np.exp(-np.stack([prior, prior + inputs @ w[3:]])))
        return -(np.log(1 - chances[:, :3]).sum() + np.log(chances[:, 3:]).sum()) / 3

    found = learned(H2O(CONTINUOUS, None, batch=6, input_noise=0.2), {"classifiers": net(drawn(4, 8), fn=outputs)})
    assert_weights(found["classifiers"], descended(loss, drawn(4, 8)))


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


# Methods that start from recorded episodes. Where the policy is a denoiser, a linear one stands in for it.

RETURNS, WHOLE, UNIFORM = 2 * drawn(9, 6), np.arange(6) != 5, -0.4
OFFSETS = np.float32([0.1, -0.1, 0.8])
SINGLE = ConfigDict(dict(chunk=1))


class Fixed(Experience):
    """Hands out `BATCH` for every draw."""

    def sample(self, *_):
        batch = BATCH
        for relabel in self.relabellings:
            batch = relabel(batch)
        return batch

    def chunks(self, *_):
        return BATCH._replace(action=ACTION[:, None], extras=BATCH.extras | {"whole": WHOLE})

    def returns(self, *_):
        return RETURNS


def from_data(agent, state):
    experience = Fixed(None, (), None, 1, None, 0, DESCENT, None, 0.9, lambda x, _: x)
    return jax.jit(lambda x: agent.learn(x, experience, jax.random.key(0))[0])(state)


@pytest.fixture
def fixed_uniform(monkeypatch):
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape, minval: jnp.full(shape, UNIFORM))


def with_linear_policy(method, **settings):
    """Its samples are `obs @ w` plus each of `OFFSETS`, and it imitates by a squared error."""

    class Linear(method):
        def proposals(self, net, obs, key, count=1):
            return (net(obs) + OFFSETS[:count])[..., None, None].clip(-1, 1)

        def denoising_loss(self, net, obs, chunks, key):
            return jnp.square(net(obs)[:, 0] - chunks[:, 0, 0])

    return Linear(CONTINUOUS, SINGLE, critics=2, updates=1, polyak=0.2, data_share=1.0, **settings)


def of_chunks(w, target=None):
    return net(w, target, fn=lambda w, obs, chunks: jnp.einsum("...i,cio->c...o", joined(obs, chunks), w))


def joined(obs, chunks):
    return jnp.concatenate([obs, chunks[..., 0, :]], -1)


def q_at(w, obs, actions):
    """[critics, N, M], of actions [N, M]."""
    return (obs @ w[:, :2]) + actions * w[:, 2:]


def proposed(actor, obs, count=3):
    return np.clip(obs @ actor + OFFSETS[:count], -1, 1)


def td_descended(critic, y, extra=lambda w: 0):
    return descended(lambda w: ((q_at(w, OBS, ACTION)[..., 0] - y) ** 2 + extra(w))[:, WHOLE].sum() / 5, critic)


@pytest.mark.parametrize("method", [control.CQL, control.CalQL])
def test_cql_and_cal_ql(method, fixed_uniform):
    actor, critic, target = drawn(4, 2, 2), drawn(5, 2, 3, 1), drawn(6, 2, 3, 1)
    state = {"actor": net(actor), "critic": of_actions(critic, target), "log_alpha": net(math.log(0.3), fn=lambda w: w)}
    settings = dict(finetune=False, samples=2, penalty=0.7, actor_scale=0.5, reward_scale=3.0, reward_bias=-1.0)
    found = from_data(method(CONTINUOUS, None, **settings), state)

    (now, now_logprob), (later, later_logprob) = squashed(actor, OBS), squashed(actor, NEXT)
    y = 3 * REWARD - 1 + DISCOUNT * q_at(target, NEXT, later)[..., 0].min(0)
    floor = RETURNS[:, None] if method is control.CalQL else -np.inf
    assert 0 < (q_at(critic, OBS, now) < RETURNS[:, None]).mean() < 1

    def loss(w):
        q = q_at(w, OBS, ACTION)[..., 0]
        own = np.exp(
            np.maximum(q_at(w, OBS, np.hstack([now, later])), floor) - np.stack([now_logprob, later_logprob], 1)
        )
        soft_most = np.log(2 * own.sum(-1) + 2 * np.exp(q_at(w, OBS, UNIFORM)[..., 0]) / 0.5)
        return ((q - y) ** 2 + 0.7 * (soft_most - q)).sum() / 6

    critic = descended(loss, critic)
    assert_weights(found["critic"], critic)
    assert_weights(found["actor"], (actor + soft_actor(actor, critic, 0.3, np.min)) / 2)
    assert_weights(found["log_alpha"], temperature(actor, 0.3, -1, scale=0.5))


def of_actions(w, target):
    return net(w, target, fn=lambda w, *inputs: jnp.einsum("...i,cio->c...o", jnp.concatenate(inputs, -1), w))


def test_expo():
    actor, old_actor, editor = drawn(4, 2, 1), drawn(7, 2, 1), drawn(8, 3, 2)
    critic, target = drawn(5, 2, 3, 1), drawn(6, 2, 3, 1)
    state = {"actor": net(actor, old_actor), "critic": of_chunks(critic, target)}
    state["editor"] = net(editor, fn=lambda w, obs, chunks: joined(obs, chunks) @ w)
    state["log_alpha"] = net(math.log(0.3), fn=lambda w: w)
    found = from_data(with_linear_policy(control.EXPO, samples=3, reach=0.4, actor_polyak=0.1), state)

    def edited(w, obs, action):
        change, logprob = squashed(w, np.hstack([obs, action]))
        return np.clip(action + 0.4 * change, -1, 1), logprob

    plain = proposed(actor, NEXT)
    edits = np.hstack([edited(editor, NEXT, plain[:, [i]])[0] for i in range(3)])
    values = q_at(target, NEXT, np.hstack([plain, edits])).min(0)
    assert (values.argmax(1) < 3).any() and (values.argmax(1) >= 3).any()
    critic = td_descended(critic, REWARD + DISCOUNT * values.max(1))
    assert_weights(found["critic"], critic, 0.8 * target + 0.2 * critic)
    actor = descended(lambda w: np.mean((OBS @ w - ACTION) ** 2), actor)
    assert_weights(found["actor"], actor, 0.9 * old_actor + 0.1 * actor)

    def editor_loss(w):
        action, logprob = edited(w, OBS, ACTION)
        return np.mean(0.3 * logprob - q_at(critic, OBS, action)[..., 0].mean(0))

    assert_weights(found["editor"], descended(editor_loss, editor))
    entropy = -edited(editor, OBS, ACTION)[1].mean()  # without log(0.4), which could put its target out of reach
    assert_weights(found["log_alpha"], descended(lambda w: np.exp(w) * (entropy + 0.5), math.log(0.3)))


@pytest.mark.parametrize("evaluation", ["iql", "cal_ql"])
def test_pa_rl(evaluation, fixed_uniform):
    actor, value, critic, target = drawn(4, 2, 1), drawn(8, 2, 1), drawn(5, 2, 3, 1), drawn(6, 2, 3, 1)
    state = {"actor": net(actor), "value": net(value), "critic": of_chunks(critic, target)}
    settings = dict(samples=3, kept=2, climbs=2, step_size=0.3, temperature=1e-6, actor_scale=0.5, penalty=0.7)
    found = from_data(with_linear_policy(control.PARL, evaluation=evaluation, **settings), state)

    def searched(critic, candidates):
        slope = critic[:, 2].mean()
        best = candidates.max(1) if slope > 0 else candidates.min(1)
        return np.clip(best + 2 * 0.3 * slope, -1, 1)[:, None]

    def penalty(w):
        own = np.hstack([searched(critic, proposed(actor, obs)) for obs in (OBS, NEXT)])
        q = q_at(w, OBS, ACTION)[..., 0]
        raised = np.exp(np.maximum(q_at(w, OBS, own), RETURNS[:, None])).sum(-1)
        return 0.7 * (np.log(2 * raised + 2 * np.exp(q_at(w, OBS, UNIFORM)[..., 0]) + np.exp(q)) - q)

    if evaluation == "iql":
        q = q_at(target, OBS, ACTION).min(0)
        value = descended(lambda w: np.mean((np.abs(0.7 - (q < OBS @ w)) * (q - OBS @ w) ** 2)[WHOLE]), value)
        critic = td_descended(critic, REWARD + DISCOUNT * (NEXT @ value)[:, 0])
    else:
        later = q_at(target, NEXT, searched(critic, proposed(actor, NEXT)))[..., 0].min(0)
        critic = td_descended(critic, REWARD + DISCOUNT * later, penalty)
    assert_weights(found["value"], value)
    assert_weights(found["critic"], critic, 0.8 * target + 0.2 * critic)
    chosen = searched(critic, np.hstack([proposed(actor, OBS), ACTION]))
    assert (chosen != searched(critic, proposed(actor, OBS))).any()  # the recorded action is sometimes the best
    assert_weights(found["actor"], descended(lambda w: np.mean((OBS @ w - chosen) ** 2), actor, 0.5))


def test_aloe():
    actor, critic, target = drawn(4, 2, 1), drawn(5, 2, 3, 1), drawn(6, 2, 3, 1)
    agent = with_linear_policy(control.ALOE, samples=2, beta=9.0, most_weight=1.6)
    found = from_data(agent, {"actor": net(actor), "critic": of_chunks(critic, target)})

    critic = td_descended(critic, REWARD + DISCOUNT * q_at(target, NEXT, proposed(actor, NEXT, 1))[..., 0].min(0))
    assert_weights(found["critic"], critic, 0.8 * target + 0.2 * critic)
    values = q_at(critic, OBS, proposed(actor, OBS, 2)).min(0).mean(1, keepdims=True)
    weights = np.minimum(np.exp(9 * (q_at(critic, OBS, ACTION).min(0) - values)), 1.6)
    assert 0 < (weights == 1.6).sum() < 6
    assert_weights(found["actor"], descended(lambda w: np.mean(weights * (OBS @ w - ACTION) ** 2), actor))


def velocity(w):
    """A flow whose velocity is `obs @ w` everywhere."""
    return net(w, fn=lambda w, *inputs: inputs[0] if len(inputs) == 1 else (inputs[2] @ w)[:, None])


FLOW = ConfigDict(dict(chunk=1, process="flow", denoising_steps=4))


@pytest.mark.parametrize("explore", [True, False])
def test_diffusion_ppo_tunes_only_the_last_steps_and_has_a_floor_only_while_it_explores(explore):
    base, actor = drawn(4, 2, 1), drawn(5, 2, 1)
    agent = control.DiffusionPPO(CONTINUOUS, FLOW, tuned_steps=3, least_deviation=0.2)
    state = {"base": velocity(base), "actor": velocity(actor)}
    states = jax.jit(lambda: agent.paths(state, OBS, jax.random.key(0), explore))()
    noise = 0.2 * NOISE * explore
    expected = NOISE - OBS @ base / 4 + noise + np.arange(4) * (noise - OBS @ actor / 4)
    np.testing.assert_allclose(states[..., 0, 0], expected, atol=1e-5)


def test_diffusion_ppo(monkeypatch):
    time, places = np.arange(6), np.array([0, 1, 1, 0, 1, 0])
    monkeypatch.setattr(jax.random, "choice", lambda *_, **__: jnp.asarray(time))
    monkeypatch.setattr(jax.random, "randint", lambda *_: jnp.asarray(places))
    actor, critic, states = drawn(4, 2, 1), drawn(5, 2, 1), drawn(6, 6, 3, 1, 1)
    fields = OBS, ACTION, REWARD, NEXT, time >= 0, time < 0, time >= 0, {"states": states, "place": 0 * time}
    steps = jax.tree.map(lambda x: jnp.asarray(x[:, None]), Transitions(*fields))
    settings = dict(tuned_steps=2, least_logprob_deviation=0.6, denoising_discount=0.5, updates=1, batch=6)
    agent = control.DiffusionPPO(CONTINUOUS, FLOW, critic_scale=2.0, **settings)
    found = learned(agent, {"actor": velocity(actor), "critic": net(critic)}, steps, round=2)

    credit = REWARD - (OBS @ critic)[:, 0]
    credit = 0.5 ** (1 - places) * (credit - credit.mean()) / credit.std(ddof=1)

    def logprobs(w):
        before, after = states[time, places, 0], states[time, places + 1, 0]
        return np.clip(log_density(after, before - OBS @ w / 4, math.log(0.6)), -5, 2)[:, 0]

    assert_weights(found["actor"], descended(lambda w: -np.mean(credit * logprobs(w)), actor))
    assert_weights(found["critic"], descended(lambda w: np.mean((OBS @ w - REWARD[:, None]) ** 2) / 2, critic, 2))


# Methods with a critic of costs. Too few episodes end for the multiplier to move.

COST = np.abs(drawn(10, 6))


class Costly(Experience):
    """Hands out `BATCH`, with its costs, for every draw."""

    def sample(self, *_):
        return self._prepared(BATCH._replace(valid=np.ones(6, bool), info={"cost": COST}))


def with_costs(agent, state):
    """Learns from one round. The second step terminates, the fourth is truncated, and the fifth is not valid."""
    time = np.arange(6)
    extras = {"first": time == 0, "logprobs": np.full(6, -math.log(2))}
    fields = OBS, CHOICE, REWARD, NEXT, time == 1, time == 3, time != 4, extras, {"cost": COST}
    steps = jax.tree.map(lambda x: jnp.asarray(x[:, None]), Transitions(*fields))
    experience = Costly(steps, (), 1, None, None, 0, DESCENT, Scales(None, None), 0.9, lambda x, _: x, steps)

    def learn(state):
        return agent.learn(state | {"multiplier": agent.first_multiplier()}, experience, jax.random.key(0))[0]

    return jax.jit(learn)(state)


def test_sac_lagrangian():
    actor, critic, costs, old_costs = drawn(4, 2, 2), drawn(5, 2, 3, 1), drawn(7, 2, 3, 1), drawn(8, 2, 3, 1)
    state = {"actor": net(actor), "critic": net(critic, critic), "log_alpha": net(math.log(0.3), fn=lambda w: w)}
    state["cost_critic"] = net(costs, old_costs)
    found = with_costs(LagrangianSAC(CONTINUOUS, None, cost_critics=2, polyak=0.2, initial=0.6), state)

    y = COST + DISCOUNT * q_of(old_costs, NEXT, squashed(actor, NEXT)[0])[..., 0].max(0)
    costs = descended(lambda w: ((q_of(w, OBS, ACTION)[..., 0] - y) ** 2).sum() / 6, costs)
    assert_weights(found["cost_critic"], costs, 0.8 * old_costs + 0.2 * costs)
    critic = np.asarray(found["critic"].params["w"])  # SAC's own update, which `test_sac` checks

    def loss(w):
        action, logprob = squashed(w, OBS)
        fined = q_of(critic, OBS, action).min(0) - 0.6 * q_of(costs, OBS, action).max(0)
        return np.mean(0.3 * logprob - fined[:, 0])

    assert_weights(found["actor"], descended(loss, actor))


def test_ppo_lagrangian():
    # The policy is even, as it was when it acted, and its critic of rewards gives 0.
    policy, costs, time = np.zeros((2, 2)), drawn(7, 2, 1), np.arange(6)
    state = {"net": net(policy, fn=lambda w, memory, obs, first: (memory, Categorical(obs @ w), 0 * obs[..., 0]))}
    agent = LagrangianPPO(DISCRETE, None, gamma=0.9, lam=0.8, epochs=1, minibatches=1, initial=0.6)
    found = with_costs(agent, state | {"cost_critic": net(costs)})

    def credit(reward, values, later):
        errors = reward + 0.9 * np.array([values[1], 0, values[3], later[3], 0, later[5]]) - values
        errors[[0, 2]] += 0.9 * 0.8 * errors[[1, 3]]
        return errors

    valid, values = time != 4, (OBS @ costs)[:, 0]
    of_costs = credit(COST, values, (NEXT @ costs)[:, 0])
    costs = descended(lambda w: np.mean(((OBS @ w)[:, 0] - of_costs - values)[valid] ** 2) / 2, costs)
    assert_weights(found["cost_critic"], costs)
    fined = credit(REWARD, 0 * time, 0 * time) - 0.6 * of_costs
    whitened = (fined - fined[valid].mean()) / fined[valid].std(ddof=1)

    def loss(w):
        logprobs = (OBS @ w)[time, CHOICE] - np.logaddexp.reduce(OBS @ w, -1)
        return -np.mean((whitened * logprobs)[valid])

    assert_weights(found["net"], descended(loss, policy))
