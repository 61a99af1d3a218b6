import asyncio
import contextlib
import functools
import inspect
import re
import runpy
import signal
import sys
import textwrap
import time

import numpy as np
import pytest
from helpers import run_forked

from rljax import UsageError
from rljax.rewards import weighted
from rljax.rewards.grading import Grader, History
from rljax.rewards.scorer import Scorer, TrainerState

COLUMNS = {
    "prompts": ["a", "b", "c"],
    "completions": ["<x>1</x>", "22", "333"],
    "completion_ids": [[1], [2, 2], [3, 3, 3]],
    "task": ["math", "code", "math"],
}


def score(columns=COLUMNS, **functions):
    scorer = Scorer(functions, set(columns))
    scores = scorer(columns, TrainerState(5, 10, 0.5))
    grades = Grader(scorer, "", "", 1.0, History())(scores, columns)
    return grades.total.tolist(), grades.valid.tolist(), scores


def test_functions_in_trls_convention():
    def token_count(completion_ids, **kwargs):
        return [float(len(ids)) for ids in completion_ids]

    def only_math(prompts, completions, task, **kwargs):
        return [1.0 if kind == "math" else None for kind in task]

    def progress(completions, trainer_state, log_metric=None, log_extra=None, **kwargs):
        log_metric("seen", len(completions))
        log_extra("upper", [prompt.upper() for prompt in kwargs["prompts"]])
        return np.full(len(completions), trainer_state.global_step / trainer_state.max_steps)

    total, valid, scores = score(a=token_count, b=weighted(only_math, 10), c=progress)
    assert (total, valid) == ([11.5, 2.5, 13.5], [True] * 3)
    assert scores.metrics == {"seen": [3]} and scores.extras[1] == {"upper": "B"}


def test_partials_objects_settings_and_keyword_only_columns():
    def matches(completions, *, task, pattern="2+", log_metric=None):
        log_metric("tasks", len(task))
        return [bool(re.fullmatch(pattern, text)) for text in completions]

    class Length:
        def __call__(self, completions):
            return list(map(len, completions))

    total, *_ = score(a=weighted(matches, pattern="3+"), b=functools.partial(matches, pattern="<.*"), c=Length())
    assert total == [9, 2, 4]


def test_async_functions_overlap_even_inside_a_running_event_loop():
    barrier = asyncio.Barrier(2)

    async def meets(completions, **_):
        await asyncio.wait_for(barrier.wait(), 10)
        return [1.0] * len(completions)

    async def notebook():
        return score(a=meets, b=meets)[0]

    assert asyncio.run(notebook()) == [2, 2, 2]


def test_a_row_that_raises_gets_the_lowest_score_and_its_line_is_shown(messages):
    total, valid, scores = score(
        a=lambda completions: list(map(int, completions)), b=lambda prompts: [1] * len(prompts)
    )
    assert (total, valid, list(scores.failures["a"])) == ([0, 23, 334], [True] * 3, [0])
    assert any(re.search(r"ValueError.*test_scorer.py, line \d+", line) for line in messages)


def test_the_line_is_shown_even_in_a_file_that_is_named_like_one_of_ours(tmp_path):
    file = tmp_path / "scorer.py"
    file.write_text("def broken(completions):\n    return 1 / 0")
    failures = score(bad=runpy.run_path(str(file))["broken"])[2].failures["bad"]
    assert failures[0].cause.endswith(f"({file}, line 2)")


def test_an_error_is_not_blamed_on_the_line_of_rljax_that_calls_the_reward():
    def positional_only(completions, /):
        return [1.0] * len(completions)

    cause = score(wrong=positional_only)[2].failures["wrong"][0].cause
    assert cause.startswith("TypeError") and ".py, line" not in cause


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda completions: 1 / 0, "ZeroDivisionError"),
        (lambda completions: [], "0 rewards for 1"),
        (lambda completions: [np.inf] * len(completions), "not finite"),
        (lambda completions: [np.nan] * len(completions), "not finite"),
        (lambda completions: ["good"] * len(completions), "not a number"),
    ],
)
def test_each_way_to_fail_has_its_cause(fn, cause):
    failures = score(bad=fn)[2].failures["bad"]
    assert len(failures) == 3 and all(cause in x.cause and x.of_reply for x in failures.values())


