"""Limits on JSON that a model or a data file has written, so that later code can walk it and tokenise it."""

import json
from typing import Any

MOST_DEPTH = 32


def too_deep(value: object) -> bool:
    """Whether lists and dicts are nested more than MOST_DEPTH deep. It does not recurse."""
    level: list[Any] = [value] if isinstance(value, dict | list | tuple) else []
    for _ in range(MOST_DEPTH):
        if not level:
            return False
        children: list[Any] = []
        for container in level:
            children += container.values() if isinstance(container, dict) else container
        level = [child for child in children if isinstance(child, dict | list | tuple)]
    return bool(level)


def check(value: object, name: str) -> None:
    """Raises ValueError unless the value can be written into a prompt as JSON. The error calls it `name`."""
    if too_deep(value):
        raise ValueError(f"{name} is nested more than {MOST_DEPTH} deep")
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:  # JSON can hold one, as \ud800, and no tokenizer takes it
        raise ValueError(f"{name} has half of a surrogate pair, {error.object[error.start]!a}") from None
    except TypeError as error:
        raise ValueError(f"{name} cannot be written as JSON: {error}") from error
