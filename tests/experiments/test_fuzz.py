"""A short, seeded form of the fuzz benchmark, and checks that it notices what it should."""

import ast
import importlib
import pathlib

import pytest

BENCHMARKS = pathlib.Path(__file__).parents[2] / "experiments/benchmarks"
INPUTS = {"rows": 200, "replies": 60, "tool_calls": 200, "answers": 60, "configs": 40}


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("fuzzing.harness")


@pytest.mark.parametrize("name", INPUTS)
def test_every_input_gives_a_result_or_a_clear_refusal(name, harness, tmp_path):
    assert list(INPUTS) == importlib.import_module("fuzzing").TARGETS
    target = importlib.import_module(f"fuzzing.{name}")
    run = harness.Run(target.check, tmp_path)
    run.fuzz(target.cases(), seed=0, inputs=INPUTS[name])
    assert not run.failures, run.report()
    assert run.results > INPUTS[name] / 4 and run.refusals > 0, run.report()


def test_a_seed_fixes_the_inputs(harness, tmp_path):
    def inputs(seed):
        seen = []
        run = harness.Run(lambda **case: seen.append(case) or True, tmp_path)
        run.fuzz(importlib.import_module("fuzzing.tool_calls").cases(), seed, inputs=20)
        return seen

    assert inputs(1) == inputs(1) != inputs(2)


def test_a_run_goes_on_after_an_error_or_a_stall_and_saves_the_shortest_input_of_each(harness, tmp_path, monkeypatch):
    def check(text):
        while text == "stall":
            pass
        return int(text) > 0

    monkeypatch.setattr(harness, "SECONDS_PER_INPUT", 0.05)
    run = harness.Run(check, tmp_path)
    for text in ("1", "no number", "stall", "x", "none", "0"):
        run.feed({"text": text})
    assert (run.results, run.refusals, run.failed_inputs, len(run.failures)) == (1, 1, 4, 2)
    assert {ast.literal_eval(file.read_text())["text"] for file in tmp_path.glob("*.txt")} == {"stall", "x"}
