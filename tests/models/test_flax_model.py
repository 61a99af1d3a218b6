"""A user's Flax module as a model: what it computes, which weights it has, and which modules are refused."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax_modules import Attention, CachedAttention, CachedRecurrent, Recurrent
from helpers import tiny

from rljax import UsageError, models, optimizers
from rljax.models import Decoder, FlaxModel, scratch, weights

TOKENS = np.array([[1, 2, 3, 0], [4, 5, 6, 7]], np.int32)
MESH = jax.sharding.AbstractMesh((2, 4, 2), ("data", "fsdp", "tp"))


@functools.cache
def tokenizer():
    return tiny()[1]


def trained_names(model):
    return {name for name in weights.weights_of(model) if weights.is_trained(model, name)}


class Table(nn.Module):
    """Looks up each token's logits, and then does `finish(self, logits)`."""

    finish: object
    init_table: object = nn.initializers.normal(1)

    @nn.compact
    def __call__(self, tokens):
        return self.finish(self, self.param("table", self.init_table, (8, 8))[tokens])


def test_an_nnx_module_runs_as_in_evaluation_and_is_left_as_it_was():
    module = Recurrent()
    model = FlaxModel.of(module, tokenizer())
    assert not module.dropout.deterministic and module.dropout.rngs.count[...] == 0
    module.eval()
    np.testing.assert_allclose(model(TOKENS), jax.jit(Recurrent.__call__)(module, TOKENS), atol=1e-6)
    assert trained_names(model) == {"embed/embedding", "mix/kernel", "mix/bias", "norm/scale", "norm/bias"}
    on_host = {name: np.asarray(weight) for name, weight in weights.weights_of(model).items()}
    assert {"norm/mean", "dropout/rngs/key"} < set(on_host)
    np.testing.assert_array_equal(weights.filled(model, on_host)(TOKENS), model(TOKENS))
    assert (model.architecture.width, model.architecture.stop_ids) == (8, (0,))


def test_a_linen_module_is_initialised_from_the_seed_or_keeps_its_variables():
    variables = jax.jit(Attention().init)(jax.random.key(3), TOKENS)
    expected = jax.jit(Attention().apply)(variables, TOKENS)
    for model in FlaxModel.of(Attention(), tokenizer(), seed=3), FlaxModel.of(Attention().bind(variables), tokenizer()):
        np.testing.assert_allclose(model(TOKENS), expected, atol=1e-6)
        assert (model.architecture.width, model.architecture.max_positions) == (16, 40)
    np.testing.assert_allclose(model.logits(model.features(TOKENS)[1, 2]), expected[1, 2], atol=1e-6)


def test_a_new_module_is_traced_anew_since_what_its_code_reads_may_have_changed(monkeypatch):
    before = FlaxModel.of(Recurrent(), tokenizer())(TOKENS)
    head = Recurrent.head
    monkeypatch.setattr(Recurrent, "head", lambda self, states: 2 * head(self, states))
    np.testing.assert_allclose(FlaxModel.of(Recurrent(), tokenizer())(TOKENS), 2 * before, rtol=1e-6)


def test_the_decoder_keeps_its_names_shardings_and_frozen_weights():
    decoder, _ = tiny(lora_rank=2)
    model = FlaxModel.of(decoder, tokenizer())
    assert weights.layout(model, MESH) == weights.layout(decoder, MESH)
    assert trained_names(model) == set(filter(weights.is_adapter, weights.weights_of(decoder)))
    np.testing.assert_allclose(model(TOKENS), decoder(TOKENS), atol=1e-6)


def test_a_scorer_has_a_trained_head_on_the_features():
    model = FlaxModel.of(Attention(), tokenizer())
    scorer = model.as_scorer().with_steps({"summary": "min"}).with_stop_ids([1, 2])
    assert trained_names(scorer) == trained_names(model) | {"score_head"}
    features = np.asarray(jax.jit(FlaxModel.features)(model, TOKENS))
    np.testing.assert_allclose(scorer.scores(features), features @ scorer.weights["score_head"][0], atol=1e-5)
    architecture = weights.filled(scorer, weights.layout(scorer, MESH)).architecture
    assert (architecture.labels, architecture.steps, architecture.stop_ids) == (1, {"summary": "min"}, (1, 2))


def test_the_layout_follows_annotations_and_splits_other_large_arrays():
    class Annotated(nnx.Module):
        def __init__(self):
            annotated = functools.partial(nnx.Param, eager_sharding=False)
            self.table = annotated(np.eye(8, dtype=jnp.bfloat16), out_sharding=("tp", "fsdp"))
            self.foreign = annotated(np.ones((130, 64), np.float32), out_sharding=("model", None))
            self.large = nnx.Variable(np.ones((64, 128), np.float16))
            self.little = nnx.Param(np.ones((8, 8), np.float32))

        def __call__(self, tokens):
            assert self.table.dtype == jnp.bfloat16
            return self.table[tokens]

    model = FlaxModel.of(Annotated(), tokenizer())
    layout = weights.layout(model, MESH)
    assert {name: (like.dtype.name, like.sharding.spec) for name, like in layout.items()} == {
        "table": ("float32", jax.P("tp", "fsdp")),
        "foreign": ("float32", jax.P(None, "fsdp")),
        "large": ("float16", jax.P(None, "fsdp")),
        "little": ("float32", jax.P(None, None)),
    }
    assert jax.eval_shape(FlaxModel.__call__, weights.filled(model, weights.layout(model, None)), TOKENS).shape[2] == 8
    copy = weights.layout(model, MESH, frozen=True, fsdp=("data", "fsdp"))["table"]
    assert (copy.dtype, copy.sharding.spec) == (jnp.bfloat16, jax.P("tp", ("data", "fsdp")))
    linen_layout = weights.layout(FlaxModel.of(Attention(), tokenizer()), MESH)
    assert linen_layout["params/out/kernel"].sharding.spec == jax.P("tp", "fsdp")


