"""`Denoiser` around the shipped networks and a user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from rljax import UsageError
from rljax.diffusion import Flow
from rljax.models import Denoiser
from rljax.models.denoisers.networks import Transformer

run = jax.jit(Denoiser.__call__)


def randomised(model):
    rng = np.random.default_rng(0)
    return model.holding({name: 0.3 * rng.standard_normal(w.shape, np.float32) for name, w in model.weights.items()})


def test_the_transformer_puts_each_patch_back_in_its_place_and_reads_its_condition():
    model = randomised(Denoiser.abstract(Transformer(8, 1, labels=2), Flow(), (4, 6, 3), ("a", "b")))
    x = np.zeros((4, 4, 6, 3), np.float32)
    x[1, 2, 5] = 1
    inputs = (x, np.array([1.0, 1, 500, 1]), np.array([1, 1, 1, 2]))
    outputs = run(model, *inputs)
    assert all(np.abs(other - outputs[0]).min() > 0 for other in outputs[1:])
    closed = {name: 0 * weight for name, weight in model.weights.items() if "before_attention" in name}
    apart = run(model.holding(model.weights | closed), *inputs)  # so no patch sees another
    assert np.argwhere((apart[1] != apart[0]).any(-1)).tolist() == [[2, 4], [2, 5], [3, 4], [3, 5]]


class Scaled(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.scale = nnx.Variable(jnp.float32(2))

    def __call__(self, x, time, label):
        return self.scale[...] * self.layer(x)


def test_lora_on_an_nnx_module_adds_its_product_to_the_kernel():
    plain = Denoiser.of(Scaled(), Flow(), (2,))
    assert sorted(filter(plain.trains, plain.weights)) == ["layer/bias", "layer/kernel"]
    adapted = plain.with_adapters(rank=1, alpha=3)
    assert sorted(filter(adapted.trains, adapted.weights)) == ["layer/kernel/lora_a", "layer/kernel/lora_b"]
    inputs = (np.eye(2, dtype=np.float32), np.zeros(2), np.zeros(2, int))
    np.testing.assert_array_equal(adapted(*inputs), plain(*inputs))
    moved = adapted.holding(adapted.weights | {"layer/kernel/lora_b": np.array([[1.0, -1.0]], np.float32)})
    change = 2 * 3 * adapted.weights["layer/kernel/lora_a"] * [1, -1]
    np.testing.assert_allclose(moved(*inputs) - plain(*inputs), change, atol=1e-5)
    with pytest.raises(UsageError, match="lora_targets"):
        plain.with_adapters(1, targets=["to_q"])


def test_a_network_of_the_wrong_shape_is_refused():
    class Narrow(linen.Module):
        def __call__(self, x, time, label):
            return x[:, :1]  # which would broadcast

    with pytest.raises(UsageError, match="shape of its input"):
        Denoiser.of(Narrow(), Flow(), (2,))
