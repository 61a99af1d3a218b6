"""From what the reward functions say to what a reply earns, by hand."""

import math

import numpy as np
import pytest
import requests

from rljax import rewards
from rljax.rewards.grading import Grader, History, Status
from rljax.rewards.scorer import Scorer, TrainerState

NAN = math.nan


def giving(*values):
    """A reward that gives these, or raises them, for the completions "0", "1" and so on."""

    def reward(completions):
        given = [values[int(text)] for text in completions]
        for value in given:
            if isinstance(value, Exception):
                raise value
        return given

    return reward


def graded(functions, count, score_from="", history=None, **columns):
    scorer = Scorer(functions, set(columns))
    columns |= {"prompts": ["p"] * count, "completions": list(map(str, range(count)))}
    scores = scorer(columns, TrainerState(0, 1, 0))
    return Grader(scorer, score_from, "", 1.0, history or History())(scores, columns)


@pytest.mark.parametrize("failure", [ValueError("no"), TimeoutError(), BrokenPipeError(), NAN, math.inf, "text"])
@pytest.mark.parametrize(("others", "lowest"), [((1.0, 0.5), 0.0), ((1.0, -3.0), -3.0)])
def test_a_failure_earns_the_lower_of_zero_and_the_lowest_score(failure, others, lowest):
    grades = graded({"a": giving(failure, *others)}, 3)
    assert grades.total.tolist() == grades.task_scores.tolist() == [lowest, *others]
    assert grades.valid.all() and grades.correct.tolist() == [False, True, False]


def test_nan_is_no_way_out_of_a_penalty():
    grades = graded({"penalty": giving(NAN, -1.0, -0.5), "bonus": giving(0.25, 0.0, 0.25)}, 3)
    assert grades.total.tolist() == [-1.0, -1.0, -0.25]


def test_failing_one_reward_neither_sheds_anothers_penalty_nor_keeps_its_prize():
    grades = graded({"task": giving(1.0, 1.0, 0.0), "style": giving(NAN, 0.0, 0.0)}, 3)
    assert grades.total.tolist() == [0, 1, 0] and grades.correct.tolist() == [False, True, False]
    assert graded({"task": giving(NAN, 0.0), "length": giving(-5.0, -1.0)}, 2).total.tolist() == [-5, -1]


def test_under_a_negative_weight_the_highest_value_is_the_worst():
    grades = graded({"task": giving(1, 1, 1), "toxic": rewards.weighted(giving(NAN, 0.0, 4.0), -1)}, 3)
    assert grades.total.tolist() == [-3, 1, -3] and grades.parts["toxic"].tolist() == [4, 0, 4]


@pytest.mark.parametrize("outage", [ConnectionRefusedError(), requests.ConnectionError(), rewards.Unavailable("down")])
def test_only_an_outage_leaves_a_row_out(outage):
    grades = graded({"a": giving(outage, 1.0, outage), "b": giving(1.0, 1.0, NAN)}, 3)
    assert grades.valid.tolist() == [False, True, True]
    assert grades.status.tolist() == [Status.UNAVAILABLE, Status.SCORED, Status.FAILED]
    np.testing.assert_array_equal(grades.task_scores, [NAN, 1, 0])


def test_a_row_that_no_reward_scores_is_not_trained_on_and_counts_as_a_failure():
    grades = graded({"a": giving(None, 1.0)}, 2)
    assert grades.valid.tolist() == [False, True] and grades.task_scores.tolist() == [0, 1]


def test_an_unreadable_gold_answer_is_left_out_of_the_score():
    grades = graded({"math": rewards.math_answer}, 3, answer=["0", "", "7"])
    np.testing.assert_array_equal(grades.task_scores, [1, NAN, 0])
    assert grades.status[1] == Status.UNREADABLE_GOLD


def test_each_of_two_tasks_is_graded_by_its_own_reward():
    two = {"first": giving(1.0, 0.0, None, None), "second": giving(None, None, 1.0, 0.0)}
    grades = graded(two, 4)
    assert grades.correct.tolist() == [True, False, True, False] and grades.task_scores.tolist() == [1, 0, 1, 0]
    np.testing.assert_array_equal(graded(two, 4, score_from="second").task_scores, [NAN, NAN, 1, 0])


def test_a_bonus_never_stands_in_for_the_task_even_in_a_later_batch():
    history = History()
    grades = graded({"task": giving(0.0, None), "format": giving(1.0, 1.0)}, 2, history=history)
    assert not grades.correct.any() and grades.task_scores.tolist() == [0, 0]
    later = graded({"task": giving(None, None), "format": giving(1.0, 1.0)}, 2, history=history)
    assert not later.correct.any() and later.task_scores.tolist() == [0, 0]
