"""How many tokens a device can train on at once."""

from jax.sharding import Mesh

from rljax import mesh as meshes
from rljax.models import packed
from rljax.models.architecture import LayerKind
from rljax.models.decoder import Decoder

TRAINED_BYTES = 20  # a weight, two moments, the sum of gradients and one more gradient, all in float32
_MOST_TOKENS = {"cpu": 2048, "gpu": 16384, "tpu": 8192}  # more would use memory and gain no speed


def token_budget(model: Decoder, mesh: Mesh, trained: int, frozen: int) -> int:
    """The tokens of one lane whose stored activations fit beside `trained` parameters and `frozen` bytes."""
    a = model.architecture
    device = mesh.devices.flat[0]
    tp = mesh.shape["tp"]
    held = (TRAINED_BYTES * trained + frozen) / (mesh.shape["fsdp"] * tp)
    free = max(meshes.memory(device) - held, meshes.memory(device) / 4)
    kept = sum(3 * a.width + _products(a.heads * (1 + a.gated_attention), kind) / tp for kind in a.layers)
    tokens = 0.6 * free / (kept * model.dtype.itemsize)
    if model.lora_rank and mesh.shape["fsdp"] == 1:  # there is no large gradient or gathering to spread over more
        tokens = min(tokens, max((8 << 30) / (kept * model.dtype.itemsize), 2048))
    return packed.bucket(int(min(max(tokens, 256), _MOST_TOKENS[device.platform] * (8 if a.small else 1))), 4)


def _products(heads: int, kind: LayerKind) -> int:
    """The widths of a layer's projections that widen. Those of experts are computed again."""
    state = kind.recurrence
    mixing = sum(state.channels) + state.channels[2] if state else (heads + 2 * kind.kv_heads) * kind.head_dim
    return 2 * kind.mlp_width + mixing
