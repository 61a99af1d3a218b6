"""Measures the default device, and checks its kernels against the plain path. It is accelerator.py's first part.

Usage: `python rljax_kernels.py JOB.json`, with third_party/ on the module path. The job says whether to `check`.
"""

import json
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import driver
import floor
import jax
import jax.numpy as jnp
import numpy as np

from rljax import cards, kernels, mesh
from rljax.models import attention, precision
from rljax.models.segments import Segments
from rljax.sampling import slot_attention

Case = tuple[Callable[..., tuple[Any, Any]], tuple[Any, ...]]  # a function that gives values and gradients; its inputs
_rng = np.random.default_rng(0)


def random(*shape: int, scale: float = 1.0) -> Any:
    """On the host, since a device would compile a program for each shape."""
    return (scale * _rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16)


def with_gradients(fn: Callable[..., jax.Array]) -> Callable[..., tuple[Any, Any]]:
    """Takes the output's gradient before `fn`'s own inputs."""

    def both_ways(d_out: jax.Array, *inputs: Any) -> tuple[Any, Any]:
        out, backward = jax.vjp(fn, *inputs)
        return out, backward(d_out)

    return both_ways


def update_attention(dim: int, window: int | None, sinks: bool, unit: int) -> Case:
    """Two prompts in one stream, each with replies of uneven lengths that end within the kernel's blocks."""
    places: list[tuple[int, int, int]] = []
    for prompt, *replies in ((2 * unit + 5, 3 * unit - 9, 1, 5 * unit + 3), (unit - 7, 5 * unit + 7)):
        first = len(places)
        places += [(first, first, first)] * prompt
        for reply in replies:
            places += [(len(places), first, first + prompt)] * reply
    segments = Segments(*np.array(places, np.int32).T[:, None])

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, scores: jax.Array | None) -> jax.Array:
        return attention.by_segments(q, k, v, jax.tree.map(jnp.asarray, segments), window, scores)

    queries = random(1, len(places), 8, dim, scale=dim**-0.5)
    keys = random(1, len(places), 2, dim)
    scores = np.linspace(1, 6, 8, dtype=np.float32) if sinks else None
    return with_gradients(attend), (random(*queries.shape), queries, keys, random(*keys.shape), scores)


def row_attention(unit: int) -> Case:
    """As prompts are read before sampling."""
    queries = random(2, 4 * unit + 5, 8, 128, scale=128**-0.5)
    keys = random(2, 4 * unit + 5, 2, 128)
    both_ways = with_gradients(lambda q, k, v: attention.causal(q, k, v, None))
    return both_ways, (random(*queries.shape), queries, keys, random(*keys.shape))


def decode_attention(dim: int, window: int | None, unit: int) -> Case:
    """Four prompts with eight rows each, at different points in their replies."""

    def cache(*shape: int) -> slot_attention.KeysValues:
        return slot_attention.KeysValues(random(1, *shape, dim), random(1, *shape, dim))

    def attend(queries: Any, new: Any, prompt: Any, response: Any, seating: Any) -> tuple[Any, Any]:
        return slot_attention.attend(queries, new, prompt, response, seating, window, None)[0], ()

    rows = np.arange(32)
    seats = dict(
        row=rows,
        prompt=rows // 8,
        written=_rng.integers(16 * unit, size=32),
        live=np.ones(32, bool),
        slot=rows.reshape(4, 8),
        cached=_rng.integers(1, 4 * unit, size=4),
    )
    seating = slot_attention.Seating(**jax.tree.map(lambda x: x[None], seats))
    queries = random(1, 32, 8, dim, scale=dim**-0.5)
    return attend, (queries, cache(32, 2), cache(4, 2, 4 * unit), cache(32, 2, 16 * unit), seating)


def cases(unit: int) -> Iterator[tuple[str, Callable[[], Case]]]:
    """Lengths and widths are multiples of `unit`."""
    yield "update attention, heads of 128", lambda: update_attention(128, None, False, unit)
    yield "decode attention, heads of 128", lambda: decode_attention(128, None, unit)
    yield "update attention, heads of 256, window, sinks", lambda: update_attention(256, 3 * unit, True, unit)
    yield "decode attention, heads of 256, window", lambda: decode_attention(256, 3 * unit, unit)
    yield "prompt attention", lambda: row_attention(unit)


def compare(fn: Callable[..., tuple[Any, Any]], inputs: tuple[Any, ...]) -> dict[str, Any]:
    """Runs `fn` with kernels and without. Returns nothing if that is the same program."""
    fused = jax.jit(fn).lower(*inputs)
    with kernels.plain():
        plain = jax.jit(fn).lower(*inputs)
    if fused.as_text() == plain.as_text():
        return {}
    inputs = jax.device_put(inputs)
    (values, gradients), seconds = timed(fused.compile(), inputs)
    (plain_values, plain_gradients), plain_seconds = timed(plain.compile(), inputs)
    errors = {"values": worst_error(values, plain_values)}
    if jax.tree.leaves(gradients):
        errors["gradients"] = worst_error(gradients, plain_gradients)
    return {"errors": errors, "seconds": seconds, "plain_seconds": plain_seconds}


def timed(program: jax.stages.Compiled, inputs: tuple[Any, ...]) -> tuple[Any, float]:
    outputs = jax.block_until_ready(program(*inputs))
    started = time.perf_counter()
    jax.block_until_ready([program(*inputs) for _ in range(5)])
    return outputs, (time.perf_counter() - started) / 5


def worst_error(found: Any, expected: Any) -> float:
    """The largest relative error of any array, or NaN."""
    errors = []
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        reference = np.asarray(theirs, np.float32)
        errors.append(np.linalg.norm(np.asarray(ours, np.float32) - reference) / np.linalg.norm(reference))
    return float(np.max(errors))


def main() -> None:
    job = json.loads(pathlib.Path(sys.argv[1]).read_text())
    device = jax.local_devices()[0]
    on_cpu = device.platform == "cpu"
    dtype = "bfloat16" if precision.has_bfloat16(device) else "float32"
    peak = floor.measure(dtype, small=on_cpu, tiny=on_cpu)
    sheet = cards.datasheet(device.device_kind)
    driver.report(
        kind=device.device_kind,
        platform=device.platform,
        memory_gb=mesh.memory(device) / 1e9,
        dtype=dtype,
        flops=peak.flops,
        bytes=peak.bytes,
        datasheet=(sheet.flops, sheet.bandwidth) if sheet else None,
        versions=f"jax {jax.__version__}",
    )
    if not job["check"]:
        return
    with jax.set_mesh(mesh.single()):
        for name, make in cases(unit=8 if on_cpu else 128):
            try:
                driver.report(kernel=name, **compare(*make()))
            except Exception as error:  # the other kernels are still worth checking
                driver.report(kernel=name, failure=f"{type(error).__name__}: {error}"[:500])


if __name__ == "__main__":
    main()
