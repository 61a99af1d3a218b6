"""The tools that a conversation offers, from the forms in which files and programs hold them."""

import ast
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rljax.chat import json_values
from rljax.chat.calls import Tool, admits
from rljax.chat.messages import Prompt

# What `read_tools` takes: schemas or functions, one schema, or the JSON of schemas.
ToolsLike = Sequence[Mapping[str, Any] | Callable[..., object] | str] | Mapping[str, Any] | str | None
_INSTRUCTION = 'To use a tool, reply <tool_call>{"name": ..., "arguments": {...}}</tool_call>. Tools:\n'
_SHAPE = "'tools' must be a list of JSON schemas, each with a 'name'"
# Arguments of `apply_chat_template` itself, which a row may not pass off as arguments of the template.
_NOT_ARGUMENTS = frozenset({
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations", "messages",
    "return_assistant_tokens_mask", "return_dict", "return_tensors", "sanitize_control_tokens", "tokenize",
})  # fmt: skip


def read_tools(value: ToolsLike) -> list[Tool]:
    """Returns the tools as JSON schemas in OpenAI's form. Raises ValueError."""
    value = _from_json(value, "tools")
    if value is None:
        return []
    if isinstance(value, Mapping):
        value = [value]
    if not isinstance(value, list | tuple):
        raise ValueError(_SHAPE)
    return [_tool(_from_json(tool, "tools")) for tool in value]


def read_template_args(value: object) -> dict[str, Any]:
    """Reads a row's `chat_template_kwargs`, which may be JSON text, and drops its nulls. Raises ValueError."""
    args = _from_json(value, "chat_template_kwargs") or {}
    if not isinstance(args, Mapping):
        raise ValueError("'chat_template_kwargs' must be an object, such as {\"enable_thinking\": false}")
    refused = _NOT_ARGUMENTS.intersection(args)
    if refused:
        raise ValueError(f"'chat_template_kwargs' may not set {min(refused)!r}")
    return {name: arg for name, arg in args.items() if arg is not None}


def described(tools: Sequence[Tool]) -> str:
    """Describes the tools for the system message, where the template has no form for them."""
    return _INSTRUCTION + "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)


def are_listed(chat: Prompt | None, tools: Sequence[Tool]) -> bool:
    """Whether the chat's own system message already has the tools' schemas, as in Hermes's rows."""
    first = chat[0] if chat and isinstance(chat, list) else {}
    if first.get("role") != "system" or "<tools>" not in first["content"]:
        return False
    return all(tool["function"]["name"] in first["content"] for tool in tools)


def completed(tools: Sequence[Tool]) -> list[Tool]:
    """Adds to each tool the optional fields that some templates cannot do without."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": empty | tool["function"]} for tool in tools]


def _from_json(value: Any, name: str) -> Any:
    """Parses a value that is JSON text, and returns any other as it is."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value.strip() or "null")
    except (ValueError, RecursionError) as error:
        try:
            parsed = ast.literal_eval(value.strip())  # as pandas writes it into a CSV file
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise ValueError(f"{name!r} is text, but not JSON: {error}") from error
    json_values.check(parsed, repr(name))
    return parsed


def _tool(value: Any) -> Tool:
    if callable(value):
        from transformers.utils import get_json_schema

        return get_json_schema(value)
    if not isinstance(value, Mapping):
        raise ValueError(_SHAPE)
    function = _without_nulls(value.get("function") or {key: item for key, item in value.items() if key != "type"})
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(_SHAPE)
    if "input_schema" in function:  # Anthropic's name
        function["parameters"] = function.pop("input_schema")
    if "parameters" in function:
        function["parameters"] = _from_json(function["parameters"], "parameters") or {}
        if not isinstance(function["parameters"], dict):
            raise ValueError(f"the parameters of the tool {function['name']!r} must be a JSON schema")
        function["parameters"] = _as_schema(function["parameters"])
        if not isinstance(function["parameters"].get("properties") or {}, dict):
            raise ValueError(f"the 'properties' of the tool {function['name']!r} must be an object")
    json_values.check(function, "a tool")
    return {"type": "function", "function": function}


def _as_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """Wraps bare properties, which some data sets such as xLAM give, in the schema of an object."""
    are_bare = "properties" not in parameters and all(isinstance(value, dict) for value in parameters.values())
    if parameters and are_bare:
        return {"type": "object", "properties": parameters}
    return parameters


def _without_nulls(value: Any) -> Any:
    """Removes the nulls that Parquet and Arrow add to a schema, one for each field of any other schema.

    Only a `default` can really be null.
    """
    if isinstance(value, list | tuple):
        return list(map(_without_nulls, value))
    if not isinstance(value, Mapping):
        return value
    result = {}
    for key, item in value.items():
        if item is not None or (key == "default" and admits(dict(value), "null")):
            result[key] = _without_nulls(item)
    return result
