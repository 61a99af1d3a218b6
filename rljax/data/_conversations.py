"""A row's tools, its arguments for the chat template, and the calls in its chats. A bad one raises ValueError."""

from typing import Any

from rljax.chat import messages
from rljax.chat.calls import Tool
from rljax.chat.tools import read_template_args, read_tools
from rljax.data._dialects import may_need_translating, translated
from rljax.data._tables import listed
from rljax.data.fields import columns_of
from rljax.data.json_rows import Row

_CHATS = ("prompt", "messages", "completion", "chosen", "rejected")
_SETTINGS = frozenset({"tools", "functions", "chat_template_kwargs"})


def with_standard_calls(row: Row, kind: str, for_environment: bool) -> Row:
    """Reward functions and environments get their columns as they were given, so a task's are only checked."""
    tools: list[Tool] = []
    found = columns_of(tuple(row))
    if "messages" in found and not for_environment:
        row = _with_tools_of_message(_with_list(row, found["messages"]), found["messages"])
    if not _SETTINGS.isdisjoint(row) and not for_environment:
        row, tools = _with_settings(row, keeps_columns=kind == "prompts")
    for field in _CHATS:
        chat = row[found[field]] if field in found else None
        if type(chat) is list and any(map(may_need_translating, chat)):
            chat = [message for given in chat for message in translated(given)]
            row = row | {found[field]: chat}
        if type(chat) is list and any(map(_may_call, chat)):
            row = row | {found[field]: _with_read_calls(chat, tools)}
    return row


def _with_list(row: Row, column: str) -> Row:
    """Some sets hold a chat as its JSON text."""
    chat = listed(row[column]) if isinstance(row[column], str) and row[column].lstrip().startswith("[") else None
    return row | {column: chat} if chat else row


def _with_tools_of_message(row: Row, column: str) -> Row:
    """OLMo's sets have them in the first message."""
    chat = row[column]
    if type(chat) is not list or not chat or type(chat[0]) is not dict or not chat[0].get("functions"):
        return row
    return row | {"tools": row.get("tools") or chat[0]["functions"], column: [chat[0] | {"functions": None}, *chat[1:]]}


def _with_settings(row: Row, keeps_columns: bool) -> tuple[Row, list[Tool]]:
    args = read_template_args(row.get("chat_template_kwargs"))
    try:
        tools = read_tools(row.get("tools"))
    except ValueError as error:
        hint = "If the model does not need the column, set data.columns (--columns) to 'notes=tools'"
        raise ValueError(f"{error}. {hint}") from error
    row = dict(row)
    if not tools and (functions := _schemas(row.get("functions"))):  # OpenAI's older name
        row["tools"] = tools = functions
    if not keeps_columns:
        read = {"tools": tools, "chat_template_kwargs": args}
        row |= {name: value for name, value in read.items() if name in row}
    return row, tools


def _schemas(value: Any) -> list[Tool]:
    """Empty, if the column holds something else, such as code."""
    try:
        tools = read_tools(value)
    except ValueError:
        return []
    return tools if any("parameters" in tool["function"] for tool in tools) else []


def _may_call(message: Any) -> bool:
    return type(message) is dict and ("tool_calls" in message or "function_call" in message)


def _with_read_calls(chat: list[Any], tools: list[Tool]) -> list[Any]:
    # In a table all messages have the same keys, so the user's have a null there.
    from_table = any(_may_call(x) and x.get("role") != "assistant" and "tool_calls" in x for x in chat)
    result = []
    for message in chat:
        if _may_call(message):
            if from_table and isinstance(message.get("tool_calls"), list):
                message = messages.without_stray_arguments(message, tools)
            message = messages.with_read_calls(message)
        result.append(message)
    return result
