"""Rewards for the form of a reply, whatever it says."""

import re
from collections.abc import Sequence

from rljax.chat import read_text
from rljax.data.values import Text
from rljax.errors import UsageError, require
from rljax.marks import checked_by
from rljax.rewards._reply_text import reply_text


def _check_tags(tags: Sequence[str]) -> None:
    require(tags and not isinstance(tags, str), f"`tags` must be a list of names, not {tags!r}.")


def _check_pattern(pattern: str | None = None) -> None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise UsageError(f"`pattern` is not a regular expression: {error}.") from error


@checked_by(_check_tags)
def tag_format(completions: Sequence[Text], *, tags: Sequence[str] = ("think", "answer"), **_: object) -> list[float]:
    """1 for a reply that is one block for each tag, in order: `<think>...</think> <answer>...</answer>`.

    No block may be blank or hold one of the tags, and only white space may lie outside them.
    """
    _check_tags(tags)
    names = [re.escape(tag) for tag in tags]
    any_tag = f"</?(?:{'|'.join(names)})>"
    body = rf"\s*+(?:(?!{any_tag}).)++"  # possessive, so that a long reply cannot make it backtrack
    pattern = r"\s*".join(f"<{name}>{body}</{name}>" for name in names)
    replies = [read_text(reply_text(completion)) for completion in completions]
    # `text` begins with the <think> that a chat template may have written. `completion` is only what the model wrote.
    texts = [reply.text if "think" in tags else reply.completion for reply in replies]
    return [float(_matches(pattern, text)) for text in texts]


@checked_by(_check_pattern)
def regex_format(completions: Sequence[Text], *, pattern: str, **_: object) -> list[float]:
    """1 for a reply that `pattern` matches whole, white space at its ends aside. A dot matches a newline too.

    Where the chat template wrote the first <think>, the pattern may begin with that or after it. A reply that never
    leaves its reasoning gets 0.
    """
    replies = [read_text(reply_text(completion)) for completion in completions]
    scores = []
    for reply in replies:
        matches = any(_matches(pattern, text) for text in (reply.text, reply.completion, reply.spelling))
        scores.append(float(matches and not reply.is_still_thinking))
    return scores


def _matches(pattern: str, text: str) -> bool:
    return bool(re.fullmatch(pattern, text.strip(), re.DOTALL))
