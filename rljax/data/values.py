"""Reading one column's value: text, a chat, a number, a label or a list. A bad one raises ValueError."""

import decimal
import json
import math
import re
import sys
from typing import Any

from rljax.chat.calls import TAGGED, TAGS
from rljax.chat.messages import reasoning_of, with_read_calls, with_tagged_calls
from rljax.chat.reasoning import THINK
from rljax.chat.replies import ReplyText, read_text
from rljax.data._tables import NOT_A_LIST, listed
from rljax.data.json_rows import MOST_CHARACTERS, TOO_LONG

Text = Any  # a string, or a list of messages

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= dict.fromkeys(("function", "function_response", "function-response", "environment"), "tool")
_CALLING_ROLES = ("function_call", "function-call")  # ShareGPT's, whose text is the JSON of a call or of several
_KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_LABELS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def text(value: Any, name: str, may_be_empty: bool = False) -> Text:
    if not isinstance(value, str):
        if isinstance(value, list | dict) and value:
            return messages(value if isinstance(value, list) else [value], name)
        if isinstance(value, int | float | decimal.Decimal) and not isinstance(value, bool) and value == value:
            return str(value)
    if not isinstance(value, str) or not (may_be_empty or value.strip()):
        raise ValueError(f"{name!r} must be text or messages, not {brief(value)}")
    if len(value) > MOST_CHARACTERS:
        raise ValueError(f"{name!r} {TOO_LONG}")
    if not value.isascii():
        value.encode()  # JSON can hold half of a surrogate pair, which no tokenizer takes
    return value


def messages(value: Any, name: str) -> list[dict[str, Any]]:
    """Messages as chat templates take them, from those or from ShareGPT's."""
    result = []
    for message in sequence(value, name):
        if is_standard(message):
            content = text(message["content"], name, may_be_empty=True)
            result.append({"role": sys.intern(message["role"]), "content": content})
            continue
        if not isinstance(message, dict) or not {"role", "from"} & set(message):
            raise ValueError(f"the messages of {name!r} must each have a 'role' and a 'content', not {brief(message)}")
        result.append(_message(message, name))
    return result


def role_of(message: dict[str, Any]) -> str:
    role = str(message.get("role") or message.get("from") or "").lower()
    return _ROLES.get(role, role)


def _message(given: dict[str, Any], name: str) -> dict[str, Any]:
    rest = {key: x for key, x in given.items() if x is not None}
    role = role_of(rest)
    if not rest.pop("role", None):
        rest.pop("from", None)
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    if role in _CALLING_ROLES:
        return _calling(content) | rest
    if role not in _KNOWN_ROLES:
        raise ValueError(f"{name!r} has the role {role!r}, which is none of {', '.join(sorted(_KNOWN_ROLES))}")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    elif role == "tool" and isinstance(content, dict | list | bool) and not _has_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif content is None and ("tool_calls" in rest or "function_call" in rest):
        content = ""
    if not isinstance(content, str | int | float):
        raise ValueError(f"a message of {name!r} must have a text 'content', not {brief(content)}")
    return {"role": role, "content": text(content, name, may_be_empty=True)} | rest


def _calling(value: Any) -> dict[str, Any]:
    reasoning = None
    if isinstance(value, str):
        reasoning, value = THINK.split(value)
        if value.lstrip().startswith(TAGS[0]):
            value = [call if isinstance(call, str) else call.entry() for call in TAGGED(value, ())[0]]
    message = with_read_calls({"role": "assistant", "content": "", "tool_calls": value})
    if "tool_calls" not in message:
        raise ValueError("a function_call makes no call")
    return message | {"reasoning_content": reasoning} if reasoning else message


def _has_parts(content: Any) -> bool:
    """Such as pictures, which must not become text."""
    return isinstance(content, list) and any(isinstance(x, dict) and "image" in str(x.get("type")) for x in content)


def is_standard(message: Any) -> bool:
    """Whether it is a known role and a text, and no more. Those take a quick path, since a large set has millions."""
    if type(message) is not dict or len(message) != 2:
        return False
    role = message.get("role")
    return type(role) is str and role in _KNOWN_ROLES and type(message.get("content")) is str


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and "text" in (part.get("type") or "text")


def sequence(value: Any, name: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        written = value
        value = listed(written)
        if value is None:
            raise ValueError(f"{name!r}, {brief(written)}, {NOT_A_LIST}")
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"{name!r} must be a list that is not empty, not {brief(value)}")
    return list(value)


def number(value: Any, name: str) -> float:
    if isinstance(value, str) and re.fullmatch(r"\s*-?(0,\d+|\d+,(\d\d?|\d{4,}))\s*", value):  # 1,234 could be either
        value = value.replace(",", ".")
    try:
        if math.isfinite(result := float(value)):
            return result
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"{name!r} must be a number, such as 1234.5, not {brief(value)}")


def label(value: Any, name: str) -> bool:
    if (word := str(value).strip().lower()) not in _LABELS:
        raise ValueError(f"{name!r} must be true or false, 1 or 0, or yes or no, not {brief(value)}")
    return _LABELS[word]


def up_to_first_wrong(value: Any, count: int) -> list[bool | None]:
    """The labels of `count` steps, from ProcessBench's `label`."""
    if isinstance(value, bool) or (place := number(value, "label")) not in range(-1, count):
        raise ValueError(
            f"beside steps, 'label' must be the place of the first wrong one, from 0 to {count - 1}, or -1 for none, "
            f"not {brief(value)}. An outcome belongs in 'final_answer_correct'"
        )
    wrong = int(place) % (count + 1)
    return [i < wrong if i <= wrong else None for i in range(count)]


def brief(value: Any) -> str:
    return shown if len(shown := repr(value)) <= 60 else f"{shown[:60]}..."


def as_chat(value: Text, role: str) -> list[dict[str, Any]]:
    return value if isinstance(value, list) else [{"role": role, "content": value}] * (role != "user" or bool(value))


def last_text(value: Text) -> str:
    return value if isinstance(value, str) else value[-1]["content"]


def last_reply(value: Text) -> str:
    """As `last_text`, with any calls. `read_text` also finds any reasoning that was beside the text."""
    if isinstance(value, str):
        return value
    reply = with_tagged_calls(value[-1])
    reasoning = reasoning_of(value[-1])
    if not reasoning or read_text(reply).reasoning:
        return reply
    return ReplyText.of(reply, read_text(THINK.around(reasoning.strip()) + read_text(reply).answer))


def with_system(prompt: Text, system: str) -> Text:
    """Puts `system` before plain text, or in place of a chat's own system message."""
    if isinstance(prompt, str):
        return f"{system}\n\n{prompt}"
    return [{"role": "system", "content": system}, *prompt[bool(prompt) and prompt[0]["role"] == "system" :]]
