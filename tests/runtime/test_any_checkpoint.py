"""The best checkpoint, using any kept step, branches, and scoring a model that was not trained here."""

import json
import shutil

import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import gym, lines, quick, untimed

import rljax
from rljax.cli import main
from rljax.models.weights import weights_of
from rljax.runtime import _branching
from rljax.runtime.workdir import kept
from rljax.runtime.workdir.checkpoints import Checkpoints

SCORES = [0.1, 0.2, 0.5, 0.9, 0.9, 0.3, 0.0]  # by step


def on_schedule(completions, trainer_state):
    return [SCORES[trainer_state.global_step]] * len(completions)


def peaking(changes=None):
    """A run whose eval/score peaks at step 3, between its regular checkpoints, and then collapses."""
    settings = {"steps": 6, "eval.every": 1, "checkpoint.every": 2, "recipe.losses.kl.coef": 0.1}
    config = quick(settings | (changes or {}))
    config.rewards.on_schedule = rljax.rewards.weighted(on_schedule, weight=0.0)
    config.eval.reward = "on_schedule"
    return config


def steps_of(workdir):
    return Checkpoints(kept.find(workdir).run.path).steps()


def weights(workdir, step=None):
    return {name: np.asarray(x) for name, x in weights_of(rljax.runtime.load_model(workdir, step=step)[0]).items()}


def same(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


@pytest.fixture(scope="module")
def peaked(tmp_path_factory):
    """The run's folder, and its model as it was at the peak."""
    workdir = tmp_path_factory.mktemp("peaked") / "run"
    with rljax.Run(peaking(), workdir) as run:
        for metrics in run:
            if metrics["step"] == 3:
                at_the_peak = run.model()
    return workdir, at_the_peak


def test_export_gives_the_model_of_the_peak(peaked, tmp_path):
    workdir, (model, tokenizer) = peaked
    assert steps_of(workdir) == [3, 4, 6]  # the best, and the last two that were due
    main(["export", f"--workdir={workdir}", "--step=best", f"--output={tmp_path / 'best'}"])
    rljax.models.export(model, tokenizer, tmp_path / "peak")
    best, peak = (safetensors.numpy.load_file(tmp_path / name / "model.safetensors") for name in ("best", "peak"))
    assert same(best, peak) and not same(weights(workdir, "best"), weights(workdir))


def test_the_best_outlasts_resuming_and_displaces_no_regular_checkpoint(tmp_path):
    config = peaking({"steps": 5, "checkpoint.every": 1, "checkpoint.keep": 1})
    with rljax.Run(rljax.config.override(config, {"checkpoint.every": 0}), tmp_path) as run:
        seen = [steps_of(tmp_path) for _, _ in zip(range(4), run, strict=False)]
    assert seen == [[1], [2], [3], [3]] and steps_of(tmp_path) == [3, 4]
    rljax.train(config, tmp_path)
    assert steps_of(tmp_path) == [3, 5]


def test_whatever_reads_a_run_takes_a_step(peaked, tmp_path, capsys):
    workdir, (model, _) = peaked
    peak = weights_of(model)
    assert rljax.evaluate(peaking(), workdir, step="best")["step"] == 3
    assert rljax.evaluate(peaking(), workdir, step=4)["step"] == 4
    for name in (f"{workdir}@best", f"{workdir}@3", f"{workdir}/checkpoints/3/"):
        assert kept.find(name).step == 3

    rljax.train(quick({"steps": 0, "init_from": f"{workdir}@best"}), tmp_path / "next")
    assert same(weights(tmp_path / "next"), peak)
    main(["merge", str(workdir), "--step=best", f"--base={workdir}@4", f"--output={tmp_path / 'merged'}"])
    merged = weights_of(rljax.models.load(tmp_path / "merged")[0])
    assert all(np.allclose(merged[name], peak[name], atol=1e-6) for name in peak)

    main(["sample", f"--workdir={workdir}", "--step=3", "--prompt=Hi", "--max_new_tokens=8"])
    assert capsys.readouterr().out == rljax.sample(tmp_path / "next", ["Hi"], max_new_tokens=8)[0] + "\n"


def test_a_needed_model_is_that_of_its_step(peaked, tmp_path):
    workdir, (model, _) = peaked
    found = []

    def spy(completions, models):
        found.append(weights_of(models["judge"].model))
        return [0.0] * len(completions)

    config = quick({"steps": 0})
    config.rewards.spy = rljax.rewards.weighted(spy)
    config.needs.judge = rljax.bind(rljax.rewards.pretrained, path=f"{workdir}@best")
    rljax.train(config, tmp_path)
    assert same(found[0], weights_of(model))


@pytest.mark.parametrize(
    ("step", "message"),
    [(5, "no checkpoint of step 5. Its kept steps: 3, 4, 6"), ("bset", "not 'bset'"), (-1, "not -1"), (3.5, "not 3.5")],
)
def test_another_step_is_refused(peaked, step, message):
    with pytest.raises(rljax.UsageError, match=message):
        rljax.runtime.load_model(peaked[0], step=step)


def test_it_says_so_if_no_step_beat_the_start(peaked, tmp_path, messages):
    workdir = shutil.copytree(peaked[0], tmp_path / "a@1")
    log = lines(workdir)
    log[0]["eval/score"] = 1.0
    (workdir / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in log))
    assert kept.find(workdir).step == 6 and kept.find(f"{workdir}@best").step == 3
    assert "It had 1 before any training" in messages[-1]


