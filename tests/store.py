"""Makes a format's folder of tests/stored. Run it once, with the release that writes that format.

    python tests/store.py tests/stored/format_N

The folder must already hold `inputs/`. Each workdir is as a kill would leave it after step 2 of 3. What the unbroken
run went on to compute is kept beside it. (For format 1's `gymnasium` and `flattened`, it is what the release computed
on resuming, since that truncated the episodes under way.)
"""

import json
import os
import pathlib
import shutil
import sys
import tempfile

import numpy as np

import rljax
from rljax import experiment_files
from rljax.recipes.control_defaults import CONTROL
from rljax.runtime.workdir.checkpoints import Checkpoints

TINY = {
    "model.scratch.num_hidden_layers": "1",
    "model.scratch.hidden_size": "16",
    "model.scratch.intermediate_size": "16",
}
RUNS = {
    "second_model": ("toy:cooper", TINY | {"recipe.reward_model.warmup": "1"}),
    "queue": ("toy:tis", TINY | {"staleness": "2"}),
    "collector_memory": ("toy:remix", TINY),
    "delayed_copy": ("toy:nlpo", TINY | {"recipe.delay": "2"}),
    "lora": ("toy:hapo", TINY | {"model.lora_rank": "2", "recipe.losses.kl.coef": "0.1"}),
    "needs": ("preference:grpo", TINY),
    "process_reward_model": ("process_reward:prm", TINY),
    "episodes": ("maze:gigpo", TINY),
    "recorded_episodes": ("maze:filtered_bc", TINY),
    "questions": ("arithmetic:grpo", TINY | {"data.path": "questions.parquet", "data.eval_path": "held_out.parquet"}),
    "labelled": ("sft:sft", TINY | {"data.path": "labelled.csv"}),
    "calls": ("sft:sft", TINY | {"data.path": "calls.jsonl"}),
    "developer": ("arithmetic:grpo", TINY | {"data.path": "developer.jsonl"}),
    "numbered": ("preference:dpo", TINY | {"data.path": "numbered.csv"}),
    "sac": ("control:sac", {}),
    "residual": ("control:residual", {}),
    "gymnasium": ("control:dqn", {"env.name": "small_numbers:Corridor-v0"}),
    "flattened": ("control:ppo", {"env.name": "signposts:Signposts-v0", "model.widths": "(2,)"}),
}


def train(name, overrides, workdir, stopped):
    """Runs three steps in `workdir`, copies it to `stopped` after the second, and returns its metrics."""
    experiment, method = name.split(":")
    variant = f"{method},smoke"
    overrides = overrides | {"checkpoint.every": "2", "checkpoint.keep": "1", "eval.every": "2"}
    config = rljax.config.override(experiment_files.load(experiment)(variant), overrides)
    save = Checkpoints.save

    def save_and_copy(checkpoints, step, *arguments):
        save(checkpoints, step, *arguments)
        if step == 2 and os.fspath(checkpoints.folder.parent) == os.fspath(workdir):
            shutil.copytree(workdir, stopped, ignore=shutil.ignore_patterns(".lock", "tensorboard"))

    Checkpoints.save = save_and_copy
    try:
        origin = {"experiment": experiment, "variant": variant, "overrides": overrides, "directory": ""}
        rljax.train(config, workdir, origin=origin)
    finally:
        Checkpoints.save = save
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if not key.startswith("time/")} for line in lines]


def store_workdirs(folder, scratch):
    file = folder / "expected.json"
    expected = json.loads(file.read_text()) if file.exists() else {}
    for name, (experiment, overrides) in RUNS.items():
        expected[name] = {"step_3": train(experiment, overrides, scratch / name, folder / name)[-1]}
        if not experiment.startswith("control:"):
            model, _ = rljax.runtime.load_model(folder / name)
            expected[name]["logits"] = np.asarray(model(np.array([[1, 2, 3, 4]])))[0, -1].tolist()
    file.write_text(json.dumps(expected, indent=1) + "\n")


def store_methods(folder, scratch):
    """The workdirs themselves would be too large, so this keeps what is checked on resuming, and the figures."""
    methods = {name: f"{method.experiment}:{name}" for name, method in rljax.recipes.METHODS.items()}
    methods |= {f"control:{name}": f"control:{name}" for name in CONTROL}
    with open(folder / "methods.jsonl", "w") as file:
        for method, experiment in methods.items():
            stopped = scratch / "stopped" / method.replace(":", "_")
            metrics = train(experiment, {}, scratch / "whole" / stopped.name, stopped)
            header = json.loads((stopped / "config.json").read_text())
            progress = json.loads((stopped / "checkpoints/2/progress.json").read_text())
            row = {"method": method, "header": header, "data": progress["data"], "metrics": metrics}
            print(json.dumps(row), file=file, flush=True)


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1]).resolve()
    scratch = pathlib.Path(tempfile.mkdtemp(prefix="runs-"))
    os.chdir(folder / "inputs")
    sys.path.append(os.getcwd())
    store_workdirs(folder, scratch)
    store_methods(folder, scratch)
    print(f"The whole workdirs are in {scratch}.")
