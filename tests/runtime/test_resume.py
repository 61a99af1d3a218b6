import json
import pathlib
import resource
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from forks import forked
from helpers import command, lines, run_forked, smoke, untimed

import rljax
from rljax import UsageError
from rljax.experiments import gsm8k
from rljax.models import precision
from rljax.runtime import _start
from rljax.runtime.workdir import checkpoints
from rljax.runtime.workdir.folder import Workdir

# 16 tasks at 4 a step, so steps 4 and 8 end an epoch.
SETTINGS = {"steps": 9, "checkpoint.every": 2, "eval.every": 3, "recipe.losses.kl.coef": 0.1}
FLAGS = ["--config=gsm8k:smoke", *(f"--config.{key}={value}" for key, value in SETTINGS.items())]

# Kills its own process just before the n-th call of a function.
KILLER = """
import os, pkgutil, signal, sys
from rljax import cli
(owner, _, name), calls = sys.argv[1].rpartition("."), [int(sys.argv[2])]
owner = pkgutil.resolve_name(owner)
original = getattr(owner, name)
def deadly(*args, **kwargs):
    calls[0] -= 1
    if not calls[0]:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*args, **kwargs)
setattr(owner, name, deadly)
cli.main(sys.argv[3:])
"""


def train(workdir, changes=None):
    return rljax.train(smoke(SETTINGS | (changes or {}), gsm8k), workdir)


def same_run(config):
    run = rljax.config.override(config, {})
    run.needs = {}
    return run


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    train(workdir)
    return workdir


def test_a_run_records_its_default_type_and_keeps_it_on_another_device(unbroken, tmp_path, monkeypatch):
    auto = {"model.dtype": "auto", "steps": 2}
    monkeypatch.setattr(precision, "default_dtype", lambda *_: "float32")
    train(tmp_path, auto)
    monkeypatch.setattr(precision, "default_dtype", lambda *_: "bfloat16")
    train(tmp_path, auto | {"steps": 3})
    assert Workdir(tmp_path).header()["config"]["model"]["dtype"] == "float32"
    assert lines(tmp_path)[3]["grad_norm"] == lines(unbroken)[3]["grad_norm"]
    with pytest.raises(UsageError, match=r"model\.dtype was 'float32' and is now 'bfloat16'"):
        train(tmp_path, {"model.dtype": "bfloat16"})


def test_a_needed_run_keeps_its_type_if_the_run_that_needs_it_begins_on_another_device(unbroken, tmp_path, monkeypatch):
    class Reached(Exception):
        pass

    def only_check(needed, path):
        Workdir(path).check(needed)
        raise Reached

    config = smoke(SETTINGS | {"model.dtype": "auto"}, gsm8k)
    config.needs = {"start": rljax.bind(same_run)}
    shutil.copytree(unbroken, tmp_path / "start")
    monkeypatch.setattr(precision, "default_dtype", lambda *_: "bfloat16")
    with pytest.raises(Reached):
        _start.start(config, Workdir(tmp_path), {}, only_check)


@pytest.mark.newest
def test_a_workdir_holds_what_the_docs_say(unbroken):
    metrics = lines(unbroken)
    assert [line["step"] for line in metrics] == list(range(10))
    assert [line["step"] for line in metrics if "eval/score" in line] == [0, 3, 6, 9]
    assert {"loss", "grad_norm", "time/step", "reward/mean", "entropy", "time/tokens_per_second"} <= set(metrics[1])
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in metrics[1:])
    assert {"prompt", "completion", "reward"} <= set(lines(unbroken, "samples.jsonl")[0])
    assert json.loads((unbroken / "config.json").read_text())["format"] == 2
    assert b"reward/mean" in next(unbroken.glob("tensorboard/events.*")).read_bytes()
    best = max(metrics[3::3], key=lambda line: line["eval/score"])["step"]  # the earliest, of equal ones
    assert {folder.name for folder in (unbroken / "checkpoints").iterdir()} == {str(best), "8", "9", "frozen"}


