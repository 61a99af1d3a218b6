"""What goes into a report, and how it is written. test_page.py looks at the page itself."""

import base64
import dataclasses
import gzip
import itertools
import json
import pathlib
import random
import re

import pytest
from made_up_runs import held_out, row, write_run

import rljax
from rljax.cli import main
from rljax.reporting import _report
from rljax.reporting._runs import find_runs
from rljax.reporting._samples import Samples
from rljax.runtime.logs import history
from rljax.runtime.workdir import storage

STORED = pathlib.Path(__file__).parents[1] / "stored/format_1"


def contents(report):
    """The runs with their curves, and the groups of replies."""
    (payload,) = re.findall(r'<script id="payload"[^>]*>([^<]*)<', report.html)
    overview, *groups = map(json.loads, gzip.decompress(base64.b64decode(payload)).splitlines())
    return overview["runs"], groups


def test_a_full_report_keeps_whole_groups_its_findings_and_its_held_out_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(_report, "_MOST_BYTES", 5_400_000)  # Plotly takes 4.7 MB of that
    rng = random.Random(0)
    rows = [row(step, rng.randbytes(1000).hex()) for step in range(1, 151) for _ in range(4)]
    rows[4 * 76]["failure"] = "Timeout"
    rows += [row(step, split="eval", task=task) for step in range(0, 151, 10) for task in range(3)]
    for name in "ab":
        write_run(tmp_path / name, held_out(0.1, 0.2), sorted(rows, key=lambda row: row["step"]))
    report = rljax.report(tmp_path)
    assert 5_200_000 < len(report.html.encode()) <= 5_400_000
    _, groups = contents(report)
    for run in (0, 1):
        trained = [group for group in groups if group["run"] == run and group["split"] == "train"]
        steps = sorted(group["step"] for group in trained)
        assert {1, 77, 150} <= set(steps) and len(steps) < 100
        assert max(later - step for step, later in itertools.pairwise(steps)) <= 10
        assert {len(group["replies"]) for group in trained} == {4}
        assert sum(group["run"] == run and group["split"] == "eval" for group in groups) == 48
        assert f"has {4 * len(steps) + 48} of the 648 saved" in report.html


def test_recorded_control_episodes_are_listed_without_their_observations(tmp_path, monkeypatch):
    monkeypatch.setattr(_report, "_MOST_BYTES", 5_000_000)
    episode = {"step": 0, "split": "eval", "seed": 0, "reward": 3, "length": 3, "observations": [0.5] * 200_000}
    write_run(tmp_path / "run", {}, [episode], is_control=True)
    ((shown,),) = [group["replies"] for group in contents(rljax.report(tmp_path))[1]]
    assert shown["reward"] == 3 and len(json.dumps(shown)) < 200


def test_long_curves_are_averaged_down(tmp_path):
    write_run(tmp_path / "run", {"loss": {step: step % 2 for step in range(1, 5001)}})
    report = rljax.report(tmp_path)
    (curve,) = contents(report)[0][0]["curves"]
    assert curve["steps"] == list(range(2, 5001, 2)) and set(curve["values"]) == {0.5}
    assert "averaged down" in report.html


def test_a_live_run_with_untidy_files_is_read(tmp_path):
    rows = [row(1, rewards={"odd": float("nan")}, note=float("inf")), row(2)]
    folder = write_run(tmp_path / "run", {"loss": {1: 1.0, 2: float("nan")}}, rows)
    with open(folder / "samples.jsonl", "a") as samples, open(folder / "metrics.jsonl", "a") as metrics:
        samples.write('\0\0\0\n{"step": 3, "spl')
        metrics.write('{"step": 3, "lo')
    report = rljax.report(folder, folder)
    (run,), groups = contents(report)
    assert run["curves"] == [{"metric": "loss", "steps": [1], "values": [1.0]}]
    assert sorted(group["step"] for group in groups) == [1, 2] and "were skipped: 1." in report.html
    with open(folder / "metrics.jsonl", "a") as metrics:
        metrics.write("\n")
    with pytest.raises(rljax.UsageError, match=r"Line 3 of .*metrics.jsonl is damaged"):
        rljax.report(folder)


