"""Reading a completion, whichever form it has."""

from typing import Any


def reply_text(completion: str | list[dict[str, Any]]) -> str:
    """The text of a plain completion, or of the last assistant message of a chat completion."""
    if isinstance(completion, str):
        return completion
    return next((m.get("content") or "" for m in reversed(completion) if m.get("role") == "assistant"), "")


def lower_case(completions: list[Any], **_: Any) -> list[float]:
    """A tenth for each small letter: a reward that a random model can earn, so that gradients flow in a smoke run."""
    return [0.1 * sum(map(str.islower, reply_text(completion))) for completion in completions]