async def exits_later(completions):
    sys.exit(0)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda completions: dict(enumerate([0.5] * len(completions))), "returned dict"),
        (lambda completions: [{"score": 1.0}] * len(completions), "gave the dict"),
        (lambda completions: 1.0, "returned float"),
        (lambda completions: sys.exit(0), "tried to end the program"),
        (exits_later, "tried to end the program"),
    ],
)
def test_what_is_no_list_of_scores_is_refused(fn, message):
    with pytest.raises(UsageError, match=message):
        score(bad=fn)


def test_a_reward_may_set_its_own_alarm():
    def with_alarm(completions):
        def too_slow(*_):
            raise TimeoutError

        previous = signal.signal(signal.SIGALRM, too_slow)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            time.sleep(30)
        except TimeoutError:
            return [0.5] * len(completions)
        finally:
            signal.signal(signal.SIGALRM, previous)

    # xdist may run tests outside the main thread, where there are no signals.
    assert in_a_process(with_alarm, timeout=60) == "[0.5, 0.5]"


def sleeps(completions):
    while True:
        with contextlib.suppress(Exception):
            time.sleep(600)


def backtracks(completions):
    return [re.fullmatch("(a+)+", "a" * 80 + "b") for _ in completions]


async def awaits(completions):
    await asyncio.sleep(600)


@pytest.mark.parametrize(("fn", "place"), [(sleeps, "in sleeps"), (backtracks, "in backtracks"), (awaits, "in awaits")])
def test_a_reward_that_hangs_is_stopped_and_its_place_is_shown(fn, place):
    said = in_a_process(fn, timeout=0.2)
    assert "'reward' has taken over 0.2 s on one batch (scoring.timeout)" in said and place in said


def in_a_process(fn, timeout):
    code = f"""
import asyncio, contextlib, re, signal, time
from rljax import UsageError
from rljax.rewards.scorer import Scorer, TrainerState
{textwrap.dedent(inspect.getsource(fn))}
try:
    scores = Scorer(dict(reward={fn.__name__}), set(), {timeout})(
        dict(prompts=["a", "b"], completions=["c", "d"]), TrainerState(0, 1, 0)
    )
    print(scores.values["reward"].tolist())
except UsageError as error:
    print(error)
"""
    return run_forked([sys.executable, "-c", code]).stdout.strip()


def test_a_missing_column_is_named_before_any_call():
    with pytest.raises(UsageError, match="needs 'solution'"):
        Scorer({"a": lambda completions, solution, **_: []}, {"answer"})


def test_a_function_cannot_edit_the_data_set():
    chat = [{"role": "user", "content": "hi"}]

    def edits(prompts, completions):
        prompts[0][0]["content"] = ""
        prompts[0] += completions[0]
        return [0]

    score({"prompts": [chat], "completions": [[{"role": "assistant", "content": "x"}]]}, a=edits)
    assert chat == [{"role": "user", "content": "hi"}]


def test_a_function_that_compares_a_group_still_sees_the_groups_without_a_bad_row():
    def above_least(completions):
        return [int(text) - min(map(int, completions)) for text in completions]

    scorer = Scorer({"a": above_least}, set())
    scores = scorer({"prompts": list("aabb"), "completions": ["1", "4", "x", "2"]}, TrainerState(0, 1, 0), 2)
    np.testing.assert_array_equal(scores.values["a"], [0, 3, np.nan, 0])
    scores = scorer({"prompts": list("aaa"), "completions": ["1", "x", "4"]}, TrainerState(0, 1, 0), 3)
    np.testing.assert_array_equal(scores.values["a"], [0, np.nan, 3])
