"""The least time that the hardware could take over a step: its matrix products, and the bytes that decoding reads."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax.models import Decoder
from rljax.types import Rollouts


@dataclasses.dataclass(frozen=True)
class Peak:
    flops: float  # a second, in a large matrix product
    bytes: float  # a second, in reading a large array


def measure(dtype: Any, small: bool) -> Peak:
    def best(fn: Callable[..., jax.Array], *arrays: jax.Array) -> float:
        times = []
        for _ in range(6):
            started = time.perf_counter()
            jax.block_until_ready([fn(*arrays) for _ in range(repeats)])
            times.append((time.perf_counter() - started) / repeats)
        return min(times)

    size, length, repeats = (2048, 1 << 26, 1) if small else (8192, 1 << 30, 10)
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    table = jnp.tile(matrix, (length // matrix.size, 1))
    reading = min(best(jax.jit(jnp.matmul), table, matrix[0]), best(jax.jit(jnp.max), table))
    return Peak(2 * size**3 / best(jax.jit(jnp.matmul), matrix, matrix), table.nbytes / reading)


def work(model: Decoder, rollouts: Rollouts) -> dict[str, Any]:
    """What a step needs, with each prompt computed and read once, no padding, and nothing computed twice."""
    a = model.architecture
    size = model.dtype.itemsize
    kind = a.layers[0]  # the benchmark's models have only one
    layers = len(a.layers) * a.width * (2 * (a.heads + kind.kv_heads) * a.head_dim + 3 * kind.mlp_width)
    head = a.vocab_size * a.width
    per_key = 4 * len(a.layers) * a.heads * a.head_dim
    key_bytes = 2 * len(a.layers) * kind.kv_heads * a.head_dim * size
    prompts = rollouts.prompt_mask.sum(-1).astype(float)
    live = rollouts.mask
    place = np.arange(1, live.shape[-1] + 1)

    prefill = (2 * layers * prompts + per_key * prompts**2 / 2).sum()
    decode = (live * (2 * (layers + head) + per_key * (prompts[:, None, None] + place))).sum((0, 1))
    keys = (live.any(1) * prompts[:, None]).sum(0) + live.sum((0, 1)) * place
    read = live.any((0, 1)) * (layers + head) * size + keys * key_bytes
    return {"prefill": prefill, "decode": decode, "read": read, "update": 3 * (prefill + decode.sum())}


def compare(needed: dict[str, Any], peak: Peak, sample_seconds: float, update_seconds: float) -> dict[str, float]:
    decoding = np.maximum(needed["decode"] / peak.flops, needed["read"] / peak.bytes).sum()
    return {
        "floor_seconds": (needed["prefill"] + needed["update"]) / peak.flops + decoding,
        "decode_bandwidth_share": needed["read"].sum() / peak.bytes / sample_seconds,
        "update_flops_share": needed["update"] / peak.flops / update_seconds,
    }
