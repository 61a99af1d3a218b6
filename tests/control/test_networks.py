"""Input layers, distributions, and a `Net` around a module of the user's own."""

import dataclasses
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gymnasium import spaces
from ml_collections import ConfigDict

import rljax
from rljax import UsageError
from rljax.control import Agent, Descent, Net, Spec
from rljax.control.networks import Gaussian, InputLayer, LinearHead, Network, over_actions
from rljax.control.networks._inputs import patches
from rljax.control.simulators._spaces import ObservationEncoder, action_spec

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
MODEL = ConfigDict({"widths": (8,), "activation": "tanh"})
SGD = Descent(dict(rate=0.1, learning_rate=0.1, clip_norm=0.0), optax.sgd(0.1))


def spec_of(observation_space, flattens=False):
    return Spec(ObservationEncoder("", observation_space, flattens).spec, action_spec("", spaces.Discrete(2)))


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "flattens", "inputs"),
    [
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([image(36, 36, 3)])), False, [192, 512, 576, 3 + 64, 8]),
        (spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([image(36, 36, 3)])), True, [3 + 36 * 36 * 3, 8]),
        (image(3, 36, 36), False, [192, 512, 576, 64, 8]),
        (image(4, 36, 36, 3), False, [4 * 192, 512, 576, 64, 8]),  # frames that the environment has stacked
        (image(4, 36, 36, 3), True, [4 * 36 * 36 * 3, 8]),
        (image(28, 28), False, [16, 512, 576, 9 * 64, 8]),
        (image(28, 28), True, [28 * 28, 8]),
        (image(7, 7, 3), False, [147, 8]),
    ],
)
def test_each_image_goes_through_convolutions_unless_an_earlier_release_trained_the_weights(space, flattens, inputs):
    agent = Agent(spec_of(space, flattens), MODEL)
    params = jax.eval_shape(lambda: agent.mlp(2).init(KEY, agent.obs))["params"]
    assert [params[f"Dense_{i}"]["kernel"].shape[0] for i in range(len(params))] == inputs


def test_an_image_has_the_same_features_with_its_channels_first_or_last():
    pixels = RNG.random((2, 28, 30, 3), np.float32)
    last = Network(InputLayer(spec_of(image(28, 30, 3)).arrays))
    first = Network(InputLayer(spec_of(image(3, 28, 30)).arrays))
    params = jax.tree.map(lambda like: RNG.normal(0, 0.1, like.shape), jax.eval_shape(last.init, KEY, pixels))
    expected = jax.jit(last.apply)(params, pixels)
    assert expected.std() > 0
    np.testing.assert_allclose(jax.jit(first.apply)(params, pixels.transpose(0, 3, 1, 2)), expected, atol=1e-5)


def test_patches_are_a_convolutions_windows():
    pixels = RNG.permutation(11 * 13 * 2).reshape(1, 11, 13, 2)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (4, 4), (1, 2))[:, ::2, ::2]
    np.testing.assert_array_equal(np.sort(patches(pixels, 4, 2)), np.sort(windows.reshape(1, 4, 5, -1)))


def test_several_choices_and_numbers_are_independent():
    action = action_spec("", spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1)]))
    chances = np.outer([0.25, 0.75], [0.5, 0.2, 0.3]).ravel()
    every = {"choices": np.array(list(itertools.product(range(2), range(3)))), "numbers": np.zeros((6, 1))}

    @jax.jit
    def measure():
        policy = over_actions(action, jnp.log(jnp.array([1, 3, 5, 2, 3.0])), Gaussian(jnp.zeros(1), jnp.zeros(1)))
        samples = jax.vmap(policy.sample)(jax.random.split(KEY, 4000))
        return policy.logprob(every), policy.entropy(), policy.mode(), samples

    logprobs, entropy, mode, samples = jax.device_get(measure())
    np.testing.assert_allclose(np.exp(logprobs), chances / np.sqrt(2 * np.pi), rtol=1e-5)
    assert entropy == pytest.approx(-chances @ np.log(chances) + np.log(2 * np.pi * np.e) / 2)
    assert mode["choices"].tolist() == [1, 0]
    assert np.bincount(samples["choices"] @ [3, 1]) / 4000 == pytest.approx(chances, abs=0.03)


class LinenTorso(nn.Module):
    @nn.compact
    def __call__(self, features, train):
        features = nn.BatchNorm(use_running_average=not train, momentum=0.5)(features)
        return nn.Dropout(0.5, deterministic=not train)(features)


class NnxTorso(nnx.Module):
    def __init__(self, size, rngs):
        self.norm = nnx.BatchNorm(size, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, features):
        return self.dropout(self.norm(features))