def test_killed_with_a_torn_line_in_its_log_a_run_finishes_as_an_unbroken_one(unbroken, tmp_path):
    """tests/experiments/test_kills.py has kills at random moments."""
    moments = [
        ("rljax.runtime.workdir.checkpoints.write_whole", 2),  # in the first checkpoint, with its arrays written
        ("rljax.runtime.logs.records.Records._draw", 6),  # a step beyond the checkpoint that ends an epoch
    ]
    for target, call in moments:
        argv = [sys.executable, "-c", KILLER, target, str(call), "train", *FLAGS, f"--workdir={tmp_path}"]
        killed = subprocess.run(forked(argv), capture_output=True, text=True, check=False)
        assert killed.returncode == -signal.SIGKILL, (target, killed.stderr)
        with open(tmp_path / "metrics.jsonl", "a") as file:
            file.write('{"step": 99, "lo')
    train(tmp_path)
    assert untimed(tmp_path) == untimed(unbroken)
    assert lines(tmp_path, "samples.jsonl") == lines(unbroken, "samples.jsonl")
    assert len(list(tmp_path.glob("tensorboard/events.*"))) == 1


@pytest.mark.newest
def test_a_finished_run_can_be_run_again_and_extended(unbroken, tmp_path):
    for steps in (3, 3, 9):
        train(tmp_path, {"steps": steps})
    assert untimed(tmp_path) == untimed(unbroken)
    with pytest.raises(UsageError, match="already at step 9"):
        train(tmp_path, {"steps": 5})


def test_a_checkpoint_that_cannot_be_written_is_reported_and_leaves_the_last_one_whole(unbroken, tmp_path):
    train(tmp_path, {"steps": 3})
    limit = (
        f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (60_000, 60_000)); import rljax.__main__ as m"
    )
    argv = [sys.executable, "-c", f"{limit}; m.main()", "train", *FLAGS, f"--workdir={tmp_path}"]
    full = subprocess.run(forked(argv), capture_output=True, text=True, check=False)
    assert full.returncode == 1 and "Traceback" not in full.stderr, full.stderr
    assert "step 4 could not be written" in full.stderr and "step 3 is whole" in full.stderr
    assert checkpoints.Checkpoints(Workdir(tmp_path).path).steps() == [2, 3]
    train(tmp_path)
    assert untimed(tmp_path) == untimed(unbroken)


def test_another_config_is_refused_with_the_difference(unbroken):
    before = (unbroken / "config.json").read_bytes(), untimed(unbroken)
    with pytest.raises(UsageError, match=r"recipe.losses.policy.high was 0.2 and is now 0.3.*init_from"):
        train(unbroken, {"recipe.losses.policy.high": 0.3})
    assert ((unbroken / "config.json").read_bytes(), untimed(unbroken)) == before


def test_changed_data_is_refused(tmp_path):
    path = tmp_path / "rows.jsonl"
    rows = gsm8k.made_up_problems("train")
    path.write_text("\n".join(map(json.dumps, rows)))
    train(tmp_path / "run", {"data.path": str(path), "steps": 0})
    path.write_text("\n".join(map(json.dumps, rows[::-1])))
    with pytest.raises(UsageError, match="data has changed"):
        train(tmp_path / "run", {"data.path": str(path)})


def test_a_workdir_in_use_or_holding_other_files_is_refused(tmp_path):
    with Workdir(tmp_path).held(), pytest.raises(UsageError, match="in use by another run"):
        train(tmp_path)
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UsageError, match=r"holds metrics\.jsonl"):
        train(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == "mine"


def test_a_run_from_a_trained_adapter_takes_that_policy_as_its_reference(tmp_path):
    lora = {"model.lora_rank": 2, "optimizer.learning_rate": 0.03, "steps": 2}
    train(tmp_path / "first", lora)
    assert lines(tmp_path / "first")[-1]["loss/kl"] > 1e-4
    train(tmp_path / "second", lora | {"init_from": str(tmp_path / "first"), "steps": 1})
    assert lines(tmp_path / "second")[1]["loss/kl"] < 1e-9

    train(tmp_path / "merged", {"init_from": str(tmp_path / "first"), "steps": 0})
    first, merged = (rljax.runtime.load_model(tmp_path / name)[0](np.arange(9)[None]) for name in ("first", "merged"))
    np.testing.assert_allclose(merged, first, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a second process would share the accelerator")
def test_a_torn_compile_cache_entry_is_replaced(tmp_path):
    code = "import jax, rljax.runtime.compile_cache as c; c.enable(''); [jax.jit(lambda x: x + 1)(1) for _ in '12']"
    env = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    run_forked([sys.executable, "-c", code], env)
    (entry,) = pathlib.Path(tmp_path).iterdir()
    entry.write_bytes(entry.read_bytes()[:50])
    assert "Error reading" not in run_forked([sys.executable, "-c", code], env).stderr
    assert entry.stat().st_size > 50


def test_profile_writes_a_trace(tmp_path):
    run_forked(command("train", *FLAGS, "--config.steps=2", "--config.profile=True", f"--workdir={tmp_path}"))
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
