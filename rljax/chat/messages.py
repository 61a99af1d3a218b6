"""The standard form of a conversation, which the rest of this package takes."""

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
    """Returns a chat in the standard form. Raises ValueError.

    In that form reasoning is in `reasoning_content`, the arguments of calls are dicts, and tool results come in the
    order of their calls. Every assistant's message keeps its index. Calls get new ids of nine characters: Mistral's
    templates demand those, and a written chat then equals one that was played.
    """
    result: list[Message] = []
    waiting: list[tuple[Any, Message]] = []  # the last reply's calls that have no result yet, each with its given id
    first_result = 0  # the index after the last reply
    call_count = 0
    for given in chat:
        message = {key: value for key, value in given.items() if value is not None}
        message["role"] = _ROLES.get(message["role"], message["role"])
        message.setdefault("content", "")
        result.append(message)
        if message["role"] == "assistant":
            _gather_reasoning(message)
            waiting = []
            first_result = len(result)
            for given_id, call in _take_calls(message):
                entry = {"id": f"call{call_count:05d}"} | call.entry()
                message.setdefault("tool_calls", []).append(entry)
                waiting.append((given_id, entry))
                call_count += 1
        elif message["role"] == "tool" and waiting:
            _, entry = waiting.pop(_index_of_call(message, waiting))
            message |= {"tool_call_id": entry["id"], "name": entry["function"]["name"]}
            since_reply = result[first_result:]
            if all(later["role"] == "tool" for later in since_reply):
                result[first_result:] = sorted(since_reply, key=lambda later: later["tool_call_id"])
    return result


def _index_of_call(result: Message, waiting: Sequence[tuple[Any, Message]]) -> int:
    """Finds the waiting call that a result answers: by its id, or else by the tool's name, or else the first."""
    ids = [given_id for given_id, _ in waiting]
    names = [entry["function"]["name"] for _, entry in waiting]
    if "tool_call_id" in result and result["tool_call_id"] in ids:
        return ids.index(result["tool_call_id"])
    return names.index(result["name"]) if result.get("name") in names else 0


def calls_of(message: Mapping[str, Any]) -> list[Call]:
    """Returns a message's tool calls. Raises ValueError."""
    return [call for _, call in _take_calls(dict(message))]


def with_read_calls(message: Message) -> Message:
    """Returns the message with its calls in OpenAI's form, but with dicts for arguments. Raises ValueError."""
    message = dict(message)
    entries = []
    for given_id, call in _take_calls(message):
        entries.append({"id": given_id} | call.entry() if given_id else call.entry())
    if entries:
        message["tool_calls"] = entries
    return message


def with_tagged_calls(message: Mapping[str, Any]) -> str:
    """Returns a message's content, followed by its calls in <tool_call> tags."""
    message = dict(message)
    calls = "".join(call.tagged() for _, call in _take_calls(message))
    return (message.get("content") or "") + calls


def without_stray_arguments(message: Message, tools: Sequence[Tool]) -> Message:
    """Removes the null arguments that Parquet and Arrow add to a call, one for each argument of any other call.

    A null is kept where the tool's schema allows one.
    """
    entries = []
    for entry in message["tool_calls"]:
        function = (entry.get("function") or entry) if isinstance(entry, dict) else None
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
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    kept = {key: member for key, member in value.items() if member is not None or admits(properties.get(key), "null")}
    return {key: _without_stray_nulls(member, properties.get(key)) for key, member in kept.items()}


def reasoning_of(message: Mapping[str, Any]) -> str:
    """Returns the reasoning that a message has beside its content, under any of the usual keys; or ""."""
    for field in REASONING_FIELDS:
        reasoning = message.get(field)
        if isinstance(reasoning, str) and reasoning.strip():
            return reasoning
    return ""


def _gather_reasoning(message: Message) -> None:
    """Moves a message's reasoning to `reasoning_content`, in place. Any in its content must agree with it."""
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
    """Removes a message's calls in place, and returns each with the id that it was given, or None."""
    listed = message.pop("tool_calls", None)
    entries = message.pop("function_call", None) or listed or []  # `function_call` is OpenAI's older form
    try:
        if isinstance(entries, str):
            entries = json.loads(entries) or []
        entries = entries if isinstance(entries, list | tuple) else [entries]
        calls = list(map(as_call, entries))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a tool call cannot be read: {error}") from error
    if calls and isinstance(message.get("content"), str):
        in_content, rest = TAGGED(message["content"], ())
        if [getattr(call, "name", None) for call in in_content] == [call.name for call in calls]:
            message["content"] = rest  # the content repeats the calls, as the completion that a reward gets does
    ids = [entry.get("id") if isinstance(entry, dict) else None for entry in entries]
    return zip(ids, calls, strict=True)
