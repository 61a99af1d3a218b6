import pytest
from helpers import call

import rljax
from rljax import envs
from rljax.chat import Call, read_text
from rljax.recipes.agents import _tool_use
from rljax.rewards.tool_calls import call_match


def weather(city: str, days: int = 1) -> dict:
    """The forecast."""
    if city == "Atlantis":
        raise ValueError("it has sunk")
    return {"city": city, "days": 2 // days}


async def echo(text):
    return text


def results(reply):
    return [message["content"] for message in envs.Tools(functions=[weather, echo]).step(None, reply).observation]


def test_a_schema_comes_from_the_signature():
    properties = {"city": {"type": "string"}, "days": {"default": 1, "type": "integer"}}
    parameters = {"properties": properties, "required": ["city"], "type": "object"}
    schema = {"name": "weather", "description": "The forecast.", "parameters": parameters}
    assert envs.Tools(functions=[weather]).tools == [{"type": "function", "function": schema}]
    with pytest.raises(rljax.UsageError, match="with a name"):
        envs.Tools(functions=[lambda x: x])


def test_calls_in_each_form_are_answered_and_a_plain_reply_ends_the_episode():
    both = f"Let me see. {call('weather', city='Oslo', days='2')}\n{call('echo', text='x' * 3000)}"
    assert results(both) == ['{"city": "Oslo", "days": 1}', "x" * 2000 + " [cut]"]
    assert results('{"name": "echo", "parameters": {"text": "a"}}') == ["a"]
    assert results('[{"type": "function", "function": {"name": "echo", "arguments": "{\\"text\\": \\"b\\"}"}}]') == [
        "b"
    ]
    assert envs.Tools(functions=[echo]).step(None, f"<think>{call('echo', text='a')}</think> It is 4.").done


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("<tool_call>{'name': 1", "must be JSON"),
        ("<tool_call></tool_call>", "must be JSON"),
        ("<tool_call>[]</tool_call>", "must be JSON"),
        ("<tool_call>" + "[" * 100_000, "must be JSON"),
        ('<tool_call>{"name": "echo", "arguments": 3}</tool_call>', "must be JSON"),
        (call("rain"), "There are: weather, echo"),
        (call("weather"), "city: Missing"),
        (call("weather", city="Oslo", days="many"), "days: Input should be"),
        (call("weather", city="Oslo", hours=1), "hours: Unexpected"),
        (call("weather", city="Atlantis"), "it has sunk"),
        (call("echo", text="a") * 17, "at most 16"),
    ],
    ids=lambda x: x[:30],
)
def test_a_malformed_call_is_an_observation(reply, reason):
    step = envs.Tools(functions=[weather, echo], error_reward=-1).step(None, reply)
    assert reason in step.observation[0]["content"] and (step.reward, step.done, step.legal) == (-1, False, False)


def test_a_tools_own_fault_is_not_blamed_on_the_model():
    with pytest.raises(ZeroDivisionError):
        results(call("weather", city="Oslo", days=0))


def test_the_calculator():
    texts = {"347 * 892": "309524", "1,000 \u00d7 2^3": "8000", "0.1 + 0.2": "0.3", "sqrt(16) / 8": "0.5"}
    assert {text: envs.calculator(text) for text in texts} == texts
    for text in ("9**9**9", "1/0", "__import__('os')", "'a' * 3", "", "2 +", "().__class__"):
        with pytest.raises(ValueError, match="cannot be worked out"):
            envs.calculator(text)


def test_search(tmp_path):
    (tmp_path / "birds.MD").write_bytes(b"\xef\xbb\xbfOwls hunt at\r\nnight.\r\n\r\nLarks sing at dawn.")
    (tmp_path / "fish.txt").write_text("Eels swim at night.")
    search = envs.searcher(str(tmp_path), passages=1)
    assert search('When is an owl "hunting" AND NOT (') == "[birds.MD] Owls hunt at night."
    assert search("?") == search("zebra") == "Nothing was found."
    (tmp_path / "old.txt").write_bytes(b"caf\xe9")
    for folder, message in ((tmp_path, r"old\.txt is not UTF-8"), (tmp_path / "none", "not a folder")):
        with pytest.raises(rljax.UsageError, match=message):
            envs.searcher(str(folder))


def test_toolrls_reward():
    expected = [Call("f", {"a": 1, "b": 2}), Call("g", {})]
    assert call_match(expected, expected[::-1]) == 3
    # Names overlap by 1/3. The best f has 2/3 of the parameters' names and one value. The most is 1 + 3 + 1.
    made = read_text(call("f", z=0) + call("f", a=1, b=3, c=4)).calls
    assert call_match(expected, made) == pytest.approx(6 * (1 / 3 + 2 / 3 + 1) / 5 - 3)
    assert [call_match(expected, []), call_match(expected, read_text("<tool_call>{").calls), call_match([], made)] == [
        -3,
        -3,
        0,
    ]
    replies = [f"<think>hm</think>\n{call('g')}", call("g"), f"<think>hm</think>{call('g')} so"]
    assert [_tool_use.reward(reply, expected[1:], think=True) for reply in replies] == [4, 3, 3]
