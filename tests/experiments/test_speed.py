import json
import pathlib
import sys

from helpers import run

SPEED = pathlib.Path(__file__).parents[2] / "experiments/benchmarks/speed.py"


def test_a_gpu_workload_runs_at_a_tiny_size_on_a_cpu():
    argv = [sys.executable, SPEED, "--workload=gpu_long", "--tiny", "--steps=1", "--json"]
    env = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    result = json.loads(run(argv, env).stdout.splitlines()[-1])
    assert not result["failures"]
    assert min(result["seconds_per_step"].values()) > result["floor_seconds"] > 0
    assert all(10 < tokens < 70 for tokens in result["reply_tokens"].values())
