"""Puzzles and instructions refuse a bad row at set-up, and give every reply to a good one a score."""

import importlib.util

import pytest

from rljax import UsageError
from rljax.rewards import _workers, follows_instructions, puzzle_answer, puzzles


def test_an_unknown_instruction_is_refused():
    rows = [{"prompt": "of another task"}, {"instruction_id_list": ["punctuation:no_commas"], "kwargs": [{}]}]
    with pytest.raises(UsageError, match="punctuation:no_comma'"):
        follows_instructions.check_rows(rows, partial_credit=False)


@pytest.mark.skipif(not importlib.util.find_spec("reasoning_gym"), reason="needs the puzzles extra")
@pytest.mark.parametrize(("task", "entry", "cause"), [("countdwn", "{}", "Unknown"), ("countdown", "{", "literal")])
def test_a_puzzle_that_cannot_be_scored_is_refused(task, entry, cause):
    with pytest.raises(UsageError, match=cause):
        puzzle_answer.check_rows([{"task": task, "level": 0, "entry": entry}], time_limit=5.0)


def test_an_answer_that_crashes_its_scorer_earns_nothing(monkeypatch):
    def crash(*request):
        raise _workers.Died

    monkeypatch.setattr(puzzles, "_ask", crash)
    assert puzzle_answer(["<answer>1</answer>"], ["countdown"], [0], ["{}"]) == [0.0]
