"""The expert layer: against every expert on every token, and what it costs on one device and on a mesh."""

import dataclasses
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import call_forked

from rljax import cards, mesh, models, optimizers
from rljax.models import _experts, _quantized, product, scratch, weights

pytestmark = pytest.mark.newest
BIASED = models.Mixture(8, 2, 96, biased=True, clamp=(1.0, 1.7))
QWEN3_30B = models.Mixture(128, 8, 768)


def abstract_layer(mixture, width, frozen=""):
    layer = _experts.Experts((), types.SimpleNamespace(width=width, norm_eps=1e-6), mixture)
    for linear in (layer.gate, layer.up, layer.down) if frozen else ():
        linear.narrow(frozen)
    return layer


def with_params(layer, make):
    return jax.tree.map(lambda p: p.replace(make(p)), layer, is_leaf=lambda node: isinstance(node, nnx.Param))


def random_layer(mixture, width, frozen=""):
    """Its first expert is chosen by nearly every token, and its last by none."""
    rng = np.random.default_rng(0)

    def draw(param):
        if param.stored in _quantized.STORED.values():
            return rng.integers(256, size=param.shape).astype(param.stored)
        if param.shape == (mixture.count,):
            return np.float32([3, *[0] * (mixture.count - 2), -50])
        return rng.standard_normal(param.shape, np.float32) * (0.03 if frozen else 0.15)

    return with_params(abstract_layer(mixture, width, frozen), draw)


def sparse(layer, x):
    return layer(x, x, jax.nn.silu)


def dense(layer, x):
    def times(linear, rows):
        matrix = linear.weight[...]
        if linear.steps is not None:
            matrix = _quantized.dequantize(matrix, linear.steps[...])
        return jnp.einsum("...ei,eoi->...eo", rows, matrix, precision="highest") + linear.bias[...]

    shares, chosen = layer.route(x)
    copies = jnp.repeat(x[..., None, :], layer.mixture.count, -2)
    hidden = _experts._clamped_swiglu(times(layer.gate, copies), times(layer.up, copies), *layer.mixture.clamp)
    return (jnp.take_along_axis(times(layer.down, hidden), chosen[..., None], -2) * shares[..., None]).sum(-2)


def with_gradient(fn, frozen=False):
    """The outputs, and their gradient for the input and for any trained weights."""

    def loss(layer, x):
        y = fn(layer, x)
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(loss, 1 if frozen else (0, 1), has_aux=True))


def assert_close(found, expected):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())


X = np.random.default_rng(1).standard_normal((3, 13, 64), np.float32)


