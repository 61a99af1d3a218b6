import importlib.util
import json

import pytest
from helpers import lines, quick

import rljax
from rljax.runtime.logs import writers


def sent(folder):
    """What an offline run has stored for sending: its config, and its metrics by step."""
    from wandb.proto import wandb_internal_pb2

    (file,) = folder.glob("*.wandb")
    content, at, part, config, steps = file.read_bytes(), 7, b"", {}, {}
    while at + 7 <= len(content):  # LevelDB's log: blocks of 32 kB, in which a record may come in parts
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        part, at = part + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, part = wandb_internal_pb2.Record.FromString(part), b""
            config |= {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.config.update}
            if row := {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}:
                steps[row["_step"]] = row
    return config, steps


def test_weights_and_biases_gets_every_step_under_one_id_however_late_it_is_switched_on(tmp_path, monkeypatch):
    import wandb

    for name, value in dict(MODE="offline", ERROR_REPORTING="false", BASE_URL="http://127.0.0.1:9").items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    workdir = tmp_path / "run"
    try:
        for steps, project in ((1, ""), (2, "trials"), (3, "trials")):
            rljax.train(quick({"steps": steps, "log.wandb": project}), workdir)
    finally:
        wandb.teardown()
    folders = sorted(workdir.glob("wandb/offline-run-*"))
    files = [file.name for folder in folders for file in folder.glob("*.wandb")]
    assert files == [f"run-{(workdir / 'wandb_id').read_text()}.wandb"] * 2
    config, steps = sent(folders[-1])
    assert config["rollout"]["group_size"] == 4 and list(steps) == [0, 1, 2, 3]
    for line in lines(workdir):
        logged = {name: x for name, x in line.items() if name != "step" and x is not None}
        assert logged.items() <= steps[line["step"]].items()


def test_without_the_package_it_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    writers.check("")
    with pytest.raises(rljax.UsageError, match="extra `wandb`"):
        rljax.train(quick({"log.wandb": "trials"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
