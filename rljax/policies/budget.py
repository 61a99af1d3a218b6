"""How many tokens a device can train on at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.models import Decoder, Denoiser, FlaxModel
from rljax.models import weights as weights_lib
from rljax.models.architecture import LayerKind
from rljax.models.packed import bucket

TRAINED_BYTES = 20  # a weight, two moments, the sum of gradients and one more gradient, all in float32
_MOST_TOKENS = {"cpu": 1280, "gpu": 16384, "tpu": 8192}  # more would use memory and gain no speed
_PROBE_LENGTH = 512  # of the rows on which a module's activations are measured


def for_decoder(model: Decoder, mesh: Mesh, trained: int, frozen: int) -> int:
    """The tokens of one lane whose stored activations fit beside `trained` parameters and `frozen` bytes."""
    architecture = model.architecture
    heads = architecture.heads * (1 + architecture.gated_attention)
    kept = sum(3 * architecture.width + _products(heads, kind) / mesh.shape["tp"] for kind in architecture.layers)
    token_bytes = kept * model.dtype.itemsize
    tokens = _room(mesh, trained, frozen) / token_bytes
    if model.lora_rank and mesh.shape["fsdp"] == 1:  # there is no large gradient or gathering to spread over more
        tokens = min(tokens, max((8 << 30) / token_bytes, 2048))
    return _rounded(tokens, mesh, architecture.small)


def for_module(token_bytes: int, mesh: Mesh, trained: int, frozen: int, small: bool) -> int:
    """The same for a Flax module that stores `token_bytes` for each token."""
    return _rounded(_room(mesh, trained, frozen) / token_bytes, mesh, small)


def for_denoiser(step_bytes: int, mesh: Mesh, trained: int, frozen: int) -> int:
    """The steps of one lane, for a network that stores `step_bytes` for each. A large one may have room for few."""
    steps = _room(mesh, trained, frozen) / max(step_bytes, 1)
    return int(min(max(steps, 1), _MOST_TOKENS[mesh.devices.flat[0].platform]))


def bytes_per_token(model: FlaxModel) -> int:
    """What a module's backward pass stores for a token, with its features and their gradient. It runs nothing."""
    length = min(_PROBE_LENGTH, model.architecture.max_positions)

    def backward(weights: weights_lib.Weights, rows: int) -> object:
        trained = {name: weight for name, weight in weights.items() if model.trains(name)}
        tokens = jnp.zeros((rows, length), jnp.int32)
        return jax.vjp(lambda own: weights_lib.filled(model, weights | own).features(tokens), trained)

    return _bytes_per_row(backward, weights_lib.weights_of(model)) // length + 8 * model.architecture.width


def bytes_per_step(model: Denoiser, guidance: float) -> int:
    """What a denoiser's backward pass stores for one step of one row. It runs nothing."""

    def backward(weights: weights_lib.Weights, rows: int) -> object:
        trained = {name: weight for name, weight in weights.items() if model.trains(name)}
        x = jnp.zeros((rows, *model.shape))

        def run(own: weights_lib.Weights) -> jax.Array:
            return model.holding(weights | own).predictor(jnp.zeros(rows, jnp.int32), guidance)(x, jnp.zeros(rows))

        return jax.vjp(run, trained)

    return _bytes_per_row(backward, model.weights)


def _bytes_per_row(backward: Callable[[weights_lib.Weights, int], object], weights: weights_lib.Weights) -> int:
    """The bytes that one more row adds to the result of `backward(weights, rows)`, which is only traced."""

    def stored(rows: int) -> int:
        shapes = jax.eval_shape(lambda weights: backward(weights, rows), weights)
        return sum(like.size * like.dtype.itemsize for like in jax.tree.leaves(shapes))

    return stored(3) - stored(2)  # the difference leaves out the weights, which are among what is stored


def _room(mesh: Mesh, trained: int, frozen: int) -> float:
    """The bytes of a device that activations may take."""
    memory = meshes.memory(mesh.devices.flat[0])
    held = (TRAINED_BYTES * trained + frozen) / (mesh.shape["fsdp"] * mesh.shape["tp"])
    return 0.6 * max(memory - held, memory / 4)


def _rounded(tokens: float, mesh: Mesh, small: bool) -> int:
    most = _MOST_TOKENS[mesh.devices.flat[0].platform] * (8 if small else 1)
    return bucket(int(min(max(tokens, 256), most)), 4)


def _products(heads: int, kind: LayerKind) -> int:
    """The widths of a layer's projections that widen. Those of experts are computed again."""
    if kind.recurrence:
        mixing = sum(kind.recurrence.channels) + kind.recurrence.channels[2]
    else:
        mixing = (heads + 2 * kind.kv_heads) * kind.head_dim
    return 2 * kind.mlp_width + mixing
