"""A run in phases is its phases run by hand, and reads as one run."""

import json
import pathlib
import re
import shutil
import signal

import jax
import numpy as np
import pytest
from helpers import lines, untimed

import rljax
from rljax import UsageError, runtime, watchdog
from rljax.claims import Arm, Beats, Claim, _trials, reproducing, showing
from rljax.cli import main
from rljax.config import override
from rljax.experiments import toy
from rljax.models.weights import weights_of
from rljax.reporting._phase_samples import samples_of
from rljax.runtime import _phase_checks, phases
from rljax.runtime.logs.history import LoggedRun
from rljax.runtime.workdir import kept
from rljax.runtime.workdir.folder import Workdir

NAMES = ("sft", "short", "long")
SMALL = {"steps": 2, "eval.every": 0, "data.source.length": 3, "data.source.held_out": 8, "log.show_every": 0}


def get_config(variant=""):
    sft = override(toy.get_config("sft,smoke"), SMALL | {"eval.reward": ""})
    short = override(toy.get_config("smoke"), SMALL)
    long = override(short, {"rewards.lower_case.weight": 2.0})
    return runtime.in_phases(sft=sft, short=short, long=long)


def changed(changes):
    return phases.override(get_config(), changes)


def weights(workdir, step=None):
    return jax.device_get(weights_of(runtime.load_model(workdir, step=step)[0]))


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("phases") / "run"
    main(["train", f"--config={__file__}", f"--workdir={workdir}", "--config.phases.long.optimizer.learning_rate=2e-3"])
    return workdir


def as_unbroken(changes=None):
    return changed({"phases.long.optimizer.learning_rate": 2e-3} | (changes or {}))


def test_a_phase_is_a_run_that_starts_from_the_one_before(unbroken, tmp_path):
    by_hand = override(as_unbroken().phases.long, {"init_from": str(unbroken / "short"), "seed": 2_000_006})
    rljax.train(by_hand, tmp_path)
    assert untimed(tmp_path) == untimed(unbroken / "long")
    last = weights(unbroken)
    assert_same_weights(last, weights(tmp_path))
    assert any((last[name] != before).any() for name, before in weights(unbroken, step=4).items())


def test_it_resumes_exactly_within_a_phase_at_a_boundary_and_after_sigterm_and_a_move(unbroken, tmp_path):
    taken = []
    workdir = tmp_path / "first"
    for stop in (2, 3):
        with rljax.Run(as_unbroken(), workdir) as run:
            for line in run:
                taken.append((line["step"], line["phase"], run.phase))
                if run.step == stop:
                    break
        assert not run.finished and kept.find(workdir).step_of_run == stop
    workdir = workdir.rename(tmp_path / "moved")

    handler = signal.getsignal(signal.SIGTERM)
    try:
        with pytest.raises(SystemExit, match="143"), rljax.Run(as_unbroken(), workdir) as run:
            assert next(run)["step"] == 4
            watchdog.terminated.set()
            next(run)
    finally:
        watchdog.terminated.clear()
        signal.signal(signal.SIGTERM, handler)
    assert kept.find(workdir)[1:] == (0, 4)

    with rljax.Run(as_unbroken(), workdir) as run:
        taken += [(line["step"], line["phase"], run.phase) for line in run]
    assert taken == [(1, 0, "sft"), (2, 0, "sft"), (3, 1, "short"), (5, 2, "long"), (6, 2, "long")] and run.finished
    for name in NAMES:
        assert untimed(workdir / name) == untimed(unbroken / name)
        assert lines(workdir / name, "samples.jsonl") == lines(unbroken / name, "samples.jsonl")
    assert_same_weights(weights(workdir), weights(unbroken))


