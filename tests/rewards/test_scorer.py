import asyncio
import functools
import re

import numpy as np
import pytest

from rljax import UsageError
from rljax.rewards import weighted
from rljax.rewards._scorer import Scorer, TrainerState

COLUMNS = {
    "prompts": ["a", "b", "c"],
    "completions": ["<x>1</x>", "22", "333"],
    "completion_ids": [[1], [2, 2], [3, 3, 3]],
    "task": ["math", "code", "math"],
}


def score(columns=COLUMNS, **functions):
    scorer = Scorer(functions, set(columns))
    scores = scorer(columns, TrainerState(5, 10, 0.5))
    return *(x.tolist() for x in scorer.total(scores)), scores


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


def test_a_row_that_raises_is_unscored_and_counted(messages):
    total, valid, scores = score(
        a=lambda completions: list(map(int, completions)), b=lambda prompts: [1] * len(prompts)
    )
    assert (total, valid, list(scores.errors["a"])) == ([0, 23, 334], [False, True, True], [0])
    assert any("ValueError" in line for line in messages)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda completions: 1 / 0, "ZeroDivisionError"),
        (lambda completions: [], "0 rewards for 1"),
        (lambda completions: 1.0, "TypeError"),
        (lambda completions: [np.inf] * len(completions), "infinite"),
    ],
)
def test_failing_on_every_row_stops_the_run(fn, cause):
    with pytest.raises(UsageError, match=f"'bad' failed on every row.*{cause}"):
        score(bad=fn)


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
