"""What an error of a reward or an environment says about the reply that it was given."""

import pathlib
import sysconfig
import traceback
from typing import NamedTuple

from rljax import redaction
from rljax.errors import Unavailable, UsageError

# Errors of a connection. They are told by name, since those of requests, httpx, aiohttp and openai do not derive from
# Python's own.
_UNREACHABLE = {"ConnectionError", "ConnectError", "ConnectTimeout", "ClientConnectionError", "APIConnectionError"}
# How the file names of code that is not the user's begin.
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    str(pathlib.Path(__file__).parents[1]),
    "<string>",
    "<frozen",
)
# The files of rljax and of concurrent.futures that call the user's code. Every such error passes through them.
_CALLERS = ("pool.py", "protocol.py", "_calling.py", "_base.py")


class CutOff(Exception):
    """An episode that met a limit, and could not say what it had earned."""


class CannotSee(UsageError):
    """A judge or a reward model was shown an image, and cannot see. That is no fault of a reply, so the run stops."""


class Failure(NamedTuple):
    """Why a row has no score, or why an episode broke."""

    cause: str
    of_reply: bool = True  # the reply may have caused it, and so gets the lowest score; otherwise its row is left out
    at_limit: bool = False  # nothing is broken, so a batch of these does not stop the run

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        cause = f"{type(error).__name__}: {str(error)[:1000]}{_place(error)}"
        return cls(redaction.in_text(cause), of_reply=not _is_outage(error), at_limit=isinstance(error, CutOff))


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, Unavailable):
        return True
    if isinstance(error, BrokenPipeError):  # a ConnectionError, but what a reply causes by killing its own process
        return False
    return any(kind.__name__ in _UNREACHABLE for kind in type(error).__mro__)


def _place(error: BaseException) -> str:
    """Names the innermost line of the traceback that is in the user's own code, or else in any but `_CALLERS`."""
    traceback_frames = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in traceback_frames if not frame.filename.startswith(_LIBRARIES)]
    if not frames:
        frames = [frame for frame in traceback_frames if pathlib.Path(frame.filename).name not in _CALLERS]
    if not frames:
        return ""
    return f" ({frames[-1].filename}, line {frames[-1].lineno})"
