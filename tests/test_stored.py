"""Workdirs as each released format wrote them. They are never made again: a new format adds its own beside them."""

import json
import os
import pathlib
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import assert_same_metrics, lines, untimed

import rljax
from rljax import experiment_files
from rljax.cli import main
from rljax.config import leaves, record
from rljax.experiments import preference
from rljax.learners import TextLearner
from rljax.recipes.control_defaults import CONTROL
from rljax.recipes.denoiser_defaults import DENOISER_METHODS
from rljax.runtime import phases, saved_config
from rljax.runtime.workdir import format_1_data, formats, function_names, trust
from rljax.runtime.workdir.folder import Workdir

STORED = pathlib.Path(__file__).with_name("stored")
EXPECTED = {file.parent.name: json.loads(file.read_text()) for file in STORED.glob("*/expected.json")}
RUNS = [f"{folder}/{name}" for folder, runs in sorted(EXPECTED.items()) for name in runs]
METHODS = [
    json.loads(line) for file in sorted(STORED.glob("*/methods.jsonl")) for line in file.read_text().splitlines()
]
# To save time, these are restored whole but take no step. RLJAX_RESUME_ALL=1 resumes them too.
ONLY_OPENED = [
    run
    for run in RUNS
    if run.startswith("format_2/")
    and run.split("/")[1] not in ("phases", "pool", "carry_over", "denoiser")
    and not os.environ.get("RLJAX_RESUME_ALL")
]
MENDED = ["format_1/labelled", "format_1/calls"]  # they have tests of their own


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """Copies a stored run, as onto another machine, and goes to the folder with its inputs."""

    def copy(run):
        monkeypatch.setenv("HOME", str(tmp_path))
        inputs = shutil.copytree((STORED / run).with_name("inputs"), tmp_path / "inputs")
        monkeypatch.chdir(inputs)
        monkeypatch.syspath_prepend(inputs)
        return shutil.copytree(STORED / run, tmp_path / "run")

    return copy


def config_of(header):
    """The config that the command which started a run makes today."""
    return phases.override(experiment_files.load(header["experiment"])(header["variant"]), header["overrides"])


def resume(workdir, phase="", **changes):
    header = json.loads((workdir / phase / "config.json").read_text())
    flags = [f"--config.{key}={value}" for key, value in (header["overrides"] | {"steps": 3} | changes).items()]
    main(["train", f"--config={header['experiment']}:{header['variant']}", *flags, f"--workdir={workdir}"])


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize("run", [run for run in RUNS if run not in MENDED + ONLY_OPENED])
def test_it_is_evaluated_and_exported_and_resumes_as_the_release_did(run, copied, tmp_path, capsys):
    folder, name = run.split("/")
    workdir = copied(run)
    expected = EXPECTED[folder][name]
    phase = expected.get("phase", "")
    before = untimed(workdir / phase)

    has_own_code = name in ("gymnasium", "flattened", "phases", "pool", "sets", "carried_episodes")
    main(["eval", f"--workdir={workdir}", *(["--trust"] if has_own_code else [])])
    found = {f"eval/{key}": value for key, value in json.loads(capsys.readouterr().out).items()}
    assert_same_metrics([found], [{key: value for key, value in before[-1].items() if key.startswith("eval/")}])

    if "logits" in expected:
        main(["export", f"--workdir={workdir}", f"--output={tmp_path / 'model'}"])
        (kind,) = json.loads((tmp_path / "model/config.json").read_text())["architectures"]
        model = getattr(transformers, kind).from_pretrained(tmp_path / "model")
        logits = model(torch.tensor([[1, 2, 3, 4]])).logits.detach().numpy()
        last = logits.reshape(-1, logits.shape[-1])[-1]
        np.testing.assert_allclose(last if len(last) != 2 else last[1:] - last[0], expected["logits"], atol=1e-5)

    resume(workdir, phase)
    assert untimed(workdir / phase)[:-1] == before
    assert_same_metrics(untimed(workdir / phase)[-1:], [expected["step_3"]])
    assert json.loads((workdir / phase / "checkpoints/3/progress.json").read_text())["format"] == formats.FORMAT
    resume(workdir, phase)  # with today's header and checkpoint, beside the old frozen weights and assets
    assert len(lines(workdir / phase)) == 4


