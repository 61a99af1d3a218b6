"""What sampling costs under each way of splitting a model over 8 simulated devices, by the compiler's own account."""

import functools
import json
import os
import subprocess
import sys

from rljax.claims import Arm, Trial
from rljax.errors import require
from rljax.types import Metrics

TASK = "Sample from a model of 64 MiB that is trained on 8 simulated devices, with 4-way FSDP and 2-way TP."
NOTE = "Nothing is random, so all seeds agree. The programs are compiled and not run."

_SETTINGS = {
    "model.scratch.hidden_size": 512,
    "model.scratch.intermediate_size": 2048,
    "model.scratch.num_attention_heads": 8,
    "model.scratch.num_key_value_heads": 8,
    "rollout.prompts": 8,
    "rollout.group_size": 2,
    "eval.tasks": 8,
    "eval.samples": 2,
    "mesh.fsdp": 4,
    "mesh.tp": 2,
}


@functools.cache
def planned(layers: int, fsdp: int, tp: int) -> Metrics:
    """Runs `rljax plan` in a new process, since JAX fixes its devices when it starts."""
    chosen = {"model.scratch.num_hidden_layers": layers, "mesh.sampling_fsdp": fsdp, "mesh.sampling_tp": tp}
    command = [sys.executable, "-m", "rljax", "plan", "--config=toy", "--topology=local", "--prompt_tokens=8", "--json"]
    command += [f"--config.{key}={value}" for key, value in (_SETTINGS | chosen).items()]
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    done = subprocess.run(command, env=os.environ | devices, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"rljax plan failed: {done.stderr[-1000:]}")
    plan = json.loads(done.stdout)
    collectives = plan["programs"]["decode"]["collectives"].values()
    return {
        "peak_mib": sum(plan["memory"]["sampling"].values()) / 2**20,
        "collectives": sum(kind["count"] for kind in collectives),
        "largest_collective_kib": max((kind["largest_bytes"] for kind in collectives), default=0) / 2**10,
    }


def sampling_on(name: str, *, fsdp: int, tp: int) -> Arm:
    """An arm that samples on this mesh. rljax chooses a size that is 0."""

    def measure(trial: Trial) -> Metrics:
        return planned(1 if trial.smoke else 4, fsdp, tp)

    return Arm(name, measure=measure)


RESHARDED = sampling_on("Resharded for sampling", fsdp=0, tp=0)
