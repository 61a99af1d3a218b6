"""A short seeded form of the benchmark that kills runs at random moments."""

import json
import pathlib
import runpy
import shutil
import subprocess
import sys

import numpy as np
import tensorstore

BENCHMARKS = pathlib.Path(__file__).parents[2] / "experiments/benchmarks"
CASE = "staleness"  # its checkpoints hold waiting batches too


def change_a_weight(workdir):
    arrays = {"driver": "ocdbt", "base": f"file://{workdir}/checkpoints/8/arrays"}
    keys = [key.decode() for key in tensorstore.KvStore.open(arrays).result().list().result()]
    name = next(key for key in keys if key.startswith("params") and key.endswith("/.zarray")).removesuffix(".zarray")
    weight = tensorstore.open({"driver": "zarr", "kvstore": arrays | {"path": name}}).result()
    weight.write(np.nextafter(weight.read().result(), np.float32(np.inf))).result()
    return f"checkpoints/8/arrays/{name}"


def change_a_metric(workdir):
    lines = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    lines[4]["loss"] = np.nextafter(lines[4]["loss"], np.inf)
    (workdir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return "metrics.jsonl"


def repeat_a_sample(workdir):
    lines = (workdir / "samples.jsonl").read_text().splitlines(keepends=True)
    (workdir / "samples.jsonl").write_text("".join([*lines, lines[-1]]))
    return "samples.jsonl"


def change_a_waiting_batch(workdir):
    with np.load(workdir / "checkpoints/3/queue.npz") as file:
        arrays = dict(file)
    np.savez(workdir / "checkpoints/3/queue.npz", **(arrays | {"0": arrays["0"] + 1}))
    return "checkpoints/3/queue.npz/0"


def lose_the_best_checkpoint(workdir):
    shutil.rmtree(workdir / "checkpoints/3")
    return "checkpoints/3/"


def test_a_killed_run_ends_as_an_unbroken_one_and_a_planted_difference_would_be_noticed(tmp_path):
    flags = [f"--cases={CASE}", "--kills=3", "--seed=0", "--nofresh", f"--workdir={tmp_path}"]
    result = subprocess.run([sys.executable, BENCHMARKS / "kills.py", *flags], capture_output=True, text=True)
    assert result.returncode == 0 and f"| `{CASE}` | 3 | The same |" in result.stdout, result.stdout + result.stderr

    folder = tmp_path / CASE
    assert "Resuming from step" in (folder / "output.txt").read_text()
    differences = runpy.run_path(str(BENCHMARKS / "kill_comparison.py"))["differences"]
    for plant in (change_a_weight, change_a_metric, repeat_a_sample, change_a_waiting_batch, lose_the_best_checkpoint):
        workdir = shutil.copytree(folder / "run", tmp_path / plant.__name__)
        changed = plant(workdir)
        found = differences(workdir, folder / "unbroken")
        assert found and all(name.startswith(changed) for name in found), plant.__name__