@pytest.mark.parametrize("run", ONLY_OPENED)
def test_its_config_and_data_are_accepted_and_all_its_state_is_restored(run, copied):
    workdir = copied(run)
    before = untimed(workdir)
    with rljax.Run(config_of(Workdir(workdir).stored_header()), workdir) as opened:
        assert opened.step == 2 and not opened.finished
    assert untimed(workdir) == before


def test_a_run_on_misread_labels_goes_on_with_the_right_ones_and_its_own_prompts(copied, messages):
    workdir = copied("format_1/labelled")
    resume(workdir)
    assert any("labels, scores or chats of this data rightly" in line for line in messages)
    evaluated = [sample for sample in lines(workdir, "samples.jsonl") if sample["step"] == 3]
    assert evaluated and all(x["completion"] != "NO" and x["prompt"].endswith("?") for x in evaluated)
    resume(workdir, steps=4)
    assert lines(workdir)[-1]["step"] == 4


def test_a_run_whose_calls_were_dropped_goes_on_with_them(copied, messages):
    workdir = copied("format_1/calls")
    before = untimed(workdir)
    resume(workdir)
    assert any("labels, scores or chats of this data rightly" in line for line in messages)
    *earlier, last = untimed(workdir)
    assert earlier == before
    assert last["trained_tokens"] > 3 * EXPECTED["format_1"]["calls"]["step_3"]["trained_tokens"]


def test_a_branch_of_a_stored_run_reads_its_data_as_that_did(copied, tmp_path):
    workdir = copied("format_1/questions")
    config = rljax.config.override(saved_config.revived(str(workdir), trusted=False), {"steps": 3})
    rljax.train(rljax.config.override(config, {"branch_from": str(workdir)}), tmp_path / "branch")
    assert_same_metrics(untimed(tmp_path / "branch")[-1:], [EXPECTED["format_1"]["questions"]["step_3"]])
    assert Workdir(tmp_path / "branch").header()["first_format"] == 1


def test_rows_that_a_reward_has_come_to_refuse_do_not_stop_a_stored_run(copied, tmp_path, monkeypatch):
    def refuse(rows):
        raise rljax.UsageError("These rows are refused.")

    workdir = copied("format_1/questions")
    config = saved_config.revived(str(workdir), trusted=False)
    monkeypatch.setattr(config.rewards.right_sum.fn, "check_rows", refuse, raising=False)
    rljax.train(rljax.config.override(config, {"steps": 2}), workdir)
    with pytest.raises(rljax.UsageError, match="These rows"):
        rljax.train(config, tmp_path / "new")


