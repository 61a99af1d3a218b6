"""The benchmark for a card: its parts at a tiny size, its time limit, and its count of a step's work."""

import contextlib
import importlib
import io
import json
import pathlib
import re
import runpy
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fixed_rollouts

from rljax import kernels, models
from rljax.models import scratch

ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture
def benchmark(monkeypatch):
    """Imports a script of the benchmark by its name."""
    monkeypatch.syspath_prepend(ROOT / "third_party")
    monkeypatch.syspath_prepend(ROOT / "experiments/benchmarks")
    return importlib.import_module


def run_main(accelerator, capsys, *flags):
    accelerator.FLAGS.unparse_flags()
    status = accelerator.main(accelerator.FLAGS(["accelerator.py", *flags]))
    return status, capsys.readouterr().out


def test_the_parts_run_at_a_tiny_size_on_a_cpu(benchmark, monkeypatch, capsys, tmp_path):
    def in_this_process(command, job, *_):  # which saves importing everything for each part
        (tmp_path / "job.json").write_text(json.dumps(job))
        monkeypatch.setattr(sys, "argv", [command[1], str(tmp_path / "job.json")])
        monkeypatch.setattr(sys, "stdin", io.StringIO())
        with contextlib.redirect_stdout(io.StringIO()) as out:
            runpy.run_path(command[1], run_name="__main__")
        yield from (json.loads(line[3:]) for line in out.getvalue().splitlines() if line.startswith("@@ "))

    accelerator = benchmark("accelerator")
    monkeypatch.setattr(accelerator, "reports", in_this_process)
    monkeypatch.setattr(accelerator, "installed_peers", lambda _: ["transformers"])
    status, out = run_main(accelerator, capsys, "--parts=kernels,dense,peer", "--steps=1")
    assert status == 0 and "MEAN NOTHING" in out and out.count("no kernel here") == 5
    assert re.search(r"compilations: [1-9]\d* in the first step .* and 0 in the timed", out)
    assert (
        "(aim 70%)" in out and "(aim 50%)" in out and re.search(r"rljax is [\d.]+ times as fast as transformers", out)
    )


STAND_IN = """
import json, sys, time
job = json.load(open(sys.argv[1]))
if "check" in job:
    card = dict(kind="Card", platform="gpu", memory_gb=21, dtype="bfloat16", flops=1e14, bytes=1e12, datasheet=None)
    print("@@", json.dumps(card | dict(versions="")))
    print("@@", json.dumps(dict(kernel="odd", errors=dict(values=float("nan")), seconds=1, plain_seconds=1)))
elif job["model"]["model_type"] == "qwen3_5_text":
    time.sleep(60)
elif job["model"]["model_type"] == "qwen3_moe":
    sys.exit("Out of memory.")
else:
    step = dict(seconds=7, sample_seconds=3, update_seconds=4, reply_tokens=10, peak_bytes=1, logprob_gap=0)
    work = dict(decode_bytes=1.2e12, update_flops=4e13, train_seconds=3, compilations=2)
    step |= dict(compile_seconds=3, sample_compile_seconds=1)
    for _ in job["batches"]:
        print(f"@@ {json.dumps(step)}\\n@@ {json.dumps(work)}")
"""


def test_parts_that_fail_or_hang_are_reported_and_the_rest_run_in_time(benchmark, monkeypatch, capsys, tmp_path):
    accelerator = benchmark("accelerator")
    monkeypatch.setattr(accelerator, "HERE", tmp_path)
    monkeypatch.setitem(accelerator.PARTS, "hybrid", 2)
    for script in ("rljax_kernels.py", "rljax_steps.py"):
        (tmp_path / script).write_text(STAND_IN)
    started = time.monotonic()
    status, out = run_main(accelerator, capsys, "--parts=kernels,hybrid,experts,lora", "--seconds=30")
    assert time.monotonic() - started < 30
    assert status == 1 and "--parts=kernels,hybrid,experts\n" in out
    assert "odd: WRONG" in out and "ran out of time" in out and "Out of memory." in out and "the medium size" in out
    assert "a second: 160 " in out and "60% of the bandwidth" in out and "40% of the peak rate" in out


def test_a_kernel_is_compared_with_the_plain_path(benchmark):
    def off_in_its_gradient(x):
        return x, x * (1.5 if kernels.enabled() else 1)

    errors = benchmark("rljax_kernels").compare(off_in_its_gradient, (jnp.ones(3),))["errors"]
    assert errors == pytest.approx({"values": 0, "gradients": 0.5})


def test_the_floor_counts_recurrent_layers_experts_and_adapters(benchmark):
    shape = dict(model_type="qwen3_5_moe_text", vocab_size=300, hidden_size=8, num_attention_heads=2, head_dim=8)
    shape |= dict(num_key_value_heads=1, layer_types=["linear_attention", "full_attention"])
    shape |= dict(linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=4, linear_value_head_dim=3)
    shape |= dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=6, shared_expert_intermediate_size=10)
    architecture, _ = scratch.describe_scratch("", shape)
    batch = fixed_rollouts([5], [[2, 1]])

    delta = 8 * (14 + 6 + 2 + 2) + 14 * 4 + 6 * 8  # its inputs, convolution and output
    attention = 8 * (32 + 8 + 8) + 16 * 8  # gated queries, keys and values, and the output
    dense = delta + attention + 2 * (3 * 8 * 10 + 8 + 4 * 8)  # the shared expert, its gate and the router
    expert = 3 * 8 * 6
    active = dense + 2 * 2 * expert
    head = 300 * 8
    state = 2 * 4 * 3
    prefill = 5 * (2 * active + 6 * state) + 4 * 16 * 5**2 / 2
    decode = np.array([2, 1]) * (2 * (active + head) + 6 * state + 4 * 16 * np.array([6, 7]))
    # Two rows choose three of the four experts on average, and read their prompt once.
    read = dense + head + 2 * expert * np.array([3, 2]) + 2 * state * np.array([2, 1]) + 16 * np.array([5 + 2, 5 + 2])

    work = benchmark("floor").work(models.Decoder(architecture, "float32"), batch)
    assert work.prefill_flops == prefill and work.update_flops == 3 * (prefill + decode.sum())
    np.testing.assert_array_equal([work.decode_flops, work.decode_bytes], [decode, 4 * read])

    adapted = benchmark("floor").work(models.Decoder(architecture, "float32", 2, lora_targets=["o_proj"]), batch)
    frozen = 2 * (8 * active + 3 * head)  # for 5 tokens of the prompt and 3 of replies
    assert adapted.update_flops == work.update_flops - frozen + 3 * 2 * 8 * 2 * (16 + 8)
