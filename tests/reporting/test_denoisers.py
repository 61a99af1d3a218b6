"""What the report, the plot and the other commands make of a denoiser. test_page.py looks at its page."""

import base64
import io
import json

import numpy as np
import pytest
from made_up_denoisers import sample, write_denoiser, write_phases
from made_up_runs import held_out, training, write_run
from PIL import Image

import rljax
from rljax.cli import main
from rljax.reporting._findings import findings_of
from rljax.reporting._gallery import galleries_of
from rljax.reporting._runs import find_runs
from rljax.reporting._samples import Samples

RISING = training(0.2, 0.9)
LEARNING = held_out(0.2, 0.7) | dict.fromkeys(("reward/mean", "rewards/classifier"), RISING)
DENOISING = {"loss": training(2, 1, steps=100), "eval/loss": {0: 2, 100: 1}, "eval/spread": {0: 1, 100: 0.3}}


def galleries(folder, room=10**6):
    return galleries_of(find_runs([folder]), room)


def opened(shown):
    return Image.open(io.BytesIO(base64.b64decode(shown["picture"].partition(",")[2])))


def greys(gallery):
    return {
        each["step"]: {
            row["prompt"]: [opened(x).getpixel((0, 0))[0] for x in row["samples"]] for row in each["prompts"]
        }
        for each in gallery["evaluations"]
    }


def test_each_phase_has_its_own_first_evaluation_and_only_the_followed_tasks(tmp_path):
    def rows(step, grey, best):
        tasks = [(0, "cat"), (1, "dog"), (2, "cat"), (best, "best")]
        return [sample(step, task, prompt, grey + place) for place, (task, prompt) in enumerate(tasks)]

    trained = sample(150, 0, "cat", 255, split="train")
    rl = [*rows(0, 30, 7), *rows(50, 40, 8)[1:], *rows(150, 50, 9), trained]  # step 50 lacks a task
    first, second = galleries(write_phases(tmp_path, (DENOISING, rows(0, 10, 7) + rows(100, 20, 8)), (LEARNING, rl)))
    assert [first["phase"], second["phase"]] == ["denoising", "rl"]
    assert greys(first) == {0: {"cat": [10, 12], "dog": [11]}, 100: {"cat": [20, 22], "dog": [21]}}
    assert greys(second) == {100: {"cat": [30, 32], "dog": [31]}, 250: {"cat": [50, 52], "dog": [51]}}


def test_a_gallery_keeps_within_its_room(tmp_path):
    rng = np.random.default_rng(0)
    rows = [sample(step, 0, "", rng.integers(256, size=(160, 160, 3), dtype=np.uint8)) for step in (0, 1, 2) * 2]
    folder = write_denoiser(tmp_path / "run", LEARNING, rows)
    (whole,) = galleries(folder)
    (shown, _) = whole["evaluations"][0]["prompts"][0]["samples"]
    assert opened(shown).size == (128, 128)
    for pictures, expected in {6.5: {0: 2, 1: 2, 2: 2}, 4.5: {0: 2, 2: 2}, 2.5: {0: 1, 2: 1}}.items():
        room = int(pictures * len(shown["picture"]))
        (gallery,) = galleries(folder, room)
        assert {step: len(row[""]) for step, row in greys(gallery).items()} == expected
        assert len(json.dumps(gallery)) <= room
    assert "no room" in galleries(folder, 1000)[0]["problem"]


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([], "No held-out samples"),
        ([sample(0, 0, "a", [1, 2, 3])], "neither pictures nor points"),
        ([sample(0, 5, "a", [1, 2]), sample(9, 6, "a", [1, 2])], "Raise log.sample_bytes"),
    ],
)
def test_a_gallery_says_why_it_is_empty(tmp_path, rows, problem):
    assert problem in galleries(write_denoiser(tmp_path / "run", LEARNING, rows))[0]["problem"]


@pytest.mark.parametrize(
    ("curves", "expected"),
    [
        (LEARNING | {"eval/spread": {0: 0.5, 150: 0.24}}, ["The samples have lost variety as the reward rose"]),
        (LEARNING | {"eval/spread": {0: 0.5, 150: 0.26}}, []),
        ({"reward/mean": training(0.5), "eval/spread": {0: 0.5, 150: 0.1}}, []),
        (DENOISING | held_out(0.1, 0.4, steps=100), []),
        (held_out(0.3, 0.3) | {"rewards/judge": RISING, "rewards/classifier": training(0.3)}, []),
        ({"groups/no_signal": training(1, noise=0)}, ["The samples of a group all earn the same"]),
        ({"reward/errors": {1: 2}}, ["A reward has failed"]),
    ],
)
def test_findings(tmp_path, curves, expected):
    folder = write_denoiser(tmp_path / "run", curves)
    found = findings_of(find_runs([folder])[0], Samples(folder / "samples.jsonl"))
    assert [finding.title for finding in found] == expected
    assert not any("repl" in finding.evidence for finding in found)


def test_a_score_that_is_no_share_calls_nothing_right_or_wrong(tmp_path):
    sizes = {"eval/score": {0: 3.0, 150: 3.0}, "eval/pass@1": {0: 1.0, 150: 1.0}}  # each is over 1, and so "passes"
    rows = [sample(150, 0, "a", 0, correct=True)]
    folder = write_denoiser(tmp_path / "size", LEARNING | sizes, rows)
    (hacking,) = findings_of(find_runs([folder])[0], Samples(folder / "samples.jsonl"))
    assert "“classifier” rises" in hacking.title
    assert '"correct"' not in json.dumps(galleries(folder))
    assert '"correct": true' in json.dumps(galleries(write_denoiser(tmp_path / "share", LEARNING, rows)))


def test_the_plot_has_spread_and_held_out_loss_and_marks_the_phases_that_a_curve_has(tmp_path):
    short = {"reward/mean": {1: 0.2, 2: 0.3}, "loss": {1: 0}, "eval/pass@2": {0: 0}} | held_out(0.2, 0.7)
    folder = write_phases(tmp_path / "denoiser", (DENOISING | {"loss": {100: 1}}, []), (short, []))
    marks = {panel.get_title(): [text.get_text() for text in panel.texts] for panel in rljax.plot(folder).axes}
    assert marks == {
        "reward/mean": ["rl"],
        "eval/score": ["rl"],
        "eval/spread": ["denoising"],
        "eval/loss": ["denoising"],
    }
    *_, pass_at_k = rljax.plot(folder, write_run(tmp_path / "text", short)).axes
    assert "pass@k" in pass_at_k.get_title() and len(pass_at_k.lines) == 2  # the text run's, before and after


def test_plan_refuses_a_denoiser():
    with pytest.raises(SystemExit, match="this config trains a denoiser"):
        main(["plan", "--config=points", "--topology=local"])


def test_data_shows_a_folder_of_pictures(tmp_path, capsys):
    for name in ("train/cat/a", "train/cat/b", "train/dog/c", "test/dog/d"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 6)).save(tmp_path / f"{name}.png")
    with pytest.raises(SystemExit, match="add --kind=pictures"):
        main(["data", str(tmp_path)])
    main(["data", str(tmp_path), "--kind=pictures", "--limit=1"])
    printed = capsys.readouterr()
    assert json.loads(printed.out) == {"prompt": "cat", "image": "[image a.png, 4x6]"}
    assert "train: 3 rows. Labels: 'cat' (2), 'dog' (1)." in printed.err and "test: 1 rows" in printed.err
