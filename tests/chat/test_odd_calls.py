"""Tool calls that are cut off, repeated without end, or hold what no prompt can."""

import time

import pytest

from rljax import envs
from rljax.chat import Call, calls, read_text
from rljax.chat.replies import Dialect

LEARNT = calls.learnt_syntax('<|call|>f<|sep|>{"a": 1}<|end|>', Call("f", {"a": 1}))
GLM, INVOKED = calls.SYNTAXES[7:9]


@pytest.mark.parametrize(
    ("syntax", "start", "piece", "end"),
    [
        (calls.TAGGED, "<tool_call><function=f>", "<parameter=a>", "</function>"),
        (calls.TAGGED, "<tool_call><function=f>", "<parameter=", "</function>"),
        (calls.SYNTAXES[4], "", "to=functions.f ", ""),
        (calls.SYNTAXES[4], "to=functions.", "f", ""),
        (GLM, "", "<tool_call>f<arg_key>", ""),
        (GLM, "<tool_call>f", "<arg_key>a</arg_key><arg_value>", "</tool_call>"),
        (INVOKED, "", '<invoke name="f">', ""),
        (INVOKED, '<invoke name="f">', '<parameter name="a">', "</invoke>"),
        (LEARNT, "", "<|call|>f<|sep|>{", ""),
    ],
)
def test_a_model_that_is_caught_in_a_loop_is_read_in_linear_time(syntax, start, piece, end):
    began = time.process_time()
    Dialect(syntax=syntax).read(start + piece * (200_000 // len(piece)) + end, ())
    assert time.process_time() - began < 1


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (calls.TAGGED, "<tool_call><function=f><parameter=a>1</function></tool_call>"),
        (GLM, "<tool_call>f<arg_key>a</arg_key><arg_value>1</tool_call>"),
        (INVOKED, '<invoke name="f"><parameter name="a">1</parameter>'),
        (LEARNT, '<|call|>f<|sep|>{"a": 1'),
        (calls.TAGGED, '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        (calls.TAGGED, '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 40 + "]" * 40 + "}}</tool_call>"),
    ],
)
def test_a_call_that_is_not_closed_or_cannot_go_into_a_prompt_is_malformed(syntax, text):
    assert Dialect(syntax=syntax).read(text, ()).calls == (syntax.problem,)


@pytest.mark.parametrize("tag", ["</tool_call>", "</think>"])
def test_a_tag_in_an_argument_survives_being_written_and_read(tag):
    call = Call("f", {"text": f"a{tag}b"})
    assert read_text(call.tagged()).calls == (call,)


@pytest.mark.parametrize("expression", ["2\n* 3", "2; 3", "x = 2"])
def test_the_calculator_refuses_what_is_not_one_expression(expression):
    with pytest.raises(ValueError, match="cannot be worked out"):
        envs.calculator(expression)
    assert envs.calculator(" 2 * 3\n") == "6"
