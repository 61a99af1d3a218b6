"""The loop, a step at a time."""

import numpy as np
import pytest
from helpers import gym, lines, quick, untimed

import rljax
from rljax import UsageError
from rljax.runtime.workdir.checkpoints import Checkpoints
from rljax.runtime.workdir.folder import Workdir


def saved(workdir):
    return Checkpoints(Workdir(workdir).path).steps()


def test_it_gives_each_line_of_the_log_and_may_be_looked_at_and_left(tmp_path):
    rljax.train(quick(), tmp_path / "whole")
    with rljax.Run(quick(), tmp_path / "parts") as run:
        seen = [next(run)]
        model, _ = run.model()
        weights = np.array(model.embedding[...])
        assert run.evaluate()["step"] == run.step == 1
    assert saved(tmp_path / "parts") == [1]
    with rljax.Run(quick(), tmp_path / "parts") as run:
        model, _ = run.model()
        seen += list(run)
        assert list(run) == [] and run.evaluate()["score"] == seen[-1]["eval/score"]
    np.testing.assert_array_equal(model.embedding[...], weights)  # the updates have not touched the copy
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")
    for metrics, line in zip(seen, lines(tmp_path / "parts")[1:], strict=True):
        assert metrics.keys() == line.keys() and (metrics["step"], metrics["loss"]) == (line["step"], line["loss"])


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit])
def test_the_callers_own_error_is_raised_as_it_is_and_loses_no_step(error, tmp_path):
    with pytest.raises(error), rljax.Run(quick(), tmp_path) as run:
        next(run)
        raise error
    assert saved(tmp_path) == [1]
    with rljax.Run(quick(), tmp_path) as run:  # the workdir is free again
        assert run.step == 1


def test_a_run_takes_no_step_outside_its_block_or_after_a_failed_one(tmp_path):
    def failing(rollout, tasks):
        raise KeyError("no batch")

    with pytest.raises(UsageError, match="inside `with"):
        list(rljax.Run(quick(), tmp_path))
    config = quick()
    config.recipe.collect = rljax.bind(failing)
    with rljax.Run(config, tmp_path) as run:
        with pytest.raises(KeyError):
            next(run)
        with pytest.raises(UsageError, match="has failed"):
            next(run)


def test_an_exhausted_iterator_in_a_collector_is_not_the_end_of_the_run(tmp_path):
    config = quick()
    config.recipe.collect = rljax.bind(lambda rollout: next(iter(())))
    with pytest.raises(UsageError, match=r"StopIteration.*test_run.py"):
        rljax.train(config, tmp_path)


def test_a_control_agent_runs_the_same_way(tmp_path):
    with rljax.Run(gym(), tmp_path) as run:
        assert next(run)["env_steps"] > 0
        with pytest.raises(UsageError, match="control agent"):
            run.model()
    assert saved(tmp_path) == [1]
