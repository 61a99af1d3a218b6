"""Digests of rows, by which a run knows that its data is the same."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import hashlib
import json
import pathlib
import uuid
from collections.abc import Mapping
from typing import Any

from rljax.data.values import is_standard

_AS_TEXT = (
    bytes, bytearray, complex, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, enum.Enum,
    fractions.Fraction, pathlib.PurePath, range, uuid.UUID,
)  # fmt: skip


def _jsonable(value: Any) -> Any:
    if isinstance(value, _AS_TEXT):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return type(value).__name__  # a function or a connection has no value that lasts from one process to the next


_ENCODER = json.JSONEncoder(sort_keys=True, check_circular=False, default=_jsonable)
_quoted = json.encoder.encode_basestring_ascii


def digest(value: Any) -> str:
    return hashlib.sha256(_ENCODER.encode(value).encode()).hexdigest()


def chat_digest(prompt: Any) -> str:
    """The same as `digest`, in half the time for the usual chat."""
    if not isinstance(prompt, list):
        return digest(prompt)
    written = []
    for message in prompt:
        if not is_standard(message):
            return digest(prompt)
        written.append(f'{{"content": {_quoted(message["content"])}, "role": {_quoted(message["role"])}}}')
    return hashlib.sha256(f"[{', '.join(written)}]".encode()).hexdigest()