@pytest.mark.parametrize("phase", ["sft", "long"])
def test_old_checkpoints_that_a_kill_left_at_the_end_of_a_phase_are_removed(phase, unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    for later in NAMES[NAMES.index(phase) + 1 :]:
        shutil.rmtree(workdir / later)
    shutil.copytree(workdir / phase / "checkpoints/2", workdir / phase / "checkpoints/1")
    (workdir / phase / "saved_step").write_text("1\n")
    with rljax.Run(as_unbroken({"checkpoint.keep": 1}), workdir):
        assert {folder.name for folder in (workdir / phase / "checkpoints").iterdir()} == {"2", "frozen"}


def test_it_is_one_curve_with_its_boundaries_marked(unbroken):
    logged = runtime.metrics(unbroken)
    assert [array.tolist() for array in logged["phase"]] == [[0, 1, 2, 3, 4, 5, 6], [0, 0, 0, 1, 1, 2, 2]]
    rewards = [line["reward/mean"] for name in NAMES[1:] for line in lines(unbroken / name)[1:]]
    assert [array.tolist() for array in logged["reward/mean"]] == [[3, 4, 5, 6], rewards]
    assert dict(zip(*logged["eval/score"], strict=True))[2] == lines(unbroken / "sft")[-1]["eval/score"]

    (panel,) = rljax.plot(unbroken.parent, metrics=["reward/mean"]).axes
    assert [list(line.get_xdata()) for line in panel.lines] == [[3, 4, 5, 6], [0, 0], [2, 2], [4, 4]]
    assert [text.get_text() for text in panel.texts] == list(NAMES)

    with samples_of(LoggedRun.read(Workdir(unbroken))) as samples:
        last = [row for group in samples.groups if group.step == 6 for row in samples.rows(group)]
    expected = [row | {"step": 6} for row in lines(unbroken / "long", "samples.jsonl") if row["step"] == 2]
    assert last and sorted(map(json.dumps, last)) == sorted(map(json.dumps, expected))
    # A random model seldom stops. Each phase is judged by itself, and SFT samples nothing.
    cut_off = [finding for finding in rljax.report(unbroken).findings if "cut off" in finding]
    assert [finding.split("“")[1].split("”")[0] for finding in cut_off] == ["short", "long"]


def test_commands_use_the_last_phase_or_that_of_the_step(unbroken, tmp_path, capsys):
    for flags, name, step in (([], "long", 6), (["--step=2"], "sft", 2)):
        main(["eval", f"--workdir={unbroken}", *flags])
        result = json.loads(capsys.readouterr().out)
        assert (result["step"], result["score"]) == (step, lines(unbroken / name)[-1]["eval/score"])
    assert rljax.evaluate(as_unbroken(), unbroken, step=4)["score"] == lines(unbroken / "short")[-1]["eval/score"]

    main(["export", f"--workdir={unbroken}", f"--output={tmp_path}"])
    assert "from step 6, in the phase long\n" in capsys.readouterr().err
    assert_same_weights(jax.device_get(weights_of(rljax.models.load(str(tmp_path))[0])), weights(unbroken / "long"))
    main(["sample", f"--workdir={unbroken}", "--prompt=abc=", "--max_new_tokens=8"])
    assert capsys.readouterr().out == rljax.sample(unbroken / "long", ["abc="], max_new_tokens=8)[0] + "\n"
    with pytest.raises(UsageError, match=r"no checkpoint of step 3\. Its kept steps: 2, 4, 6"):
        runtime.load_model(unbroken, step=3)


def test_plan_answers_for_each_phase_that_samples(monkeypatch, capsys):
    monkeypatch.setattr(rljax.planning, "plan", lambda config, *_, **__: {"group": config.rollout.group_size})
    main(["plan", f"--config={__file__}", "--topology=local", "--json", "--config.phases.long.rollout.group_size=2"])
    answers = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert answers == [{"phase": "short", "group": 4}, {"phase": "long", "group": 2}]


def test_a_key_changes_every_phase_unless_it_names_one():
    config = changed({"phases.long.steps": "9", "steps": "5", "init_from": "a", "recipe.losses.kl.coef": "0.5"})
    assert [phase.steps for phase in config.phases.values()] == [5, 5, 9]
    assert [phase.init_from for phase in config.phases.values()] == ["a", "", ""]
    assert config.phases.short.recipe.losses.kl.coef == 0.5 and "kl" not in config.phases.sft.recipe.losses
    assert phases.override(changed({"epochs": 1}), {"phases.sft.steps": "3"}).phases.sft.epochs == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"phases.lung.steps": 1}, "phase 'lung'.*long"),
        ({"phases.long.rollout.group": 1}, "In the phase long: .*rollout.group_size"),
        ({"phases.long.checkpoint.keep": 0}, "In the phase long: checkpoint.keep must be at least 1"),
        ({"phases.long.rollout.temperature": 0.0}, "In the phase long: rollout.temperature must be above 0"),
        ({"phases.long.data.path": "missing.jsonl"}, "In the phase long: .*missing.jsonl"),
        ({"phases.long.eval.reward": "other"}, "In the phase long: .*eval.reward"),
        ({"phases.short.model.alphabet": "ab"}, "All phases train one model, but model.alphabet"),
        ({"phases.short.init_from": "a"}, "short starts from sft, so it cannot have init_from"),
    ],
)
def test_a_mistake_in_a_later_phase_is_refused_before_the_first_trains(changes, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        rljax.train(changed(changes), tmp_path)
    assert not (tmp_path / "sft").exists()


def test_a_later_phases_missing_judge_is_refused_before_the_first_trains(tmp_path):
    def judged(completions, models, **_):
        return models["judge"].score(completions)

    config = get_config()
    config.phases.long.rewards.judged = rljax.rewards.weighted(judged)
    config.phases.long.needs.judge = rljax.bind(rljax.rewards.pretrained, path=str(tmp_path / "judge"))
    with pytest.raises(UsageError, match=r"In the phase long: .*judge"):
        rljax.train(config, tmp_path / "run")
    assert not (tmp_path / "run/sft").exists()


def test_what_has_been_trained_cannot_change_but_a_phase_can_be_added(unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    own = dict(as_unbroken().phases)
    for config, message in (
        (as_unbroken({"phases.sft.steps": 3}), "sft has ended with steps=2"),
        (as_unbroken({"phases.short.rollout.group_size": 2}), "In the phase short: .*group_size was 4 and is now 2"),
        (runtime.in_phases(sft=own["sft"], long=own["long"]), "has trained the phases sft, short, long"),
        (own["long"], "holds a run in phases"),
    ):
        with pytest.raises(UsageError, match=message):
            rljax.train(config, workdir)
    with pytest.raises(UsageError, match="holds a run without phases"):
        rljax.train(as_unbroken(), workdir / "sft")
    rljax.train(runtime.in_phases(**own, more=override(own["long"], {"steps": 1})), workdir)
    assert runtime.metrics(workdir)["reward/mean"][0].tolist() == [3, 4, 5, 6, 7]


def test_one_adapter_goes_through_the_phases_of_a_hugging_face_model(tmp_path):
    base = tmp_path / "base"
    rljax.models.export(*rljax.models.from_scratch("abcd="), base)
    sft = override(get_config().phases.sft, {"model.name": str(base), "model.lora_rank": 2, "steps": 1})
    with rljax.Run(runtime.in_phases(first=sft, second=override(sft, {"steps": 0})), tmp_path / "run") as run:
        assert len(list(run)) == 1
    first = weights(tmp_path / "run/first")
    assert all(weight.any() for weight in first.values())  # so the adapter has moved
    assert_same_weights(weights(tmp_path / "run/second"), first)
    main(["export", f"--workdir={tmp_path / 'run'}", f"--output={tmp_path / 'adapter'}", "--adapter"])
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)


def test_the_manuals_example_passes_every_check_on_files_of_ones_own(tmp_path, monkeypatch):
    page = (pathlib.Path(__file__).parents[2] / "docs/phases.md").read_text()
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    names = {}
    exec(code, names)
    monkeypatch.chdir(tmp_path)
    chats = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}"}] for n in range(20)]
    pathlib.Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    questions = [{"question": f"{n}?", "answer": n} for n in range(20)]
    pathlib.Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions))
    phase = _phase_checks.take_up(phases.runs_of(names["get_config"]("smoke")), Workdir(tmp_path))
    assert phase.name == "sft" and json.loads(pathlib.Path("phases.json").read_text()) == {"phases": list(NAMES)}
    assert names["ends_with_answer"]([chats[3][1:], "It is 5.", "It is 15", ""], [3, 5, 5, 5]) == [1, 1, 0, 0]
    assert len(code.splitlines()) < 40


