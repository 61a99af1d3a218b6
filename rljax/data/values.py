"""Reads one cell as text, a chat, a number, a label or a list.

Each reader takes the value and the column's name, and raises a ValueError that names the column if the value is bad.
"""

import decimal
import json
import math
import re
import sys
from typing import Any

from rljax import images
from rljax.chat import json_values
from rljax.chat.calls import TAGGED, TAGS
from rljax.chat.messages import Message, reasoning_of, with_read_calls, with_tagged_calls
from rljax.chat.reasoning import THINK
from rljax.chat.replies import ReplyText, read_text
from rljax.data._tables import NOT_A_LIST, parse_list
from rljax.data.json_rows import MOST_CHARACTERS, TOO_LONG

Text = str | list[Message]  # plain text, or a chat

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= dict.fromkeys(("function", "function_response", "function-response", "environment"), "tool")
_CALLING_ROLES = ("function_call", "function-call")  # ShareGPT's, whose text is the JSON of a call or of several
_KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_LABELS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def text(value: object, name: str, may_be_empty: bool = False) -> Text:
    """Reads plain text or a chat. A number becomes its text, and a lone message a chat of one."""
    if not isinstance(value, str):
        if isinstance(value, list | dict) and value:
            return messages(value if isinstance(value, list) else [value], name)
        is_number = isinstance(value, int | float | decimal.Decimal) and not isinstance(value, bool)
        if is_number and value == value:  # NaN is not equal to itself
            return str(value)
    if not isinstance(value, str) or not (may_be_empty or value.strip()):
        raise ValueError(f"{name!r} must be text or messages, not {brief(value)}")
    if len(value) > MOST_CHARACTERS:
        raise ValueError(f"{name!r} {TOO_LONG}")
    if not value.isascii():
        value.encode()  # raises for half of a surrogate pair, which JSON can hold and no tokenizer takes
    return value


def messages(value: object, name: str) -> list[Message]:
    """Reads a chat, in OpenAI's or ShareGPT's form, into messages as chat templates take them."""
    result = []
    for message in sequence(value, name):
        if is_standard(message):
            content = text(message["content"], name, may_be_empty=True)
            result.append({"role": sys.intern(message["role"]), "content": content})
            continue
        if not isinstance(message, dict) or not {"role", "from"} & set(message):
            raise ValueError(f"the messages of {name!r} must each have a 'role' and a 'content', not {brief(message)}")
        read = _message(message, name)
        if len(read) > 2:  # its role and its content have been checked
            json_values.check(read, f"a message of {name!r}")
        result.append(read)
    return result


def role_of(message: Message) -> str:
    """Returns a message's role under its standard name."""
    role = str(message.get("role") or message.get("from") or "").strip().lower()
    return _ROLES.get(role, role)


