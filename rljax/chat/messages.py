"""The one form of a conversation that the rest of this package takes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rljax.chat.calls import TAGGED, Call, Tool, admits, as_call, properties_of
from rljax.chat.reasoning import THINK

Message = dict[str, Any]
Prompt = str | list[Message]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {"developer": "system", "ipython": "tool", "function": "tool"}


def standard(chat: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Reasoning is in `reasoning_content`, arguments are objects, and results follow in the order of their calls.

    Calls get new ids of nine characters. Mistral's templates demand those, and a written chat then equals a played one.
    Every assistant's message keeps its place. Raises ValueError.
    """
    result: list[Message] = []
    waiting: list[tuple[Any, Message]] = []  # the last reply's calls that have no result, each with its given id
    first_result = 0
    count = 0
    for given in chat:
        message = {key: x for key, x in given.items() if x is not None}
        message["role"] = _ROLES.get(message["role"], message["role"])
        message.setdefault("content", "")
        result.append(message)
        if message["role"] == "assistant":
            _gather_reasoning(message)
            waiting = []
            first_result = len(result)
            for given_id, call in _take_calls(message):
                entry = {"id": f"call{count:05d}"} | call.entry()
                message.setdefault("tool_calls", []).append(entry)
                waiting.append((given_id, entry))
                count += 1
        elif message["role"] == "tool" and waiting:
            _, entry = waiting.pop(_answered(message, waiting))
            message |= {"tool_call_id": entry["id"], "name": entry["function"]["name"]}
            if all(x["role"] == "tool" for x in result[first_result:]):
                result[first_result:] = sorted(result[first_result:], key=lambda x: x["tool_call_id"])
    return result


def _answered(result: Message, waiting: Sequence[tuple[Any, Message]]) -> int:
    """The place of a result's call: by its id, or else by the tool's name, or else the first."""
    ids = [given_id for given_id, _ in waiting]
    names = [entry["function"]["name"] for _, entry in waiting]
    if "tool_call_id" in result and result["tool_call_id"] in ids:
        return ids.index(result["tool_call_id"])
    return names.index(result["name"]) if result.get("name") in names else 0


def calls_of(message: Mapping[str, Any]) -> list[Call]:
    return [call for _, call in _take_calls(dict(message))]


def with_read_calls(message: Message) -> Message:
    """With its calls in OpenAI's form, but with objects for arguments. Raises ValueError."""
    message = dict(message)
    entries = [({"id": given} if given else {}) | call.entry() for given, call in _take_calls(message)]
    return message | {"tool_calls": entries} if entries else message


def with_tagged_calls(message: Mapping[str, Any]) -> str:
    """Its content, and then its calls in the form for templates that have none."""
    message = dict(message)
    calls = "".join(call.tagged() for _, call in _take_calls(message))
    return (message.get("content") or "") + calls


def without_stray_arguments(message: Message, tools: Sequence[Tool]) -> Message:
    """A table gives each call the arguments of all the others, as nulls."""
    entries = []
    for entry in message["tool_calls"]:
        function = entry.get("function") or entry if isinstance(entry, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), dict):
            schema = {"properties": properties_of(function.get("name", ""), tools)}
            arguments = _without_stray_nulls(function["arguments"], schema)
            entry = entry | {"function": function | {"arguments": arguments}}
        entries.append(entry)
    return message | {"tool_calls": entries}


def _without_stray_nulls(value: Any, schema: Any) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_without_stray_nulls(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    own = schema.get("properties") or {}
    kept = {key: x for key, x in value.items() if x is not None or admits(own.get(key), "null")}
    return {key: _without_stray_nulls(x, own.get(key)) for key, x in kept.items()}


def reasoning_of(message: Mapping[str, Any]) -> str:
    """That which is beside its content, under any of the usual names."""
    given = map(message.get, REASONING_FIELDS)
    return next((x for x in given if isinstance(x, str) and x.strip()), "")


def _gather_reasoning(message: Message) -> None:
    reasoning = reasoning_of(message)
    for field in REASONING_FIELDS:
        message.pop(field, None)
    if not reasoning:
        return
    message["reasoning_content"] = reasoning
    inline, answer = THINK.split(message["content"], may_be_begun=False)
    if inline == "":
        message["content"] = answer
    elif inline and inline not in reasoning and reasoning.strip() not in inline:
        raise ValueError("a reply has one reasoning in its content, and another beside it")


def _take_calls(message: Message) -> Iterator[tuple[Any, Call]]:
    """Removes a message's calls, and gives each with its id."""
    listed = message.pop("tool_calls", None)
    entries = message.pop("function_call", None) or listed or []  # the first is OpenAI's older form
    try:
        if isinstance(entries, str):
            entries = json.loads(entries) or []
        entries = entries if isinstance(entries, list | tuple) else [entries]
        calls = list(map(as_call, entries))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a tool call cannot be read: {error}") from error
    if calls and isinstance(message.get("content"), str):
        spelt, rest = TAGGED(message["content"], ())
        if [getattr(call, "name", None) for call in spelt] == [call.name for call in calls]:
            message["content"] = rest  # it has them twice, as a reward's completion does
    ids = [entry.get("id") if isinstance(entry, dict) else None for entry in entries]
    return zip(ids, calls, strict=True)