def test_a_saved_start_is_never_the_best(tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "SCORES", [1.0, 0.5, 0.2, 0.1])
    changes = {"checkpoint.every": 0, "checkpoint.keep": 1}
    rljax.train(peaking(changes | {"steps": 0}), tmp_path)
    assert steps_of(tmp_path) == [0]
    rljax.train(peaking(changes | {"steps": 2}), tmp_path)
    assert steps_of(tmp_path) == [1, 2] and kept.find(tmp_path, "best").step == 1


@pytest.mark.parametrize("damage", ['{"step": 1, "eval/score": 0.', "[]"])
def test_a_damaged_line_of_the_log_is_named(peaked, tmp_path, damage):
    workdir = shutil.copytree(peaked[0], tmp_path / "run")
    log = (workdir / "metrics.jsonl").read_text().splitlines(keepends=True)
    log[1] = damage + "\n"
    (workdir / "metrics.jsonl").write_text("".join(log))
    with pytest.raises(rljax.UsageError, match=r"Line 2 of .*metrics\.jsonl is damaged"):
        kept.find(workdir, "best")


def test_an_evaluation_says_nothing_of_training(peaked, messages):
    rljax.evaluate(peaking(), peaked[0])
    assert not any("Training rows" in line for line in messages)
    rljax.train(peaking(), peaked[0])
    assert any("Training rows: 64." in line and "Steps: 6." in line for line in messages)


def test_a_branch_goes_on_with_the_optimiser_and_the_reference(peaked, tmp_path):
    parent = shutil.copytree(peaked[0], tmp_path / "parent")
    rljax.train(peaking({"branch_from": f"{parent}@3"}), tmp_path / "same")
    assert untimed(tmp_path / "same") == untimed(parent) and same(weights(tmp_path / "same"), weights(parent))
    assert lines(tmp_path / "same", "samples.jsonl") == lines(parent, "samples.jsonl")

    # Adam's step is in proportion to the learning rate, if its moments and the gradient are the same.
    slower = peaking({"branch_from": f"{parent}@best", "optimizer.learning_rate": 5e-4, "steps": 4})
    rljax.train(slower, tmp_path / "slower")
    before, whole, half = weights(parent, 3), weights(parent, 4), weights(tmp_path / "slower")
    assert not same(before, half)
    for name in before:
        assert half[name] - before[name] == pytest.approx((whole[name] - before[name]) / 2, abs=2e-7)

    shutil.rmtree(parent)
    rljax.train(rljax.config.override(slower, {"steps": 5}), tmp_path / "slower")
    assert [line["learning_rate"] for line in lines(tmp_path / "slower")[1:]] == [1e-3] * 3 + [5e-4] * 2


def injected(learning_rate):
    return optax.inject_hyperparams(optax.sgd)(learning_rate=learning_rate)


def test_a_branch_has_its_own_rate_and_its_own_best(tmp_path):
    config = peaking({"steps": 4, "checkpoint.keep": 4})
    config.optimizer.make = rljax.bind(injected)
    rljax.train(config, tmp_path / "a")
    changes = {"branch_from": f"{tmp_path / 'a'}@3", "optimizer.learning_rate": 0.1, "steps": 5}
    rljax.train(rljax.config.override(config, changes), tmp_path / "b")
    before, slow, fast = weights(tmp_path / "a", 3), weights(tmp_path / "a", 4), weights(tmp_path / "b", 4)
    assert not same(before, fast)
    for name in before:
        assert (fast[name] - before[name]) / 100 == pytest.approx(slow[name] - before[name], abs=2e-7)
    assert kept.find(tmp_path / "b", "best").step == 4


def test_a_branch_may_not_leave_out_trained_weights(peaked):
    source = kept.find(peaked[0])
    learner = rljax.learners.TextLearner(peaking({"recipe.losses.kl.coef": 0.0}))
    like = learner.stored(learner.abstract_state())
    _branching.check_state(source, like)  # it can do without the reference
    del like["params"]["embedding"]
    with pytest.raises(rljax.UsageError, match="in: params"):
        _branching.check_state(source, like)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.lora_rank": 2}, "model.lora_rank was 0"),
        ({"steps": 4}, "leaves it none"),
        ({"recipe.delay": 2}, "delayed"),
    ],
)
def test_a_branch_that_cannot_go_on_is_refused(peaked, tmp_path, changes, message):
    with pytest.raises(rljax.UsageError, match=message):
        rljax.train(peaking({"branch_from": f"{peaked[0]}@4"} | changes), tmp_path)
    assert not (tmp_path / "config.json").exists()


def test_a_control_run_branches(tmp_path):
    settings = {"steps": 2, "checkpoint.every": 1}
    rljax.train(gym(changes=settings), tmp_path / "a")
    rljax.train(gym(changes=settings | {"branch_from": f"{tmp_path / 'a'}@1"}), tmp_path / "b")
    assert untimed(tmp_path / "b") == untimed(tmp_path / "a")


def test_a_model_from_elsewhere_gets_the_score_that_its_run_gave_it(peaked, tmp_path, capsys):
    workdir, (model, tokenizer) = peaked
    rljax.models.export(model, tokenizer, tmp_path)
    expected = rljax.evaluate(quick({"eval.reward": "lower_case"}), workdir, step=3)
    config = quick({"eval.reward": "lower_case"})
    config.needs.start = rljax.bind(rljax.rewards.pretrained, path=str(workdir))  # which must not take its place
    assert rljax.evaluate(config, model=str(tmp_path)) == pytest.approx(expected | {"step": 0})
    with pytest.raises(SystemExit, match="is a language model"):
        main(["eval", f"--model={tmp_path}", "--config=reward_model:smoke"])
    with pytest.raises(SystemExit, match="has no such reference"):
        main(["eval", f"--model={tmp_path}", "--config=preference:dpo,smoke"])
