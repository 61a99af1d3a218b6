"""Tool calls in each syntax, through the checking of their arguments and the rewards that grade them.

The tools only echo their arguments, or do arithmetic. None runs code.
"""

import functools
import json
from typing import Literal

from hypothesis import strategies as st

from fuzzing import mutations
from fuzzing.harness import Case
from rljax import envs, rewards
from rljax.chat import Call, calls, messages, read_text
from rljax.chat.replies import Dialect
from rljax.rewards.tool_calls import call_match

_CALLS = (
    Call("weather", {"city": "Oslo", "days": 3, "unit": "C"}),
    Call("add_event", {"title": "7", "guests": ["Al", "Bo"], "place": {"floor": 2.5}}),
    Call("calculator", {"expression": "2 * (3 + 4)^2 / sqrt(1,000)"}),
)


def weather(city: str, days: int = 1, unit: Literal["C", "F"] | None = None) -> str:
    """Gives the forecast."""
    return f"{city}, {days}, {unit}"


def add_event(title: str, guests: list[str], place: dict[str, object]) -> dict[str, object]:
    """Books a room."""
    return {"title": title, "guests": guests, "place": place}


@functools.cache
def _environment() -> envs.Tools:
    return envs.Tools(functions=[weather, add_event, envs.calculator])


def _written(name: str, arguments: dict[str, object]) -> list[str]:
    """A call in each of `calls.SYNTAXES`, in their order, and then in the forms of `_MORE_SYNTAXES`."""
    values = {key: mutations.as_json(value) for key, value in arguments.items()}
    bare = {key: value if isinstance(value, str) else values[key] for key, value in arguments.items()}
    body = mutations.as_json(arguments)
    whole = mutations.as_json({"name": name, "arguments": arguments})
    python = f"{name}({', '.join(f'{key}={value}' for key, value in values.items())})"
    gemma = ",".join(f"{key}:{value}" for key, value in values.items()).replace('"floor"', "floor")
    gemma = gemma.replace('"', '<|"|>')
    glm = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in bare.items())
    invoked = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in bare.items())
    qwen = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in bare.items())
    return [
        f"<tool_call>\n{whole}\n</tool_call>",
        whole,
        f"[TOOL_CALLS]{name}[ARGS]{body}",
        f"<|tool_call>call:{name}{{{gemma}}}<tool_call|>",
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{body}",
        f"<function_calls>{python}</function_calls>",
        f"<|tool_call_start|>[{python}]<|tool_call_end|>",
        f"<tool_call>{name}\n{glm}</tool_call>",
        f'<calls>\n<invoke name="{name}">\n{invoked}</invoke>\n</calls>',
        f"{name}<|content_invoke_tool_json|>{whole}<|end_message|>",
        f"<tool_call>\n<function={name}>\n{qwen}</function>\n</tool_call>",
        f"<|call|>{name}<|sep|>{body}<|end|>",
    ]


_MORE_SYNTAXES = (calls.TAGGED, calls.learnt_syntax(_written(*_CALLS[0])[-1], _CALLS[0]))
_SYNTAXES = (*calls.SYNTAXES, *_MORE_SYNTAXES)


@st.composite
def cases(draw: st.DrawFn) -> Case:
    """A call whose arguments were mutated before it was written, or whose text was mutated after."""
    call = mutations.pick(draw, range(len(_CALLS)))
    syntax = mutations.pick(draw, range(len(_SYNTAXES)))
    name, arguments = _CALLS[call]
    if draw(st.booleans()):
        mutated = mutations.value(draw, arguments, [other.arguments for other in _CALLS])
        text = _written(name, mutated if isinstance(mutated, dict) else {"a": mutated})[syntax]
    else:
        forms = _written(name, arguments)
        text = mutations.text(draw, forms[syntax], forms)
    sampled = text.encode(errors="replace").decode()  # no tokenizer decodes to a lone surrogate
    return {"text": sampled[: mutations.MAX_CHARACTERS], "syntax": syntax, "call": call}


def check(text: str, syntax: int, call: int) -> bool:
    """Nothing may raise. A completion counts as refused unless its calls can be read, whatever the tools then say."""
    environment = _environment()
    expected = _CALLS[call]
    reply = Dialect(syntax=_SYNTAXES[syntax]).read(text, environment.tools)
    if text == _written(*expected)[syntax]:
        assert reply.calls == (expected,), f"an unchanged call is read as {reply.calls}"

    # The next turn's prompt has this message, and logs have it too. Both need text that can be encoded.
    (message,) = messages.standard([reply.message()])
    json.dumps(message, ensure_ascii=False).encode()
    reply.completion.encode()
    for made in reply.valid_calls:
        again = read_text(made.tagged()).calls
        assert json.dumps(again) == json.dumps([made]), f"{made.tagged()[:80]} is read back as {str(again)[:80]}"

    completion = reply.as_completion()
    (grade,) = rewards.graded_call([completion], [[expected._asdict()]], [environment.tools])
    assert grade is not None and -2 <= grade <= 1, grade
    assert -3 <= call_match([expected], reply.calls) <= 3

    step = environment.step(None, completion)
    assert step.done == (not reply.calls)
    json.dumps(step.observation, ensure_ascii=False).encode()
    assert not step.legal or step.done or reply.valid_calls, "a malformed call succeeds"
    return bool(reply.valid_calls)