@pytest.mark.parametrize(("frozen", "at_once"), [("", 1), ("int4", 3)])
def test_tiles_give_the_dense_outputs_and_gradients_for_at_most_twice_the_work(frozen, at_once, monkeypatch):
    plan = _experts._rounds
    monkeypatch.setattr(_experts, "_rounds", lambda *inputs: dataclasses.replace(plan(*inputs), at_once=at_once))
    monkeypatch.setattr(_experts, "_LEAST_ROWS", 1)  # an accelerator's least tile would pad so few tokens further
    layer = random_layer(BIASED, 64, frozen)
    expected = with_gradient(dense, frozen)(layer, X)

    rows = []
    swiglu = _experts._clamped_swiglu

    def counted(gate, *rest):  # as it runs, since the compiler's count takes a loop for one pass
        jax.debug.callback(lambda: rows.append(gate.size // BIASED.width))
        return swiglu(gate, *rest)

    monkeypatch.setattr(_experts, "_clamped_swiglu", counted)
    assert_close(with_gradient(sparse, frozen)(layer, X), expected)
    jax.effects_barrier()
    choices = 3 * 13 * BIASED.chosen
    assert len(rows) > 4 and choices <= sum(rows) / 2 <= 2 * choices  # the backward pass runs each round again


def test_a_steady_row_has_the_same_bits_in_any_company():
    layer = random_layer(BIASED, 64)
    with product.steady():
        forward, backward = (jax.jit(sparse)(layer, x) for x in (X, X[::-1]))
    np.testing.assert_array_equal(forward, backward[::-1])


def compiled(card, fn, tokens, dtype):
    """For one layer of Qwen3-30B-A3B."""
    if card != "CPU" and not cards.can_compile():
        pytest.skip("needs the extra `plan`")
    devices = mesh.make(devices=jax.devices("cpu")[:1] if card == "CPU" else cards.absent(card))

    def like(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(devices, jax.P()))

    layer = with_params(abstract_layer(QWEN3_30B, 2048), lambda param: like(param.shape, param.stored or dtype))
    with jax.set_mesh(devices):
        return jax.jit(fn).lower(layer, like((tokens, 1, 2048), dtype)).compile()


@pytest.mark.parametrize(("card", "dtype"), [("CPU", "float32"), ("T4", "bfloat16"), ("H100", "bfloat16")])
def test_decoding_makes_no_copy_of_a_large_layers_weights(card, dtype):
    assert compiled(card, sparse, 128, dtype).memory_analysis().temp_size_in_bytes < 0.1e9


def on_a_mesh():
    devices = mesh.make(fsdp=2, tp=2)
    for mixture, frozen in ((BIASED, ""), (dataclasses.replace(BIASED, count=5), "int4")):
        layer = random_layer(mixture, 64, frozen)

        def placed(param):
            spec = weights._spec(devices, param.shape, param.axes)
            return jax.device_put(param.get_value(), jax.NamedSharding(devices, spec))

        split = with_params(layer, placed)
        with jax.set_mesh(devices):
            program = with_gradient(sparse, frozen).lower(split, X).compile()
            found = program(split, X)
        assert_close(found, with_gradient(dense, frozen)(layer, X))
        # Of the collectives, only a gather makes a device hold more than its own part.
        gathered = re.findall(r"\[([\d,]+)\]\S* all-gather\(", program.as_text())
        gathers_weights = any(shape.startswith(f"{mixture.count},") and shape.count(",") == 2 for shape in gathered)
        by_expert = mixture.count % 2 == 0
        assert split.up.weight[...].sharding.spec == (
            jax.P("fsdp", "tp", None) if by_expert else jax.P(None, "tp", "fsdp")
        )
        assert gathers_weights != by_expert
        assert ("all-to-all(" in program.as_text()) or not by_expert


def test_a_mesh_sends_tokens_to_their_experts_or_gathers_those_that_do_not_divide():
    call_forked(on_a_mesh, devices=8)


def test_an_optimisers_state_for_each_experts_matrix_stays_split():
    sizes = dict(model_type="qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    model = models.Decoder(scratch.describe_scratch("abc", sizes)[0], "float32")
    devices = jax.sharding.AbstractMesh((1, 2, 2), ("data", "fsdp", "tp"), (jax.sharding.AxisType.Auto,) * 3)
    layout = weights.layout(model, devices)
    assert layout["blocks/0/experts/up/weight"].sharding.spec == jax.P(None, "fsdp", "tp", None)
    stacks = weights.stacks(model)
    state = optimizers.state_layout(layout, devices, optimizers.per_matrix(optax.trace(0.9), stacks), stacks)
    assert state.trace["layers/1/experts/3/up/weight"].sharding.spec == jax.P("fsdp", "tp")


def test_gradients_in_bfloat16_are_within_rounding_of_float32():
    @jax.jit
    def gradients(layer, x, d_y):
        return jax.vjp(sparse, layer, x)[1](d_y)

    layer = random_layer(dataclasses.replace(BIASED, clamp=None), 64)  # rounding would flip a clamp's gradient
    narrow = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.bfloat16), (layer, X, X[::-1]))
    wide = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), narrow)
    for ours, theirs in zip(jax.tree.leaves(gradients(*narrow)), jax.tree.leaves(gradients(*wide)), strict=True):
        assert np.linalg.norm(np.asarray(ours, np.float32) - theirs) < 0.015 * np.linalg.norm(theirs)
