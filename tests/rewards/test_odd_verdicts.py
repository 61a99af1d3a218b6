"""Judges and responses that repeat themselves, and verdicts with odd characters."""

import time

import pytest

from rljax import rewards
from rljax.rewards import quotes, verdicts


@pytest.mark.parametrize(
    "read",
    [
        lambda: rewards.split_steps("\n" * 100_000, "sentences"),
        lambda: rewards.split_steps("." * 100_000, "sentences"),
        lambda: quotes.locate([("a " * 900 + "b", 1)], "a " * 5000),
        lambda: quotes.locate([("a " * 20_000 + "b", 1)], "a " * 50_000),
        lambda: quotes.locate([("a", -1)] * 5000, "a " * 5000),
        lambda: verdicts.option_in(" " * 100_000 + "x", "A", "B"),
    ],
)
def test_a_text_that_repeats_itself_is_read_quickly(read):
    start = time.process_time()
    read()
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("form", "reply", "cause"),
    [(rewards.step_form(), "Steps: r\u0131ght", "its grade"), (rewards.span_form(), r'Spans: +"\q"', "no JSON string")],
)
def test_an_unreadable_verdict_says_why(form, reply, cause):
    with pytest.raises(ValueError, match=cause):
        form.read(reply, ["text"])
