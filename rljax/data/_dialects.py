"""Messages as Anthropic's API, Hermes and OLMo's data sets hold them, put into OpenAI's form. Raises ValueError."""

import re
from typing import Any

from rljax.chat.calls import RESULT_TAGS, python_calls
from rljax.chat.messages import REASONING_FIELDS, Message
from rljax.data.values import role_of

_BESIDE_TEXT = ("role", "from", "name", "id", "weight", *REASONING_FIELDS)
_RESULT = re.compile("(.*?)".join(RESULT_TAGS), re.DOTALL)
_THOUGHTS = ("thinking", "reasoning", "reasoning_text")


def may_need_translating(message: Any) -> bool:
    if type(message) is not dict:
        return False
    content = message.get("content", message.get("value"))
    if not content or type(content) is not str or "function_calls" in message:
        return True
    return content.lstrip().startswith(RESULT_TAGS[0])


def translated(message: Any) -> list[Any]:
    """A message that holds several results becomes several."""
    if not may_need_translating(message):
        return [message]
    role = role_of(message)
    key = "content" if "content" in message else "value"
    content = message.get(key)
    if role == "tool":
        return [message | {key: result} for result in _results(content)] if isinstance(content, str) else [message]
    if key == "content" and isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return _from_blocks(message)
    if role != "assistant":
        return [message]
    if calls := message.get("function_calls"):
        entries = [call.entry() for call in python_calls(calls)] if isinstance(calls, str) else calls
        return [message | {"function_calls": None, "tool_calls": entries}]
    if not content and not any(map(message.get, ("tool_calls", "function_call"))):
        _refuse_unread(message)
    return [message]


def _refuse_unread(empty: Message) -> None:
    """Only its stop token would be trained on."""
    for key, value in empty.items():
        if value and isinstance(value, str | list | dict) and key not in _BESIDE_TEXT:
            raise ValueError(
                f"a reply is empty but for {key!r}. Its text belongs in 'content', and calls in 'tool_calls'"
            )


def _results(text: str) -> list[str]:
    """Without their tags, which the chat template writes."""
    if not text.lstrip().startswith(RESULT_TAGS[0]) or _RESULT.sub("", text).strip():
        return [text]
    return [result.strip() for result in _RESULT.findall(text)]


def _from_blocks(message: Message) -> list[Message]:
    results: list[Message] = []
    thoughts: list[str] = []
    calls: list[Any] = []
    others: list[Any] = []
    for block in message["content"]:
        kind = block.get("type")
        thought = block.get("thinking") or block.get("text")
        if kind == "tool_result":
            answered = block.get("tool_use_id")
            results.append({"role": "tool", "content": block.get("content") or "", "tool_call_id": answered})
        elif kind == "tool_use":
            calls.append(block)
        elif kind in _THOUGHTS and isinstance(thought, str):
            thoughts.append(thought)
        else:
            others.append(block)
    message = message | {"content": others}
    if thoughts:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return results if results and not others else [*results, message]