def test_every_run_of_the_first_release_is_read_with_all_its_samples(monkeypatch):
    monkeypatch.setattr(_report, "pictures_of", lambda *_: [])  # test_page.py plays one
    runs, groups = contents(rljax.report(STORED))
    assert {"text", "episodes", "control", "process_reward_model"} <= {run["name"] for run in runs}
    for index, run in enumerate(runs):
        saved = (STORED / run["name"] / "samples.jsonl").read_text().count("\n")
        assert sum(len(group["replies"]) for group in groups if group["run"] == index) == saved


def test_the_tags_of_an_old_reply_are_read(tmp_path):
    text = '<think>Hm.</think>So:<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    write_run(tmp_path / "run", {}, [{"step": 1, "split": "train", "prompt": "?", "completion": text, "reward": 0}])
    (turn,) = contents(rljax.report(tmp_path))[1][0]["replies"][0]["turns"]
    assert [tuple(part.values()) for part in turn["parts"]] == [
        ("reasoning", "Hm."),
        ("text", "So:"),
        ("call", 'add({"a": 1})'),
    ]


def test_a_task_is_known_by_its_prompt_unless_others_share_that(tmp_path):
    write_run(tmp_path / "a", {}, [row(0, split="eval", task=0, prompt="sum")])
    games = [row(0, split="eval", task=task, prompt="guess") for task in (1, 2)]
    write_run(tmp_path / "b", {}, [row(0, split="eval", task=7, prompt="sum"), *games])
    keys = [group["task"] for group in contents(rljax.report(tmp_path))[1]]
    assert sorted(map(keys.count, set(keys))) == [1, 1, 2]


def test_a_sweeps_runs_have_short_names_and_a_colour_for_each_setting(tmp_path):
    for steps in (5, 9):
        for seed in (0, 1):
            write_run(tmp_path / f"steps={steps}/seed={seed}", {}, config={"steps": steps, "seed": seed})
    assert [(run.name, run.colour) for run in find_runs([tmp_path])] == [
        ("steps=5/seed=0", 0),
        ("steps=5/seed=1", 0),
        ("steps=9/seed=0", 1),
        ("steps=9/seed=1", 1),
    ]


def test_samples_in_a_bucket_are_read_from_a_copy(tmp_path, monkeypatch):
    folder = write_run(tmp_path / "run", {}, [row(1, "far away")])
    monkeypatch.setattr(storage, "resolve", {"gs://bucket/run": folder}.__getitem__)
    with Samples.of("gs://bucket/run") as samples:
        (folder / "samples.jsonl").unlink()
        assert [row["completion"] for row in samples.rows(samples.groups[0])] == ["far away"]


def test_runs_in_a_bucket_and_on_the_disk_are_grouped_together(tmp_path):
    (local,) = history.find([write_run(tmp_path / "run", {})])
    remote = dataclasses.replace(local, path="gs://bucket/run")
    assert list(history.grouped([local, remote]).values()) == [[local, remote]]


def test_the_command_prints_its_findings_and_replaces_only_a_report(tmp_path, capsys):
    folder = write_run(tmp_path / "run", {"reward/errors": {1: 1}}, [row(1, failure="\x1b[2J\ud800")])
    file = tmp_path / "new/report.html"
    arguments = ["report", str(folder), f"--output={file}"]
    main(arguments)
    printed = capsys.readouterr().out
    assert printed.startswith("run: A reward or the environment has failed.") and "\x1b" not in printed
    main(arguments)
    file.write_text("mine")
    with pytest.raises(SystemExit, match="--overwrite"):
        main(arguments)
    assert file.read_text() == "mine"
    main([*arguments, "--overwrite"])
    assert file.read_text().lstrip().startswith("<!doctype html>")
    with pytest.raises(SystemExit, match=r"must end in \.html"):
        main(["report", "missing", f"--output={folder}/metrics.jsonl"])
    with pytest.raises(SystemExit, match="no run in"):
        main(["report", str(tmp_path / "new"), f"--output={file}"])
