"""Errors that the user can mend. The command line prints them as one paragraph, without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A setting, file or folder that a run cannot go on with."""


class Unavailable(Exception):
    """A reward or an environment raises this for a failure that says nothing of the reply, such as a server being down.

    The row is then left out, and counted. After any other error, the reply gets the lowest score.
    """


class LostProcess(RuntimeError):
    """Another process of the run has died. Starting again may well succeed."""

    STATUS = 42  # an exit status on which xpk restarts a workload


def require(condition: object, message: str) -> None:
    """Raises UsageError with the message unless the condition is true."""
    if not condition:
        raise UsageError(message)


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Returns the error for a misspelt name. It offers the nearest known name, and lists all if they are few."""
    names = sorted(known)
    message = f"Unknown {kind} {name!r}."
    anagrams = [other for other in names if sorted(other) == sorted(name)]  # difflib makes little of swapped letters
    nearest = difflib.get_close_matches(name, anagrams or names, n=1)
    if nearest:
        message += f" Did you mean {nearest[0]!r}?"
    if 0 < len(names) <= 60:
        message += f" Known: {', '.join(names)}."
    return UsageError(message)