def _message(given: Message, name: str) -> Message:
    """Reads a message that has other keys or another role than the standard ones, or content that is not text."""
    rest = {key: value for key, value in given.items() if value is not None}
    role = role_of(rest)
    if not rest.pop("role", None):
        rest.pop("from", None)
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    if role in _CALLING_ROLES:
        return _calling_message(content) | rest
    if role not in _KNOWN_ROLES:
        raise ValueError(f"{name!r} has the role {role!r}, which is none of {', '.join(sorted(_KNOWN_ROLES))}")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    elif role == "tool" and isinstance(content, dict | list | bool) and not has_images(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif content is None and ("tool_calls" in rest or "function_call" in rest):
        content = ""
    if not isinstance(content, str | int | float):
        raise ValueError(f"a message of {name!r} must have a text 'content', not {brief(content)}")
    return {"role": role, "content": text(content, name, may_be_empty=True)} | rest


def _calling_message(value: Any) -> Message:
    """Converts the content of ShareGPT's `function_call` turn into an assistant's message with tool calls."""
    reasoning = None
    if isinstance(value, str):
        reasoning, value = THINK.split(value)
        if value.lstrip().startswith(TAGS[0]):
            calls, _ = TAGGED(value, ())
            value = [call if isinstance(call, str) else call.entry() for call in calls]
    message = with_read_calls({"role": "assistant", "content": "", "tool_calls": value})
    if "tool_calls" not in message:
        raise ValueError("a function_call makes no call")
    return message | {"reasoning_content": reasoning} if reasoning else message


def has_images(content: Any) -> bool:
    """Whether a tool's result has image parts, which must not be turned into JSON text."""
    return isinstance(content, list) and any(
        "image" in str(part.get("type")) if isinstance(part, dict) else images.is_pixels(part) for part in content
    )


def is_standard(message: object) -> bool:
    """Whether a message has just a known role and a text. A large set has millions, so these take a quick path."""
    if type(message) is not dict or len(message) != 2:
        return False
    role = message.get("role")
    return type(role) is str and role in _KNOWN_ROLES and type(message.get("content")) is str


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and "text" in str(part.get("type") or "text")


def sequence(value: object, name: str) -> list[Any]:
    """Reads a list that is not empty. It may be written as text, as in a CSV file."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        written = value
        value = parse_list(written)
        if value is None:
            raise ValueError(f"{name!r}, {brief(written)}, {NOT_A_LIST}")
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"{name!r} must be a list that is not empty, not {brief(value)}")
    return list(value)


def number(value: Any, name: str) -> float:
    """Reads a finite number. Text may have a decimal comma, except where that could mark thousands, as in 1,234."""
    if isinstance(value, str) and re.fullmatch(r"\s*-?(0,\d+|\d+,(\d\d?|\d{4,}))\s*", value):
        value = value.replace(",", ".")
    try:
        result = float(value)
    except (ValueError, TypeError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{name!r} must be a number, such as 1234.5, not {brief(value)}")
    return result


def label(value: object, name: str) -> bool:
    """Reads true or false, 1 or 0, or yes or no."""
    word = str(value).strip().lower()
    if word not in _LABELS:
        raise ValueError(f"{name!r} must be true or false, 1 or 0, or yes or no, not {brief(value)}")
    return _LABELS[word]


def up_to_first_wrong(value: object, count: int) -> list[bool | None]:
    """Labels `count` steps from ProcessBench's `label`: the index of the first wrong step, or -1 if all are right.

    The steps after the first wrong one get None.
    """
    if isinstance(value, bool) or number(value, "label") not in range(-1, count):
        raise ValueError(
            f"beside steps, 'label' must be the place of the first wrong one, from 0 to {count - 1}, or -1 for none, "
            f"not {brief(value)}. An outcome belongs in 'final_answer_correct'"
        )
    first_wrong = int(number(value, "label"))
    if first_wrong == -1:
        return [True] * count
    labels: list[bool | None] = [None] * count
    labels[:first_wrong] = [True] * first_wrong
    labels[first_wrong] = False
    return labels


def brief(value: object) -> str:
    """Returns the value's repr, shortened for an error message."""
    shown = images.readable(repr(value)).replace("\ufffc", "")  # it is also around a place for an image
    return shown if len(shown) <= 60 else f"{shown[:60]}..."


def as_chat(value: Text, role: str) -> list[Message]:
    """Turns plain text into one message of `role`, and leaves a chat as it is. An empty prompt is no message."""
    if isinstance(value, list):
        return value
    if role == "user" and not value:
        return []
    return [{"role": role, "content": value}]


def last_text(value: Text) -> str:
    """Returns plain text as it is, and of a chat the content of the last message."""
    return value if isinstance(value, str) else value[-1]["content"]


def last_reply(value: Text) -> str:
    """As `last_text`, but with the message's tool calls written after its content, in <tool_call> tags.

    Reasoning that was beside the content stays out of the text, but `read_text` finds it in the result.
    """
    if isinstance(value, str):
        return value
    reply = with_tagged_calls(value[-1])
    reasoning = reasoning_of(value[-1])
    if not reasoning or read_text(reply).reasoning:
        return reply
    with_reasoning = THINK.around(reasoning.strip()) + read_text(reply).answer
    return ReplyText.of(reply, read_text(with_reasoning))


def with_system(prompt: Text, system: str) -> Text:
    """Puts `system` before plain text, or in place of a chat's own system message."""
    if isinstance(prompt, str):
        return f"{system}\n\n{prompt}"
    return with_system_message(prompt, system)


def with_system_message(chat: list[Message], content: Text) -> list[Message]:
    """Starts the chat with a system message, in place of any that it has."""
    if chat and chat[0]["role"] == "system":
        chat = chat[1:]
    return [{"role": "system", "content": content}, *chat]
