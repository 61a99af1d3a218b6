"""Makes a format's folder of tests/stored. Run it once, with the release that writes that format.

    python tests/store.py tests/stored/format_N

The folder must already hold `inputs/`. Each workdir is as a kill would leave it after step 2 of 3; of a run in phases,
in its last phase. What the unbroken run went on to compute is kept beside it. (For format 1's `gymnasium` and
`flattened`, it is what the release computed on resuming, since that truncated the episodes under way.)

`RUNS` is the latest format's list. Each earlier folder was made by this file as its own release had it.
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
from rljax.recipes.denoiser_defaults import DENOISER_METHODS
from rljax.runtime import phases
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir

TINY = {
    "model.scratch.num_hidden_layers": "1",
    "model.scratch.hidden_size": "16",
    "model.scratch.intermediate_size": "16",
}
RUNS = {
    "lora": ("toy:hapo", TINY | {"model.lora_rank": "2", "recipe.losses.kl.coef": "0.1"}),
    "second_model": ("toy:cooper", TINY | {"recipe.reward_model.warmup": "1"}),
    "collector_memory": ("toy:remix", TINY),
    "carry_over": ("toy:tis", TINY | {"rollout.carry_over": "2"}),
    "carried_episodes": ("own_runs.py:episodes", TINY | {"rollout.carry_over": "2"}),
    "pool": ("own_runs.py:pool", TINY),
    "sets": ("own_runs.py:sets", TINY | {"data.shares.endless": "0.5"}),
    "phases": ("own_runs.py:phases", TINY),
    "roles": ("tic_tac_toe:grpo", TINY),
    "own_module": ("recurrent:grpo", {"model.make.width": "8"}),
    "vision_queue": ("shapes:grpo", TINY | {"staleness": "1", "model.lora_rank": "2"}),
    "denoiser": ("points:flow_grpo", {}),
    "wrappers": ("safe_goals:sac", {"env.max_steps": "3", "recipe.wrappers.cost_limit.episodes": "2"}),
    "players": ("control:ippo", {"model.widths": "(4,)"}),
    "gymnasium": ("control:dqn", {"env.name": "small_numbers:Corridor-v0"}),
}
EXPORTED = ("lora", "phases")


def smoke(name, overrides):
    """Returns the config of an experiment's method, and the origin that a workdir records of it."""
    experiment, method = name.split(":")
    variant = f"{method},smoke"
    overrides = overrides | {"checkpoint.every": "2", "checkpoint.keep": "1", "eval.every": "2"}
    config = phases.override(experiment_files.load(experiment)(variant), overrides)
    return config, {"experiment": experiment, "variant": variant, "overrides": overrides, "directory": ""}


def train(config, origin, workdir, stopped):
    """Runs in `workdir`, copies that to `stopped` a step before the end, and returns what to expect of the copy."""
    phase = list(phases.runs_of(config))[-1]
    save = Checkpoints.save

    def save_and_copy(checkpoints, step, *arguments):
        save(checkpoints, step, *arguments)
        if step == 2 and os.fspath(checkpoints.folder.parent) == os.fspath(workdir / phase):
            shutil.copytree(workdir, stopped, ignore=shutil.ignore_patterns(".lock", "tensorboard"))

    Checkpoints.save = save_and_copy
    try:
        rljax.train(config, workdir, origin=origin)
    finally:
        Checkpoints.save = save
    last = json.loads((workdir / phase / "metrics.jsonl").read_text().splitlines()[-1])
    return {"phase": phase, "step_3": {key: value for key, value in last.items() if not key.startswith("time/")}}


def store_workdirs(folder, scratch):
    expected = {}
    for name, (experiment, overrides) in RUNS.items():
        expected[name] = train(*smoke(experiment, overrides), scratch / name, folder / name)
        if name in EXPORTED:
            model, _ = rljax.runtime.load_model(folder / name)
            expected[name]["logits"] = np.asarray(model(np.array([[1, 2, 3, 4]])))[0, -1].tolist()
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def store_methods(folder, scratch):
    """A workdir for every method would be too large, so this keeps its config.json, which is checked on resuming."""
    methods = {name: f"{method.experiment}:{name}" for name, method in rljax.recipes.METHODS.items()}
    methods |= {name: f"points:{name}" for name in DENOISER_METHODS}
    methods |= {f"control:{name}": f"control:{name}" for name in CONTROL}
    with open(folder / "methods.jsonl", "w") as file:
        for method, experiment in methods.items():
            config, origin = smoke(experiment, {})
            phase, config = list(phases.runs_of(config).items())[-1]
            if phase:
                origin["phase"] = phase
            workdir = Workdir(tempfile.mkdtemp(dir=scratch))
            workdir.write_header(config, origin, resuming=False)
            row = {"method": method, "header": workdir.stored_header()}
            print(json.dumps(row, separators=(",", ":")), file=file)


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1]).resolve()
    scratch = pathlib.Path(tempfile.mkdtemp(prefix="runs-"))
    os.chdir(folder / "inputs")
    sys.path.append(os.getcwd())
    store_methods(folder, scratch)
    store_workdirs(folder, scratch)
    print(f"The whole workdirs are in {scratch}.")
