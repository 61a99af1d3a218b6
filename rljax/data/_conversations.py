"""Reads a row's tools, its chat template arguments, and the tool calls in its chats. Bad ones raise ValueError."""

from typing import Any

from rljax.chat import messages
from rljax.chat.calls import Tool
from rljax.chat.tools import read_template_args, read_tools
from rljax.data._dialects import may_need_translating, translated
from rljax.data._tables import parse_list
from rljax.data.fields import columns_of
from rljax.data.json_rows import Row

_CHAT_FIELDS = ("prompt", "messages", "completion", "chosen", "rejected")
_SETTING_COLUMNS = frozenset({"tools", "functions", "chat_template_kwargs"})


def with_standard_calls(row: Row, kind: str, for_environment: bool) -> Row:
    """Returns the row with its tools and tool calls in OpenAI's form.

    Reward functions and environments get their columns as they were given. So the `tools` and `chat_template_kwargs`
    of a prompt are checked but not rewritten, and those of an environment's task are left alone.
    """
    tools: list[Tool] = []
    columns = columns_of(tuple(row))
    if "messages" in columns and not for_environment:
        row = _with_parsed_chat(row, columns["messages"])
        row = _with_tools_of_first_message(row, columns["messages"])
    if not _SETTING_COLUMNS.isdisjoint(row) and not for_environment:
        row, tools = _with_settings(row, keeps_columns=kind == "prompts")
    for field in _CHAT_FIELDS:
        chat = row[columns[field]] if field in columns else None
        if type(chat) is not list:
            continue
        if any(map(may_need_translating, chat)):
            chat = [message for given in chat for message in translated(given)]
            row = row | {columns[field]: chat}
        if any(map(_may_call, chat)):
            row = row | {columns[field]: _with_read_calls(chat, tools)}
    return row


def _with_parsed_chat(row: Row, column: str) -> Row:
    """Parses a chat that is stored as JSON text, as some data sets store it."""
    value = row[column]
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return row
    chat = parse_list(value)
    return row | {column: chat} if chat else row


def _with_tools_of_first_message(row: Row, column: str) -> Row:
    """Moves tools from the first message's `functions`, where OLMo's data sets keep them, to the column `tools`."""
    chat = row[column]
    if type(chat) is not list or not chat or type(chat[0]) is not dict or not chat[0].get("functions"):
        return row
    first, *later = chat
    return row | {"tools": row.get("tools") or first["functions"], column: [first | {"functions": None}, *later]}


def _with_settings(row: Row, keeps_columns: bool) -> tuple[Row, list[Tool]]:
    """Returns the row, with its tools and template arguments parsed unless it `keeps_columns`, and the tools."""
    args = read_template_args(row.get("chat_template_kwargs"))
    try:
        tools = read_tools(row.get("tools"))
    except ValueError as error:
        hint = "If the model does not need the column, set data.columns (--columns) to 'notes=tools'"
        raise ValueError(f"{error}. {hint}") from error
    row = dict(row)
    if not tools:
        tools = _tools_or_nothing(row.get("functions"))  # OpenAI's older name
        if tools:
            row["tools"] = tools
    if not keeps_columns:
        parsed = {"tools": tools, "chat_template_kwargs": args}
        row |= {name: value for name, value in parsed.items() if name in row}
    return row, tools


def _tools_or_nothing(value: Any) -> list[Tool]:
    """Reads a column as tool schemas. Returns none if it holds something else, such as code."""
    try:
        tools = read_tools(value)
    except ValueError:
        return []
    return tools if any("parameters" in tool["function"] for tool in tools) else []


def _may_call(message: Any) -> bool:
    return type(message) is dict and ("tool_calls" in message or "function_call" in message)


def _with_read_calls(chat: list[Any], tools: list[Tool]) -> list[Any]:
    # In Parquet and Arrow all messages have the same keys, so even the user's have `tool_calls`, as a null.
    from_table = any(
        _may_call(message) and message.get("role") != "assistant" and "tool_calls" in message for message in chat
    )
    result = []
    for message in chat:
        if _may_call(message):
            if from_table and isinstance(message.get("tool_calls"), list):
                message = messages.without_stray_arguments(message, tools)
            message = messages.with_read_calls(message)
        result.append(message)
    return result
