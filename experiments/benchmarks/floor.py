"""The least time that the hardware could take over a step: its matrix products, and the bytes that decoding reads."""

import dataclasses
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rljax.models import Decoder
from rljax.types import Rollouts


@dataclasses.dataclass(frozen=True)
class Peak:
    """What a device reaches at best."""

    flops: float  # a second, in a large matrix product
    bytes: float  # a second, in reading a large array


@dataclasses.dataclass(frozen=True)
class Work:
    """What one step needs, with each prompt computed and read once, no padding, and nothing computed twice."""

    prefill_flops: float
    decode_flops: np.ndarray  # [T] for each token of the responses
    decode_bytes: np.ndarray  # [T] of weights and cache that are read for it
    update_flops: float


def measure(dtype: DTypeLike, small: bool, tiny: bool = False) -> Peak:
    """Measures the default device. `small` takes sizes that suit a CPU, and `tiny` those of a trial of the script."""
    side = 2048 if small else 8192
    table_size = 1 << 26 if small else 1 << 30
    if tiny:
        side = 512
        table_size = 1 << 20
    repeats = 1 if small else 10

    def best_seconds(fn: Callable[..., jax.Array], *arrays: jax.Array) -> float:
        times = []
        for _ in range(6):
            started = time.perf_counter()
            jax.block_until_ready([fn(*arrays) for _ in range(repeats)])
            times.append((time.perf_counter() - started) / repeats)
        return min(times)

    matmul = jax.jit(jnp.matmul)
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    table = jnp.tile(matrix, (table_size // matrix.size, 1))
    reading = min(best_seconds(matmul, table, matrix[0]), best_seconds(jax.jit(jnp.max), table))
    return Peak(flops=2 * side**3 / best_seconds(matmul, matrix, matrix), bytes=table.nbytes / reading)


def work(model: Decoder, rollouts: Rollouts) -> Work:
    """Counts the work of sampling a batch and of training on it."""
    shape = model.architecture
    depth = len(shape.layers)
    layer = shape.layers[0]  # the benchmark's models have only one kind
    itemsize = model.dtype.itemsize
    layer_weights = depth * shape.width * (2 * (shape.heads + layer.kv_heads) * shape.head_dim + 3 * layer.mlp_width)
    all_weights = layer_weights + shape.vocab_size * shape.width
    flops_per_key = 4 * depth * shape.heads * shape.head_dim
    bytes_per_key = 2 * depth * layer.kv_heads * shape.head_dim * itemsize

    prompt_lengths = rollouts.prompt_mask.sum(-1).astype(float)
    live = rollouts.mask
    position = np.arange(1, live.shape[-1] + 1)
    prefill = (2 * layer_weights * prompt_lengths + flops_per_key * prompt_lengths**2 / 2).sum()
    decode = (live * (2 * all_weights + flops_per_key * (prompt_lengths[:, None, None] + position))).sum((0, 1))
    keys_read = (live.any(1) * prompt_lengths[:, None]).sum(0) + live.sum((0, 1)) * position
    decode_bytes = live.any((0, 1)) * all_weights * itemsize + keys_read * bytes_per_key
    update = 3 * (prefill + decode.sum())  # a backward pass costs two forward ones
    return Work(prefill, decode, decode_bytes, update)


def compare(needed: Work, peak: Peak, sample_seconds: float, update_seconds: float) -> dict[str, float]:
    """Returns the least time that a step could take, and the shares of the device's peak that it really reached."""
    decoding = np.maximum(needed.decode_flops / peak.flops, needed.decode_bytes / peak.bytes).sum()
    return {
        "floor_seconds": (needed.prefill_flops + needed.update_flops) / peak.flops + decoding,
        "decode_bandwidth_share": needed.decode_bytes.sum() / peak.bytes / sample_seconds,
        "update_flops_share": needed.update_flops / peak.flops / update_seconds,
    }
