"""Turning what an environment, a tool or an agent gives into text, with a tag for each image.

A string is never taken for a path or an address. It may have come from the model, or from a page that it has read.
"""

import json
from typing import Any

import numpy as np
import pydantic

from rljax import images
from rljax.chat.messages import Message
from rljax.data.values import Text, brief, messages


def read(observation: object) -> Text:
    """Reads an observation. Raises TypeError or ValueError."""
    if isinstance(observation, list):
        has_messages = any(isinstance(item, dict) and not _is_part(item) for item in observation)
        if has_messages or not observation:
            return read_messages(observation, "observation")
    return as_text(observation)


def read_messages(chat: list[Any], name: str) -> list[Message]:
    """Reads messages, whose contents may be or hold images."""
    result = messages([_with_tags(message) for message in chat], name)
    for message in result:
        _check_tags(message["content"])
    return result


def as_text(content: object) -> str:
    """Reads a text, an image, a part of a message, or a list of those."""
    parts = _parts(content)
    if not all(map(_is_part, parts)):
        raise TypeError(f"an observation must be text or messages, with or without images, not {brief(content)}")
    text = images.text_of_parts(parts).encode(errors="replace").decode()  # no tokenizer takes a lone surrogate
    _check_tags(text)
    return text


def as_anchor(anchor: object) -> str:
    """The text of an environment's own anchor. An array's `str` would leave out most of an image."""
    if is_image(anchor):
        return as_text(anchor)
    if isinstance(anchor, list | tuple) and any(map(is_image, anchor)):
        return str(list(map(as_anchor, anchor)))
    return str(anchor)


def of_tool(result: object) -> str:
    """A tool's result: its text; its parts, if they are images and texts; or else its JSON, with any images in it."""
    if isinstance(result, str):
        return result
    parts = _parts(result)
    if any(map(_holds_image, parts)) and all(_holds_image(part) or images.is_text_part(part) for part in parts):
        return as_text(parts)
    return json.dumps(result, default=_in_json, ensure_ascii=False)


def is_image(value: Any) -> bool:
    """Whether a value can only be meant as an image. Of arrays, that is one [H, W, 3 or 4] of uint8."""
    if not hasattr(value, "ndim"):
        return images.is_pixels(value)
    return value.ndim == 3 and value.shape[-1] in (3, 4) and getattr(value, "dtype", None) == np.uint8


def _holds_image(part: object) -> bool:
    """Whether a part is an image or has one within it. A search result may look alike, and have only an address."""
    if not isinstance(part, dict):
        return is_image(part)
    if "type" not in part or not images.is_image_part(part):
        return False
    held = [value.get("url", value.get("data")) if isinstance(value, dict) else value for value in part.values()]
    in_base64 = any(part.get(key) for key in ("data", "base64", "source"))
    return in_base64 or any(map(_is_content_of_image, held))


def _is_content_of_image(value: object) -> bool:
    return images.is_pixels(value) or isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:"))


def _in_json(value: object) -> str:
    return as_text(value) if is_image(value) else str(value)


def _parts(content: object) -> list[Any]:
    """MCP's library gives parts as objects, which become dicts."""
    parts = content if isinstance(content, list | tuple) else [content]
    return [dict(part) if isinstance(part, pydantic.BaseModel) else part for part in parts]


def _is_part(part: object) -> bool:
    is_message = isinstance(part, dict) and ("role" in part or "from" in part)
    return not is_message and (images.is_image_part(part) or images.is_text_part(part))


def _with_tags(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    key = "content" if message.get("content") is not None else "value"
    parts = _parts(message.get(key))
    # A dict without a type is a tool's JSON, whatever keys it has.
    typed = [part for part in parts if not isinstance(part, dict) or "type" in part]
    if not any(map(images.is_image_part, typed)):
        return message
    return message | {key: images.text_of_parts(parts)}


def _check_tags(text: str) -> None:
    """Refuses the tag of an unknown image here, where that costs one episode and not the run."""
    images.in_text(text)