def test_a_run_whose_null_labels_were_misread_goes_on_with_the_right_ones(tmp_path):
    pair, single = {"chosen": "a", "rejected": "b", "label": None}, {"completion": "c"}
    rows = [{"prompt": f"p{i}"} | (pair if i % 2 else single | {"label": bool(i % 4)}) for i in range(20)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = rljax.config.override(preference.get_config("kto,smoke"), {"data.path": str(tmp_path / "rows.jsonl")})
    learner = TextLearner(format_1_data.with_conventions(config, {"first_format": 1}))
    released = {"format": 1, "data": "7a5852c6e7235ca5e5442a4284d15b210196423b6ca6422a5c60fb4353b446ab"}
    assert format_1_data.check_data(released, learner, TextLearner) == (True, True)
    assert {row["label"] for row in learner.source.tasks.rows if row["completion"] == "b"} == {False}


def test_changed_data_is_still_refused(copied):
    workdir = copied("format_1/labelled")
    pathlib.Path("labelled.csv").write_text(pathlib.Path("labelled.csv").read_text().replace("after 1?", "after 0?"))
    with pytest.raises(SystemExit, match="data has changed"):
        resume(workdir)


def test_weights_that_read_plain_questions_go_on_to_in_a_new_run_and_overlap_is_reported(copied, tmp_path, messages):
    workdir = copied("format_1/questions")
    config = saved_config.revived(str(workdir), trusted=False)
    assert rljax.evaluate(config, workdir)["trained_on"] == 3 / 5
    rljax.train(rljax.config.override(config, {"init_from": str(workdir), "steps": 1}), tmp_path / "next")
    assert all(sample["prompt"].startswith("What is") for sample in lines(tmp_path / "next", "samples.jsonl"))
    assert any(line.startswith("Took 3 of 12 rows out of training") for line in messages)


def test_a_damaged_checkpoint_of_format_1_is_named(copied):
    workdir = copied("format_1/text")
    largest = max((workdir / "checkpoints/2/arrays").glob("d/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(SystemExit, match="step 2 is damaged"):
        resume(workdir)
    shutil.rmtree(workdir / "checkpoints")
    with pytest.raises(SystemExit, match="checkpoints are gone"):
        resume(workdir, steps=2)


@pytest.mark.parametrize(("version", "count"), [(1, 116), (2, 174)])
def test_every_method_of_a_format_is_stored(version, count):
    stored = {row["method"] for row in METHODS if row["header"]["format"] == version}
    assert len(stored) == count
    assert stored <= {*rljax.recipes.METHODS, *DENOISER_METHODS, *(f"control:{name}" for name in CONTROL)}


@pytest.mark.parametrize("row", METHODS, ids=lambda row: f"format_{row['header']['format']}/{row['method']}")
def test_the_same_command_has_the_recorded_config_of_each_method(row, tmp_path):
    header = row["header"]
    (tmp_path / "config.json").write_text(json.dumps(header))
    (tmp_path / "checkpoints/2").mkdir(parents=True)
    (tmp_path / "checkpoints/2/progress.json").touch()
    config = phases.run_named(config_of(header), header.get("phase", ""))
    Workdir(tmp_path).check(config)
    revived = dict(leaves(record(saved_config.revived(str(tmp_path), trusted=False))))
    assert revived == dict(leaves(record(formats.with_kept_defaults(config, Workdir(tmp_path).header()))))


def test_a_function_is_found_wherever_it_lives_or_by_its_new_name(copied, monkeypatch):
    workdir = copied("format_1/text")
    config = saved_config.revived(str(workdir), trusted=False)

    def as_if_moved(header):
        header["config"]["recipe"]["losses"]["policy"]["fn"] = "rljax.gone:ppo_clip"
        header["config"]["recipe"]["collect"]["fn"] = "rljax.learners:old_name"

    edit(workdir / "config.json", as_if_moved)
    with pytest.raises(rljax.UsageError, match=r"config: recipe.collect.fn was '\S+old_name' and [^;]*\. Choose"):
        Workdir(workdir).check(config)
    monkeypatch.setitem(function_names.RENAMED, "rljax.learners:old_name", "rljax.learners:sample_groups")
    Workdir(workdir).check(config)
    assert saved_config.revived(str(workdir), trusted=False).recipe.losses.policy.fn is rljax.losses.ppo_clip


def test_a_default_that_has_changed_does_not_stop_the_same_command_but_another_value_does(copied, monkeypatch):
    workdir = copied("format_1/text")
    config = saved_config.revived(str(workdir), trusted=False)
    changed = formats.Default("optimizer.b2", False, 2, then=0.999, now=0.95)
    monkeypatch.setattr(formats, "DEFAULTS", (*formats.DEFAULTS, changed))
    config.optimizer.b2 = 0.95
    Workdir(workdir).check(config)
    assert formats.with_kept_defaults(config, Workdir(workdir).header()).optimizer.b2 == 0.999
    config.optimizer.b2 = 0.9
    with pytest.raises(rljax.UsageError, match=r"optimizer.b2 was 0.999 and is now 0.9\."):
        Workdir(workdir).check(config)


def test_a_mark_of_trust_from_format_1_still_holds(copied):
    workdir = copied("format_1/gymnasium")
    with pytest.raises(rljax.UsageError, match="--trust"):
        saved_config.revived(str(workdir), trusted=False)
    mark = trust._mark(Workdir(workdir).stored_header())
    assert mark.name == "b2c8731b98f41ed89e807eff78408c08c428d51ddb35d41323ec3a8e55e3f870"  # as it was then
    mark.parent.mkdir(parents=True)
    mark.touch()
    assert saved_config.revived(str(workdir), trusted=False).env.name == "small_numbers:Corridor-v0"


def test_a_later_format_is_refused(copied):
    workdir = copied("format_1/text")
    edit(workdir / "checkpoints/2/progress.json", lambda progress: progress.update(format=formats.FORMAT + 1))
    with pytest.raises(SystemExit, match="Upgrade rljax"):
        resume(workdir)