def test_an_optimiser_is_shown_each_layers_and_each_experts_matrix_as_flax_stores_it():
    sizes = dict(
        num_hidden_layers=3, mlp_only_layers=[0], num_experts=4, num_experts_per_tok=2, moe_intermediate_size=6
    )
    model = Decoder(scratch.describe_scratch("abcdefg", {"model_type": "qwen3_moe", **sizes})[0], "float32", 2)
    rng = np.random.default_rng(0)
    stored = {name: rng.random(like.shape, np.float32) for name, like in weights.layout(model, None).items()}
    shown = jax.jit(functools.partial(optimizers.unstacked, stacks=weights.stacks(model)))(stored)
    assert max(weight.ndim for weight in shown.values()) == 2
    assert sum(weight.size for weight in shown.values()) == sum(weight.size for weight in stored.values())
    expected = {
        "embedding": stored["embedding"],
        "head": stored["head"].T,
        "layers/0/down/weight": stored["blocks/0/down/weight"][0].T,
        "layers/1/qkv/k/lora_b": stored["blocks/1/qkv/k/lora_b"][0].T,
        "layers/1/mlp_norm/scale": stored["blocks/1/mlp_norm/scale"][0],
        "layers/2/experts/router": stored["blocks/1/experts/router"][1].T,
        "layers/2/experts/1/up/weight": stored["blocks/1/experts/up/weight"][1, 1].T,
    }
    for name, weight in expected.items():
        np.testing.assert_array_equal(shown[name], weight)


def test_only_a_decoder_within_a_module_is_stacked_and_frozen():
    class Wrapper(nnx.Module):
        def __init__(self, decoder):
            self.base = decoder
            self.head = nnx.Param(np.eye(8, dtype=np.float32))

        def __call__(self, tokens):
            return self.base(tokens) @ self.head[...]

    decoder, _ = tiny(lora_rank=2)
    model = FlaxModel.of(Wrapper(decoder), tokenizer())
    stacks = weights.stacks(model)
    assert set(stacks) == {f"base/{name}" for name in weights.stacks(decoder)}
    assert stacks["base/blocks/0/out/lora_a"].names == ("base/layers/0/out/lora_a", "base/layers/1/out/lora_a")
    assert trained_names(model) == {"head", *(f"base/{name}" for name in trained_names(decoder))}
    assert weights.stacks(FlaxModel.of(Recurrent(), tokenizer())) == {}


class Noisy(Recurrent):
    def head(self, states):
        return super().head(self.dropout(states, deterministic=False))


class WrongFeatures(Attention):
    def __call__(self, tokens):
        return 2 * super().__call__(tokens)


class OnePosition(CachedAttention):
    def decode(self, tokens, positions, cache):
        return super().decode(tokens, jnp.full_like(positions, positions[0]), cache)


class LayersFirst(CachedRecurrent):
    def init_cache(self, batch, length):
        return jnp.zeros((3, batch, 16))


def clashing():
    module = Recurrent()
    setattr(module, "mix.bias", nnx.Param(np.ones(1)))
    return module


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Recurrent, "not the class Recurrent"),
        (lambda: jnp.tanh, "Flax NNX or Linen module"),
        (lambda: Table(lambda _, logits: logits[:, -1]), r"returned float32 \[3, 8\]"),
        (lambda: Table(lambda _, logits: (logits, logits)), "returned a tuple"),
        (lambda: Table(lambda _, logits: logits[..., :5]), "5 logits"),
        (lambda: Table(lambda _, logits: logits.at[..., 0].set(-jnp.inf)), "not finite"),
        (lambda: Table(lambda _, logits: logits - logits.mean(0)), "other rows"),
        (lambda: Table(lambda _, logits: logits / logits.shape[1]), "padding"),
        (lambda: Table(lambda _, logits: logits[:, ::-1], nn.initializers.zeros), "later tokens"),
        (lambda: Table(lambda _, logits: nn.Dropout(0.5, deterministic=False)(logits)), "deterministic=True"),
        (lambda: Attention(causal=False), "later tokens"),
        (Noisy, "random numbers"),
        (WrongFeatures, "must equal its call"),
        (OnePosition, "its own position"),
        (LayersFirst, "first axis"),
        (clashing, "saved as mix.bias"),
    ],
)
def test_a_module_that_would_train_wrongly_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        FlaxModel.of(make(), tokenizer())


def test_a_tokenizer_without_an_end_is_refused():
    with pytest.raises(UsageError, match="eos token"):
        FlaxModel.of(Recurrent(), types.SimpleNamespace(eos_token_id=None))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_users_own_loop_moves_exactly_the_trained_weights(lora_rank):
    model = nnx.clone(tiny(lora_rank=lora_rank)[0])
    before = weights.weights_of(model)
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=models.trained(model))

    @nnx.jit
    def step(model, optimizer):
        gradient = nnx.grad(lambda model: model(TOKENS).var(), argnums=nnx.DiffState(0, models.trained(model)))
        optimizer.update(model, gradient(model))

    step(model, optimizer)
    moved = {name for name, weight in weights.weights_of(model).items() if not np.array_equal(weight, before[name])}
    assert moved == {name for name in before if "lora" in name or not lora_rank}
