"""The tools that a conversation offers, from the forms in which files and programs hold them."""

import ast
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rljax.chat.calls import Tool, admits

_INSTRUCTION = 'To use a tool, reply <tool_call>{"name": ..., "arguments": {...}}</tool_call>. Tools:\n'
_SHAPE = "'tools' must be a list of JSON schemas, each with a 'name'"
# These would change how a template is applied, and not what it is told.
_NOT_ARGUMENTS = frozenset({
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "conversations", "messages",
    "return_assistant_tokens_mask", "return_dict", "return_tensors", "sanitize_control_tokens", "tokenize",
})  # fmt: skip


def read_tools(value: Any) -> list[Tool]:
    """In OpenAI's form. Raises ValueError."""
    value = _from_json(value, "tools")
    if value is None:
        return []
    if isinstance(value, Mapping):
        value = [value]
    if not isinstance(value, list | tuple):
        raise ValueError(_SHAPE)
    return [_tool(_from_json(tool, "tools")) for tool in value]


def read_template_args(value: Any) -> dict[str, Any]:
    """A row's `chat_template_kwargs`. Raises ValueError."""
    value = _from_json(value, "chat_template_kwargs") or {}
    if not isinstance(value, Mapping):
        raise ValueError("'chat_template_kwargs' must be an object, such as {\"enable_thinking\": false}")
    if refused := sorted(_NOT_ARGUMENTS.intersection(value)):
        raise ValueError(f"'chat_template_kwargs' may not set {refused[0]!r}")
    return {key: x for key, x in value.items() if x is not None}


def described(tools: Sequence[Tool]) -> str:
    """For the system message, where the template has no form for tools."""
    return _INSTRUCTION + "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)


def are_listed(chat: Any, tools: Sequence[Tool]) -> bool:
    """Whether the chat's own system message has their schemas, as in Hermes's rows."""
    first = chat[0] if chat and isinstance(chat, list) else {}
    if first.get("role") != "system" or "<tools>" not in first["content"]:
        return False
    return all(tool["function"]["name"] in first["content"] for tool in tools)


def completed(tools: Sequence[Tool]) -> list[Tool]:
    """With the optional fields that some templates cannot do without."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [tool | {"function": empty | tool["function"]} for tool in tools]


def _from_json(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except ValueError as error:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(value.strip())  # as pandas writes it into a CSV file
        raise ValueError(f"{name!r} is text, but not JSON: {error}") from error


def _tool(value: Any) -> Tool:
    if callable(value):
        from transformers.utils import get_json_schema

        return get_json_schema(value)
    if not isinstance(value, Mapping):
        raise ValueError(_SHAPE)
    function = _without_nulls(value.get("function") or {key: x for key, x in value.items() if key != "type"})
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(_SHAPE)
    if "input_schema" in function:  # Anthropic's name
        function["parameters"] = function.pop("input_schema")
    if "parameters" in function:
        function["parameters"] = _from_json(function["parameters"], "parameters") or {}
        if not isinstance(function["parameters"], dict):
            raise ValueError(f"the parameters of the tool {function['name']!r} must be a JSON schema")
        function["parameters"] = _as_schema(function["parameters"])
    return {"type": "function", "function": function}


def _as_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """Some sets, such as xLAM, give only the properties."""
    if not parameters or "properties" in parameters or not all(isinstance(x, dict) for x in parameters.values()):
        return parameters
    return {"type": "object", "properties": parameters}


def _without_nulls(value: Any) -> Any:
    """A table gives each schema the fields of all the others, as nulls. Only a default can really be one."""
    if isinstance(value, list | tuple):
        return list(map(_without_nulls, value))
    if not isinstance(value, Mapping):
        return value
    kept = {key: x for key, x in value.items() if x is not None or (key == "default" and admits(dict(value), "null"))}
    return {key: _without_nulls(x) for key, x in kept.items()}
