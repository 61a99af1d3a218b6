"""Tool calls, and the ways in which models write them.

A model that is caught in a loop may repeat an opening mark thousands of times. So each pattern takes the end of the
text in place of its closing mark, or it would search that far again from every opening one.
"""

import ast
import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from rljax.chat import json_values

Tool = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}

TAGS = ("<tool_call>", "</tool_call>")
RESULT_TAGS = ("<tool_response>", "</tool_response>")
NO_MATCH = "(?!)"  # a pattern that matches nothing
# The key of a call's arguments, as OpenAI, Llama, LangChain and Anthropic name it.
ARGUMENTS = ("arguments", "parameters", "args", "input")
SHAPE = 'a call must be JSON like {"name": ..., "arguments": {...}}'
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class Call(NamedTuple):
    """A call of the tool `name`."""

    name: str
    arguments: dict[str, Any]

    def entry(self) -> dict[str, Any]:
        """Returns the call as an item of a message's `tool_calls`."""
        return {"type": "function", "function": self._asdict()}

    def tagged(self) -> str:
        """Returns the call as JSON in <tool_call> tags, which is the form for templates that have none."""
        written = json.dumps(self._asdict(), ensure_ascii=False, default=str)
        # In an argument, these tags would end the call or the reasoning. JSON allows a slash to be escaped.
        return re.sub("</(?=(?:tool_call|think)>)", r"<\\/", written).join(TAGS)


def as_call(value: object) -> Call:
    """Reads a call from a dict with a name and arguments, or from its JSON. Raises ValueError."""
    if isinstance(value, str):
        value = json.loads(value)
    if isinstance(value, dict):
        value = value.get("function") or value
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError(SHAPE)
    given = [value[key] for key in ARGUMENTS if value.get(key) is not None]
    filled = {key for key, item in value.items() if item is not None}
    if not given and filled - {"name", "id", "type", "index"}:
        raise ValueError(SHAPE)  # the arguments may be under a key that we do not know
    arguments = given[0] if given else {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments.strip() or "{}")
    if not isinstance(arguments, dict):
        raise ValueError(SHAPE)
    call = Call(value["name"], arguments)
    json_values.check(call, "a call")
    return call


def properties_of(name: str, tools: Sequence[Tool]) -> dict[str, Any]:
    """Returns the JSON schema of each parameter of the tool `name`; nothing if there is no such tool."""
    for tool in tools:
        if tool["function"]["name"] == name:
            return (tool["function"].get("parameters") or {}).get("properties") or {}
    return {}


def admits(schema: object, type_name: str) -> bool:
    """Whether a JSON schema allows values of a type, such as "string" or "null"."""
    if not isinstance(schema, dict):
        return False
    types = schema.get("type")
    if isinstance(types, str | list | tuple) and type_name in types:
        return True
    if type_name == "null" and schema.get("nullable"):
        return True
    unions = [schema[key] for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list | tuple)]
    return any(admits(choice, type_name) for choices in unions for choice in choices)


@dataclasses.dataclass(frozen=True)
class Syntax:
    """One way of writing calls.

    Attributes:
      pattern: matches a call or a list of them, also if that is cut off.
      read: gives the calls of a match, or raises ValueError.
      noise: markup that may be left around the rest of the reply.
      problem: what the model is told of a call that cannot be read.
    """

    pattern: str
    read: Callable[[re.Match[str], Sequence[Tool]], Iterable[Call]]
    noise: str = NO_MATCH
    problem: str = "a call could not be read"

    def __call__(self, answer: str, tools: Sequence[Tool]) -> tuple[list[Call | str], str]:
        """Parses an answer. Returns its calls, with `problem` for each malformed one, and the remaining text."""
        calls: list[Call | str] = []
        for found in re.finditer(self.pattern, answer, re.DOTALL):
            try:
                calls += list(self.read(found, tools)) or [self.problem]
            except (ValueError, RecursionError):
                calls.append(self.problem)
        rest = re.sub(self.noise, "", re.sub(self.pattern, "", answer, flags=re.DOTALL))
        return calls, rest.strip() if calls else rest


def _json_calls(text: str) -> list[Call]:
    """Parses JSON calls that stand one after another, or in a list."""
    values = []
    end = 0
    while start := _NOT_SPACE.search(text, end):
        value, end = _DECODER.raw_decode(text, start.start())
        values += value if isinstance(value, list) else [value]
    return list(map(as_call, values))


def _named_json(found: re.Match[str], tools: Sequence[Tool]) -> list[Call]:
    if found["arguments"] is None:
        raise ValueError("a call is not closed")
    return [as_call({"name": found["name"], "arguments": found["arguments"]})]


def _from_tags(name: str, body: str, opening: str, closing: str, tools: Sequence[Tool]) -> Call:
    """Makes a call from arguments that stand between tags, without quotes. Only the schema can tell "7" from 7.

    `opening` and `closing` are the patterns of the tags, and the first has a group for the argument's name.
    """
    schemas = properties_of(name, tools)
    arguments = {}
    for key, text, closed in re.findall(rf"{opening}(.*?)(?:({closing})|\Z)", body, re.DOTALL):
        if not closed:
            raise ValueError("an argument is not closed")
        arguments[key] = text if admits(schemas.get(key), "string") else _value(text)
    return as_call({"name": name, "arguments": arguments})


