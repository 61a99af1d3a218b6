"""How many tokens a device can train on at once."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.models import Decoder, FlaxModel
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
    weights = weights_lib.weights_of(model)
    trained = {name: weight for name, weight in weights.items() if model.trains(name)}

    def stored(rows: int) -> int:
        def backward(trained: weights_lib.Weights, weights: weights_lib.Weights, tokens: jax.Array) -> object:
            return jax.vjp(lambda own: weights_lib.filled(model, weights | own).features(tokens), trained)

        shapes = jax.eval_shape(backward, trained, weights, jax.ShapeDtypeStruct((rows, length), jnp.int32))
        return sum(like.size * like.dtype.itemsize for like in jax.tree.leaves(shapes))

    # The difference leaves out the weights, which are among what is stored.
    return (stored(3) - stored(2)) // length + 8 * model.architecture.width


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
