"""Runs on several data sets: their rewards, scores and shares, and resuming."""

import itertools
import math
import pathlib
import re
import types

import numpy as np
import pytest
from helpers import collect, few_sums, lines, quick, started, untimed

import rljax
from rljax import UsageError
from rljax.config import override
from rljax.data import sets
from rljax.evaluation.by_set import SetScores
from rljax.learners import TextLearner
from rljax.learners.sources import set_reports
from rljax.rewards import weighted
from rljax.rewards.grading import Grader, History
from rljax.rewards.scorer import Scorer, TrainerState
from rljax.runtime.workdir import format_1_data


def large(split):
    return few_sums("train")[:40] if split == "train" else few_sums("train")[40:50]


def small(split):
    rows = few_sums("train")[50:58] if split == "train" else few_sums("train")[58:60]
    return [{"prompt": row["prompt"], "level": 0.25} for row in rows]


def exam(split):
    return few_sums("train")[60:] if split == "test" else []


@rljax.data.endless
def for_ever(split):
    if split == "test":
        return large(split)
    return ({"prompt": [{"role": "user", "content": f"What is {i} + 1?"}], "answer": i + 1} for i in itertools.count())


def every_other(answer, log_metric, log_extra):
    assert None not in answer
    log_metric("rows", 7)
    log_extra("note", ["seen"] * len(answer))
    return [float(i % 2) for i in range(len(answer))]


def constant(level):
    return level


def mixed(changes=None, method="", first=large):
    config = rljax.text_config(
        f"{method},smoke",
        source={"large": first, "small": small, "exam": exam},
        rewards={"varied": weighted(every_other, sets=("large", "exam")), "constant": weighted(constant, sets="small")},
    )
    return override(config, {"correct.reward": "", "data.shares.small": 0.4} | (changes or {}))


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    rljax.train(mixed({"epochs": 0.4}), folder)
    return folder


def test_each_set_has_its_own_score_and_only_those_that_are_trained_on_make_the_runs(workdir):
    last = lines(workdir)[-1]
    assert last["step"] == 5  # 0.4 * 48 rows, at 4 in a step
    assert [last[f"eval/score/{name}"] for name in ("large", "small", "exam")] == [0.5, 0.25, 0.5]
    assert [last[f"eval/tasks/{name}"] for name in ("large", "small", "exam")] == [4, 2, 4]
    assert (last["eval/score"], last["eval/tasks"], last["eval/in_score/exam"]) == (2.5 / 6, 6, 0)
    assert last["eval/logged/rows"] == 7
    evaluated = [sample for sample in lines(workdir, "samples.jsonl") if sample["split"] == "eval"]
    assert {(x["data_source"], x.get("note")) for x in evaluated} == {
        ("large", "seen"), ("small", None), ("exam", "seen")
    }  # fmt: skip


def test_the_shares_are_kept_to_and_each_set_has_its_curves(workdir):
    steps = lines(workdir)[1:]
    assert sorted(line["data/share/small"] for line in steps) == [0.25, 0.25, 0.5, 0.5, 0.5]
    assert all(line["reward/mean/small"] < line["reward/mean"] < line["reward/mean/large"] for line in steps)
    titles = {panel.get_title() for panel in rljax.plot(workdir).axes}
    assert {"eval/score/exam", "eval/score/small", "reward/mean/large"} <= titles


def test_a_run_resumes_exactly_with_more_epochs(workdir, tmp_path, messages):
    rljax.train(mixed({"epochs": 0.15}), tmp_path)
    rljax.train(mixed({"epochs": 0.4}), tmp_path)
    assert untimed(tmp_path)[3:] == untimed(workdir)[3:]
    assert any("exam   0.500 +- 0.000 on 4 tasks; not a part of eval/score" in line for line in messages)


def test_dynamic_sampling_does_not_starve_a_set_whose_groups_it_discards(monkeypatch):
    monkeypatch.setattr(rljax.data.streams, "FIRST_ROWS", 20)
    config = mixed({"data.shares.small": 0.5, "recipe.collect.rounds": 3}, "dapo", for_ever)
    config.rewards.lower_case.sets = ("large",)
    learner, state = started(config)
    state, batch = collect(learner, state, 1)
    assert batch.metrics["data/share/small"] == 0.5
    assert batch.metrics["groups/discarded"] == 4  # the other set was full at once, and was not sampled again
    assert (batch.metrics["groups/no_signal/small"], batch.metrics["groups/no_signal/large"]) == (1, 0)

    resumed = collect(TextLearner(config), state, 2)[1]
    np.testing.assert_array_equal(resumed.data.prompt_tokens, collect(learner, state, 2)[1].data.prompt_tokens)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards.varied.sets": "large"}, "No reward scores the set 'exam'"),
        ({"rewards.varied.sets": "large,exam,smal"}, "Did you mean 'small'"),
        ({"rewards.constant.sets": "small,large"}, "needs 'level', which is not a column of the set 'large'"),
        ({"data.shares.exam": 0.1}, "Unknown training set in data.shares: 'exam'"),
        ({"epochs": -1}, "0 or more"),
    ],
)
def test_mistakes_are_refused_before_training(changes, message):
    with pytest.raises(UsageError, match=message):
        TextLearner(mixed(changes))


def test_a_reward_checks_only_the_rows_of_its_own_sets(monkeypatch):
    checked = []
    monkeypatch.setattr(constant, "check_rows", checked.extend, raising=False)
    TextLearner(mixed())
    assert [row["data_source"] for row in checked] == ["small"] * 10


