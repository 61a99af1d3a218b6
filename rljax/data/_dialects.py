"""Translates messages from the forms of Anthropic's API, Hermes and OLMo into OpenAI's. Bad ones raise ValueError."""

import re
from typing import Any

from rljax.chat.calls import RESULT_TAGS, python_calls
from rljax.chat.messages import REASONING_FIELDS, Message
from rljax.data.values import role_of

_METADATA_KEYS = ("role", "from", "name", "id", "weight", *REASONING_FIELDS)
_RESULT = re.compile("(.*?)".join(RESULT_TAGS), re.DOTALL)
_REASONING_BLOCKS = ("thinking", "reasoning", "reasoning_text")


def may_need_translating(message: object) -> bool:
    """A quick test that is false for a message of ordinary text, as nearly all are."""
    if type(message) is not dict:
        return False
    content = message.get("content", message.get("value"))
    if not content or type(content) is not str or "function_calls" in message:
        return True
    return content.lstrip().startswith(RESULT_TAGS[0])


def translated(message: Any) -> list[Any]:
    """Returns the message in OpenAI's form, as a list: one that holds several tool results becomes several."""
    if not may_need_translating(message):
        return [message]
    role = role_of(message)
    key = "content" if "content" in message else "value"
    content = message.get(key)
    if role == "tool":
        if not isinstance(content, str):
            return [message]
        return [message | {key: result} for result in _untagged_results(content)]
    if key == "content" and isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return _from_blocks(message)
    if role != "assistant":
        return [message]
    if calls := message.get("function_calls"):
        entries = [call.entry() for call in python_calls(calls)] if isinstance(calls, str) else calls
        return [message | {"function_calls": None, "tool_calls": entries}]
    if not (content or message.get("tool_calls") or message.get("function_call")):
        _refuse_misplaced_text(message)
    return [message]


def _refuse_misplaced_text(reply: Message) -> None:
    """Refuses an empty reply that has text under an unknown key. Only its stop token would be trained on."""
    for key, value in reply.items():
        if value and isinstance(value, str | list | dict) and key not in _METADATA_KEYS:
            raise ValueError(
                f"a reply is empty but for {key!r}. Its text belongs in 'content', and calls in 'tool_calls'"
            )


def _untagged_results(text: str) -> list[str]:
    """Splits a run of <tool_response> blocks into their contents. The chat template writes the tags again."""
    if not text.lstrip().startswith(RESULT_TAGS[0]) or _RESULT.sub("", text).strip():
        return [text]
    return [result.strip() for result in _RESULT.findall(text)]


def _from_blocks(message: Message) -> list[Message]:
    """Translates a message whose content is a list of Anthropic's blocks: text, thinking, tool calls and results."""
    results: list[Message] = []
    thoughts: list[str] = []
    calls: list[Any] = []
    other_blocks: list[Any] = []
    for block in message["content"]:
        kind = block.get("type")
        thought = block.get("thinking") or block.get("text")
        if kind == "tool_result":
            call_id = block.get("tool_use_id")
            results.append({"role": "tool", "content": block.get("content") or "", "tool_call_id": call_id})
        elif kind == "tool_use":
            calls.append(block)
        elif kind in _REASONING_BLOCKS and isinstance(thought, str):
            thoughts.append(thought)
        else:
            other_blocks.append(block)
    message = message | {"content": other_blocks}
    if thoughts:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    if results and not other_blocks:
        return results
    return [*results, message]