def _value(text: str) -> Any:
    """Parses an argument that is written as JSON or as a Python literal. Anything else stays text."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(parse(text)))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return text


def _tagged(found: re.Match[str], tools: Sequence[Tool]) -> list[Call]:
    body = found[1].strip()
    if qwen := re.fullmatch(r"<function=([^>]+)>(.*)</function>", body, re.DOTALL):
        return [_from_tags(qwen[1], qwen[2], r"<parameter=([^<>]+)>\n?", r"\n?</parameter>", tools)]
    return _json_calls(body)


def _glm(found: re.Match[str], tools: Sequence[Tool]) -> list[Call]:
    if not found["closed"]:
        raise ValueError("a call is not closed")
    return [_from_tags(found[1], found[2], r"<arg_key>([^<>]*)</arg_key>\s*<arg_value>", "</arg_value>", tools)]


def _invoked(found: re.Match[str], tools: Sequence[Tool]) -> list[Call]:
    if not found["closed"]:
        raise ValueError("a call is not closed")
    opening = r'<[^<>]{0,40}parameter name="([^"]+)"[^<>]*>'
    return [_from_tags(found[1], found[2], opening, "</[^<>]*parameter>", tools)]


def _mistral(found: re.Match[str], tools: Sequence[Tool]) -> list[Call]:
    named = re.fullmatch(r"\s*(?P<name>[\w.-]+)(\[CALL_ID\]\w*)?\[ARGS\](?P<arguments>.*)", found[1], re.DOTALL)
    return _named_json(named, tools) if named else _json_calls(found[1])


def _parsed(text: str, parser: str, **settings: Any) -> Any:
    """Parses text with one of the parsers that transformers has for response templates."""
    from transformers.utils.chat_parsing import parse_response

    template = {"start_anchor": "\0", "fields": {"value": {"content": parser, "content_args": settings}}}
    return parse_response(text, template, prefix="").get("value")


def _gemma(found: re.Match[str], tools: Sequence[Tool]) -> list[Call]:
    quote = '<|"|>'
    name, brace, rest = found[1].removeprefix("call:").partition("{")
    if not brace:
        raise ValueError("a call has no arguments")
    pieces = (brace + rest).split(quote)
    # Gemma's first templates write None for null. The even pieces are those outside quotes.
    pieces[::2] = [re.sub(r"\bNone\b(?!:)", "null", piece) for piece in pieces[::2]]
    arguments = _parsed(quote.join(pieces), "json", string_delims=[[quote, quote]], unquoted_keys=True)
    return [as_call({"name": name, "arguments": arguments})]


def _python(found: re.Match[str], tools: Sequence[Tool]) -> list[Call]:
    return python_calls(found[1])


def python_calls(text: str) -> list[Call]:
    """Parses calls that are written as Python, like `search(query="cats")`. Raises ValueError."""
    text = text.strip()
    if not text.startswith("["):  # a call on each line
        text = "[" + text.replace(")\n", "),") + "]"
    return list(map(as_call, _parsed(text, "python-call-list") or ()))


TAGGED = Syntax(r"<tool_call>(.*?)(?:</tool_call>|\Z)", _tagged, problem=SHAPE)  # Qwen's, and our fallback
BARE = Syntax(r'\A\s*+\[?\s*+\{\s*+"(?:name|type)".*', lambda found, _: _json_calls(found[0]), problem=SHAPE)  # Llama's
SYNTAXES = (
    TAGGED,
    BARE,
    Syntax(r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)", _mistral),
    Syntax(r"<\|tool_call>(.*?)(?:<tool_call\|>|\Z)", _gemma),
    Syntax(  # gpt-oss names the tool before or after the channel
        r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[\w.-]++).{0,200}?<\|message\|>(?P<arguments>.*)",
        _named_json,
        noise=r"<\|start\|>assistant|<\|channel\|>.{0,40}?<\|message\|>",
    ),
    Syntax(r"<function_calls>(.*?)(?:</function_calls>|\Z)", _python),  # OLMo 3
    Syntax(r"<\|tool_call_start\|>(.*?)(?:<\|tool_call_end\|>|\Z)", _python),  # LFM2
    Syntax(r"<tool_call>([\w.-]+)\s*(|<arg_key>.*?)(?:(?P<closed></tool_call>)|\Z)", _glm),
    Syntax(  # DeepSeek V4 and Muse
        r'<[^<>/]*invoke name="([^"]+)">(.*?)(?:(?P<closed></[^<>]*invoke>)|\Z)',
        _invoked,
        noise=r"</?[^<>]*calls>|<\|start\|>assistant| ?to=[\w.-]+<\|message\|>",
    ),
    Syntax(  # Inkling
        r"(?<![\w.-])[\w.-]*+<\|content_invoke_tool_json\|>(.*?)(?:<\|end_message\|>|\Z)",
        lambda found, _: _json_calls(found[1]),
    ),
)
# The tokens on which a model waits for its results, where that is not the end of its turn.
CALL_ENDS = ("<|call|>", "<|tool_response>", "<|observation|>")


def learnt_syntax(written: str, call: Call) -> Syntax | None:
    """Infers a syntax from the text that a template has `written` for one `call`.

    Returns None unless that is a marker, the tool's name, and then the arguments as JSON.
    """
    before, _, rest = written.partition(call.name)
    between, arguments, after = rest.partition(json.dumps(call.arguments))
    if not arguments or not before.strip():
        return None
    start = re.escape(before.lstrip())
    whole = rf"(?P<arguments>\{{.*?\}}){re.escape(after.rstrip())}(?=[\s,;]*(?:{start}|\Z))"
    return Syntax(rf"{start}(?P<name>[\w.-]+){re.escape(between)}(?:{whole}|\{{.*)", _named_json)
