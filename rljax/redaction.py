"""Keeping passwords and keys out of what a run stores and prints."""

import re
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = (
    r"(?:\w*[_-])?(?:api[_-]?key|password|passwd|secret|secret_key|authorization|(?:access|api|auth|hf)[_-]token)"
)
_PASSWORD = re.compile(r"(?<=://)[^/\s]+(?=@)")
_PARAMETER = re.compile(rf"([?&](?:{_SECRET_NAME}|key|token|sig|signature)=)[^&#\s]+", re.IGNORECASE)


def in_text(text: str) -> str:
    """Hides the credentials of any URL in a text."""
    return _PARAMETER.sub(rf"\1{HIDDEN}", _PASSWORD.sub(HIDDEN, text))


def in_setting(key: str, value: object) -> object:
    """Hides a setting that is named like a secret, and the credentials of one that is a URL."""
    if not isinstance(value, str) or not value:
        return value
    if re.fullmatch(_SECRET_NAME, key.rpartition(".")[2], re.IGNORECASE):
        return HIDDEN
    return in_text(value) if re.fullmatch(r"[\w+]+://\S+", value) else value


def in_record(record: Any, key: str = "") -> Any:
    """Applies `in_setting` to every value of a recorded config or of its overrides, at any depth."""
    if isinstance(record, dict):
        return {name: in_record(value, str(name)) for name, value in record.items()}
    if isinstance(record, list):
        return [in_record(value, key) for value in record]
    return in_setting(key, record)