def test_a_claims_arm_has_phases(tmp_path):
    config = changed({"phases.short.optimizer.learning_rate": 2e-3})
    trial = _trials.Trial(7, tmp_path, {"init_from": "a"}, "", searching=False, smoke=False)
    runs = _trials.config_of(Arm("phases", config), trial, 1e-2).phases.values()
    assert [(run.seed, run.init_from) for run in runs] == [(7, "a"), (7, ""), (7, "")]
    assert [run.optimizer.learning_rate for run in runs] == pytest.approx([1e-3, 2e-2, 1e-2])

    arms = [Arm("phases", get_config(), shared_phases=1), Arm("none", measure=lambda trial: {"eval/score": 0.0})]
    beside = [Arm("best", uses={"sft": arms[0].shared}, measure=lambda trial: {"eval/score": 9.0})]
    claim = Claim(paper="P", statement="S", task="T", arms=arms, beside=beside, figure="F", rule=Beats(0.1))
    result = reproducing.reproduce(claim, tmp_path, [0], smoke=True)
    drawn = showing.as_picture(result).axes[1].lines
    assert [list(line.get_xdata()) for line in drawn] == [[3, 4, 5, 6], [0, 0], [2, 2], [4, 4]]

    (shared,) = (tmp_path / "shared").iterdir()
    (own,) = tmp_path.glob("runs/phases-*/*/seed=0")
    assert lines(own / "sft") == lines(shared / "sft")  # with its timings, so it was not trained again
    assert [Workdir(own / name).header()["config"]["seed"] for name in NAMES] == [90000, 1_000_003, 2_000_006]
    assert result.arms[0].outcomes[0].metrics["start/score"] == lines(own / "short")[0]["eval/score"]
    shown = showing.as_json(result)
    assert (shown["baseline"], len(shown["arms"]), shown["beside"][0]["figures"]) == ([0.0], 2, [9.0])
    assert "best (not judged)" in showing.as_text(result)


def test_an_arm_shares_only_earlier_phases_with_what_those_use():
    start = Arm("start", get_config().phases.sft)
    arm = Arm("a", get_config(), {"init_from": start, "phases.long.branch_from": start}, shared_phases=2)
    assert (list(arm.shared.config.phases), list(arm.shared.uses)) == (["sft", "short"], ["init_from"])
    assert list(arm.shared.shared.config.phases) == ["sft"]
    for config, count in ((get_config(), 3), (start.config, 1)):
        with pytest.raises(UsageError, match="at least one must be left to train"):
            Arm("a", config, shared_phases=count)


def test_a_budget_that_is_spent_before_the_last_phase_is_refused(tmp_path):
    class Sampling:
        step = 0
        phase = "short"

        def __next__(self):
            return {"sampled_tokens": 10}

    trial = _trials.Trial(7, tmp_path, {}, "", searching=False, smoke=False)
    with pytest.raises(UsageError, match="spent its 30 tokens in the phase short, before long began"):
        _trials._train(Sampling(), Arm("a", get_config(), tokens=30), trial)
