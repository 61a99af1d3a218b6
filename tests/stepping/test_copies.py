"""Copies of an environment in any number of processes, against Gymnasium's own vector environment."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading

import gymnasium
import jax
import numpy as np
import pytest
from small_worlds import Dice

from rljax import UsageError
from rljax.stepping import batches, trial
from rljax.stepping.copies import Copies

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
ACTION = (np.int32(0), np.ones(2, np.float32))


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize(
    ("mode", "processes", "forks"), [("SameStep", 1, False), ("SameStep", 2, False), ("NextStep", 3, True)]
)
def test_copies_give_what_gymnasiums_vector_does_wherever_they_run(mode, processes, forks, tmp_path):
    vector = gymnasium.vector.SyncVectorEnv([Dice] * 5, autoreset_mode=mode)
    vector.action_space.seed(0)
    make = functools.partial(Dice, seconds=1e-4, folder=tmp_path)
    copies = Copies(make, 5, resets_at_once=mode == "SameStep", replayable=True, processes=processes, forks=forks)
    stacked = functools.partial(batches.stacked, Dice.observation_space)
    assert_same(stacked(copies.reset(range(7, 12))), vector.reset(seed=7)[0])
    for worker in copies.workers:  # as a scheduler sends it to every process of a job
        os.kill(worker.process.pid, signal.SIGTERM)
    ends = 0
    for time in range(12):
        if time == 6:
            assert not any(restarted for _, restarted in copies.replay(copies.episodes(), range(5)))
        actions = vector.action_space.sample()
        obs, reward, terminated, truncated, info = vector.step(actions)
        results = copies.step(batches.rows(actions))
        assert_same(stacked([result.obs for result in results]), obs)
        assert [result[2:5] for result in results] == list(zip(reward, terminated, truncated, strict=True))
        for place, result in enumerate(results):
            is_last = mode == "SameStep" and result.first
            assert_same(result.next_obs, info["final_obs"][place] if is_last else result.obs)
            assert result.numbers == ({"face": result.next_obs["face"]} if result.valid else {})
        ends += sum(terminated | truncated)
    copies.close()
    closed = [path.stem for path in tmp_path.iterdir()]
    assert ends > 5 and len(closed) == 5 and len(set(closed)) == processes
    assert [worker.wait() for worker in copies.workers] == [0] * (processes - (not forks))


@pytest.mark.parametrize(
    ("quirk", "error", "words"),
    [
        ("raises", OSError, r"(?s)cable came loose.*act_oddly"),
        ("raises oddly", RuntimeError, "Odd: this and that"),
        ("dies", RuntimeError, "died, with the status -9"),
    ],
)
def test_a_workers_failure_reaches_the_caller_and_ends_every_worker(quirk, error, words):
    copies = Copies(functools.partial(Dice, quirk=quirk), 3, processes=3, forks=True)
    copies.reset(range(3))
    with pytest.raises(error, match=words):
        copies.step([ACTION] * 3)
    assert copies.closed and not any(worker.process.is_alive() for worker in copies.workers)


def test_an_environment_that_cannot_be_sent_is_refused_with_advice():
    with pytest.raises(UsageError, match=r"cannot be sent.*env\.workers=1"):
        Copies(functools.partial(Dice, quirk=threading.Lock()), 2, processes=2)


HANGING = """
import functools, sys
import numpy as np
from small_worlds import Dice
from rljax.stepping.copies import Copies

assert "jax" not in sys.modules
copies = Copies(functools.partial(Dice, quirk="hangs"), 2, processes=2)
copies.reset([0, 1])
copies.step([(0, np.ones(2))] * 2)
"""


LEFT_OPEN = """
import signal
from small_worlds import Dice
from rljax.stepping.copies import Copies

signal.signal(signal.SIGTERM, lambda *_: None)  # as a run's
copies = Copies(Dice, 2, processes=2, forks=True)
"""
ENV = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}


def test_a_program_that_leaves_forked_workers_open_exits():
    assert subprocess.run([sys.executable, "-c", LEFT_OPEN], env=ENV, timeout=100).returncode == 0


def test_a_stuck_worker_does_not_outlive_a_killed_run():
    with subprocess.Popen([sys.executable, "-c", HANGING], stdout=subprocess.PIPE, env=ENV) as run:
        assert int(run.stdout.readline()) != run.pid
        run.kill()
        assert run.communicate(timeout=30)[0] == b""  # the pipe closes only when the worker has gone too


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({}, 4),
        ({"quirk": "draws globally"}, 1),
        ({"quirk": "counts its copies"}, 1),
        ({"quirk": "raises"}, 1),
    ],
)
def test_workers_are_chosen_only_for_copies_that_share_nothing(args, expected, monkeypatch):
    monkeypatch.setattr(trial, "usable_cores", lambda: 4)
    before = np.random.get_state()
    assert trial.processes_for(functools.partial(Dice, seconds=1e-3, **args), Dice.action_space, 8) == expected
    assert_same(np.random.get_state(), before)


def test_workers_are_chosen_neither_for_a_quick_environment_nor_for_the_users_own(monkeypatch):
    class Own(gymnasium.Wrapper):
        pass

    monkeypatch.setattr(trial, "_LEAST_STEP_SECONDS", 1.0)
    with contextlib.closing(gymnasium.make("CartPole-v1")) as env:
        assert trial.processes_for(functools.partial(gymnasium.make, env.spec), env.action_space, 10_000) == 1
        assert trial.is_installed(env) and not trial.is_installed(Own(env))
    assert not trial.is_installed(gymnasium.wrappers.TimeLimit(Dice(), 3))