@pytest.mark.parametrize("method", ["seele", "hapo", "kto"])
def test_a_method_that_needs_every_row_refuses_an_endless_source(method, monkeypatch):
    monkeypatch.setattr(rljax.data.streams, "FIRST_ROWS", 20)

    @rljax.data.endless
    def rows(split):
        for i in itertools.count() if split == "train" else ():
            yield {"prompt": f"p{i}", "solution": "s", "label": i % 2}

    config = rljax.text_config(f"{method},smoke", source=rows)
    with pytest.raises(UsageError, match="needs all the training rows, and the source is endless"):
        TextLearner(config)


def test_a_set_is_graded_by_its_own_reward_and_not_by_a_bonus_for_all():
    rewards = {
        "math": weighted(lambda completions: [1.0] * len(completions), sets="m"),
        "format": lambda completions, absent: [5.0] * len(completions),
        "code": weighted(lambda completions: [0.5] * len(completions), sets="c"),
    }
    scorer = Scorer(rewards, {"data_source", "absent"})
    columns = {"prompts": ["p"] * 3, "completions": ["r"] * 3, "data_source": ["c", "m", "other"]}
    for named in ("", "math"):
        grades = Grader(scorer, named, named, 1.0, History())(scorer(columns, TrainerState(0, 1, 0)), columns)
        assert grades.task_scores.tolist() == [0.5, 1, 5] and grades.correct.tolist() == [False, True, True]
        assert grades.total.tolist() == [5.5, 6, 5]


def task_scores(rewards, names):
    scorer = Scorer(rewards, {"data_source"})
    columns = {"prompts": ["p"] * len(names), "completions": ["r"] * len(names), "data_source": list(names)}
    return Grader(scorer, "", "", 1.0, History())(scorer(columns, TrainerState(0, 1, 0)), columns).task_scores.tolist()


@pytest.mark.parametrize(("code_sets", "names", "expected"), [("c", "c", [0.5]), ((), "cm", [0.5, 1])])
def test_a_bonus_does_not_stand_in_for_a_reward_that_gives_none(code_sets, names, expected):
    rewards = {
        "math": lambda data_source: [1.0 if name == "m" else None for name in data_source],
        "format": lambda data_source: [5.0] * len(data_source),
        "code": weighted(lambda data_source: [0.5 if name == "c" else None for name in data_source], sets=code_sets),
        "other": weighted(lambda data_source: [0.0] * len(data_source), sets="x"),
    }
    assert task_scores(rewards, names) == expected


def test_a_failure_is_not_scored_on_the_scale_of_another_sets_reward():
    rewards = {
        "math": weighted(lambda data_source: [1.0, ValueError("no")], sets="m"),
        "cost": weighted(lambda data_source: [-40.0, ValueError("no")], sets="c"),
    }
    assert task_scores(rewards, "mmcc") == [1, 0, -40, -40]


def test_a_set_that_is_only_evaluated_does_not_stand_in_during_an_outage():
    def summarise(places):
        return {"score": math.nan if places.tolist() == [0] else 1.0, "stderr": 0.0, "unavailable": int(0 in places)}

    assert math.isnan(SetScores(trained={"a"})(summarise, ["a", "exam"])["score"])
    assert SetScores(trained={"other"})(summarise, ["a", "exam"])["score"] == 1


def test_an_offline_method_keeps_to_shares_and_scores_each_set():
    def pairs(split):
        names = "aaaaaaaabb" if split == "train" else "aabb"
        return [
            {"prompt": f"{split}{i}", "chosen": "x", "rejected": "y", "data_source": x} for i, x in enumerate(names)
        ]

    config = quick({"data.shares.b": 0.75}, method="dpo")
    config.data.source = rljax.bind(pairs)
    learner = TextLearner(config)
    state, batch = collect(learner, learner.init(), 1)
    assert batch.metrics["data/share/b"] == 0.75
    metrics = learner.evaluate(state, 0).metrics
    assert (metrics["score/a"], metrics["score/b"], metrics["tasks/b"]) == (0.5, 0.5, 2)


def test_the_examples_of_the_manual_are_set_up(monkeypatch):
    monkeypatch.setattr(rljax.data.streams, "FIRST_ROWS", 300)
    page = pathlib.Path(__file__).parents[2] / "docs/datasets.md"
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    source = TextLearner(names["get_config"]("smoke")).source
    assert source.order.shares == {"squares": 0.75, "spelling": 0.25} and "cubes" in source.held_out.ids_by_set
    source = TextLearner(names["config"]).source
    assert source.order.is_endless and len(source.held_out) == 256


def test_a_run_of_format_1_still_pools_its_sets():
    def rows(split):
        return [{"prompt": f"p{i}", "data_source": [None, 1, "b "][i % 3]} for i in range(30) if split == "train"]

    config = rljax.text_config("smoke", source=rows)
    learner = TextLearner(format_1_data.with_conventions(config, {"first_format": 1}))
    # Both are as release 0.1.0 had them.
    released = {"format": 1, "data": "4615c2db568d66b6903cb1c203f66efe78f91f63cf418455a63ea5540cdafd12"}
    assert format_1_data.check_data(released, learner, TextLearner) == (True, False)
    assert [task.row["prompt"] for task in learner.source.order.draw(0, 4).items] == ["p21", "p4", "p11", "p13"]


@pytest.mark.parametrize(
    ("rows", "expected"), [(1, []), (8, ["Training rows: 8. Rows per step: 4. Steps: 3. Epochs: 1.5."])]
)
def test_a_runs_length_is_told_in_epochs_unless_it_has_only_one_row(rows, expected, messages):
    config = rljax.text_config("smoke")
    order = types.SimpleNamespace(is_endless=False, epoch_size=rows, steps=3, shares={sets.UNNAMED: 1.0})
    set_reports.describe(config, order, held_out=None, scorer=None)
    assert messages == expected