@pytest.mark.parametrize(
    "make", [LinenTorso, lambda: Network(lambda obs: obs, LinenTorso()), lambda: NnxTorso(1, nnx.Rngs(KEY))]
)
def test_dropout_and_batch_statistics_act_only_in_an_update(make):
    inputs = jnp.tile(jnp.array([[2.0], [6.0]]), (32, 1))  # their mean and variance are 4

    @jax.jit
    def update(net, weight):
        def loss(net):
            outputs = net(inputs)
            return weight * outputs.sum(), {"outputs": outputs, "again": net(inputs)}

        net, report = net.descend(loss, SGD)
        return net, report, net(inputs), net.target(inputs)

    net = jax.jit(lambda: Net.of(make(), KEY, inputs, target=True).with_optimizer(SGD.transformation))()
    net, first, acting, target = update(net, 0.0)
    assert np.unique(np.round(first["outputs"], 3)).tolist() == [-2, 0, 2]
    # Two calls have moved the mean from 0 to 3, and the variance from 1 to 3.25.
    np.testing.assert_allclose([acting, target], [(inputs - 3) / 3.25**0.5] * 2, rtol=1e-4)
    skipped, second, _, _ = update(net, np.nan)
    masks = [report[name] == 0 for report in (first, second) for name in ("outputs", "again")]
    assert len(np.unique(masks, axis=0)) == 4
    jax.tree.map(np.testing.assert_array_equal, skipped, net)
    assert not np.allclose(update(net, 1.0)[2], update(net, 0.0)[2])


def test_anything_but_a_flax_module_is_refused():
    with pytest.raises(UsageError, match="NNX or Linen"):
        Net.of(LinearHead(1), KEY)


class NnxQ(nnx.Module):
    def __init__(self, rngs):
        self.torso = NnxTorso(4, rngs)
        self.activation = lambda features: features  # so that no two of these modules are equal
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, obs):
        return self.head(self.activation(self.torso(obs)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class NnxDQN(rljax.recipes.control.DQN):
    def init(self, key, returns):
        return {"q": Net.of(NnxQ, key, target=True)}


def halving(learning_rate, steps):
    return optax.exponential_decay(learning_rate, 1, 0.5)


def test_an_nnx_module_under_muon_resumes_exactly_with_several_seeds(tmp_path):
    settings = {"seeds": 2, "eval.every": 0, "optimizer.learning_rate": 0.01}
    config = rljax.control_config(
        "dqn,smoke", agent=NnxDQN, optimizer=optax.contrib.muon, schedule=halving, settings=settings
    )
    config.checkpoint.every = 2
    whole = rljax.train(config, tmp_path).train.arrays.agent
    (tmp_path / "checkpoints/3").rename(tmp_path / "elsewhere")
    resumed = rljax.train(config, tmp_path).train.arrays.agent
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(resumed), jax.tree.leaves(whole))
    assert rljax.runtime.metrics(tmp_path)["learning_rate"][1] == pytest.approx([0.01, 0.005, 0.0025])
    net = whole["q"]
    momentum = net.moments.inner_states["muon"].inner_state[0].mu["head/kernel"]
    assert momentum.shape == (2, 4, 2) and np.abs(momentum[0] - momentum[1]).min() > 0
    assert np.abs(net.variables["torso/norm/mean"]).min() > 0


def test_a_users_optimiser_sees_each_matrix_of_the_decision_transformer_alone():
    agent = rljax.recipes.control.DecisionTransformer(spec_of(spaces.Box(0, 1)), MODEL, width=8, layers=2, context=2)
    net = jax.eval_shape(lambda: agent.init(KEY, jnp.ones(2))["net"].with_optimizer(optax.trace(0.9)))
    shapes = {name: array.shape for name, array in net.moments.trace.items()}
    assert max(map(len, shapes.values())) == 2
    assert [shape for name, shape in shapes.items() if "down" in name] == [(32, 8)] * 2  # as [in, out]


@pytest.mark.parametrize("method", ["ppo", "decision_transformer"])
def test_a_methods_settings_for_adamw_are_not_applied_to_a_users_optimiser(method):
    config = rljax.config.override(rljax.control_config(method, optimizer=optax.sgd), {"env.name": "Acrobot-v1"})
    assert rljax.optimizers.Optimizer.of(config).transformation and config.optimizer.clip_norm > 0
    with pytest.raises(UsageError, match="would never see it"):
        rljax.optimizers.Optimizer.of(rljax.config.override(config, {"optimizer.eps": 1e-5}))
