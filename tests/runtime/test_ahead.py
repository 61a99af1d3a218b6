"""Asynchronous runs."""

import threading

import pytest
from helpers import assert_same_metrics, command, lines, quick, run_forked, smoke, untimed

import rljax
from rljax.training import trainer

SETTINGS = {"staleness": 2, "steps": 6, "log.samples": 16}  # every reply is saved


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    rljax.train(smoke(SETTINGS), workdir)
    return workdir


def test_batches_come_from_older_weights_and_in_the_usual_order(unbroken, tmp_path):
    steps = lines(unbroken)[1:]
    assert [line["staleness"] for line in steps] == [0, 1, 2, 2, 2, 2]
    assert steps[0]["logprob_gap"] < 1e-5 and steps[0]["effective_sample_size"] == pytest.approx(1)
    assert all(line["logprob_gap"] > 1e-3 and line["effective_sample_size"] < 0.999 for line in steps[1:])
    rljax.train(smoke(SETTINGS | {"staleness": 0}), tmp_path)
    assert untimed(tmp_path)[:2] == untimed(unbroken)[:2]
    prompts = [[line["prompt"] for line in lines(workdir, "samples.jsonl")] for workdir in (tmp_path, unbroken)]
    assert prompts[0] == prompts[1]


def test_it_resumes_exactly_with_its_waiting_batches(unbroken, tmp_path):
    for steps in (1, 4, 6):
        rljax.train(smoke(SETTINGS | {"steps": steps}), tmp_path)

    def trained(rows):  # the shorter runs evaluated at their ends too
        return [{k: v for k, v in row.items() if "eval" not in k} for row in rows if row.get("split") != "eval"]

    assert trained(untimed(tmp_path)) == trained(untimed(unbroken))
    assert untimed(tmp_path)[-1] == untimed(unbroken)[-1]
    assert trained(lines(tmp_path, "samples.jsonl")) == trained(lines(unbroken, "samples.jsonl"))


def test_sampling_on_devices_of_its_own_gives_the_same_metrics(unbroken, tmp_path):
    flags = [f"--config.{key}={value}" for key, value in (SETTINGS | {"mesh.fsdp": 2, "mesh.sampling_tp": 2}).items()]
    result = run_forked(
        command("train", "--config=arithmetic:smoke", *flags, f"--workdir={tmp_path}"),
        {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
    )
    assert "sampling on 2 others" in result.stderr
    assert_same_metrics(untimed(tmp_path), untimed(unbroken))


def test_the_update_runs_while_a_reward_waits_in_the_main_thread(tmp_path, monkeypatch):
    meeting, threads, update = threading.Barrier(2, timeout=120), [], trainer.Trainer.update

    def waiting(completions, trainer_state):
        if trainer_state.global_step == 1 and not threads:  # the batch of step 2
            threads.append(threading.current_thread())
            meeting.wait()
        return [0.0] * len(completions)

    def meet_and_update(self, state, rollouts, step, *more):
        if step == 1:
            meeting.wait()
        return update(self, state, rollouts, step, *more)

    monkeypatch.setattr(trainer.Trainer, "update", meet_and_update)
    config = quick({"staleness": 1})
    config.rewards.waiting = rljax.rewards.weighted(waiting)
    rljax.train(config, tmp_path)
    assert threads == [threading.main_thread()] and not meeting.broken


def test_a_collector_that_fails_before_sampling_does_not_hang_the_update(tmp_path):
    calls = []

    def collect(rollout, tasks):
        calls.append(1)
        assert len(calls) < 3, "no more"
        return rollout(tasks)

    config = quick({"staleness": 1})
    config.recipe.collect = rljax.bind(collect)
    with pytest.raises(AssertionError, match="no more"):
        rljax.train(config, tmp_path)
