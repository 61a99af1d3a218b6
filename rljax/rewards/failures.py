"""What an error of a reward or an environment says about the reply that it was given."""

import pathlib
import sysconfig
import traceback
from typing import NamedTuple

from rljax import redaction
from rljax.errors import Unavailable

# By name, since those of requests, httpx, aiohttp and openai are no subclasses of Python's own.
_UNREACHABLE = {"ConnectionError", "ConnectError", "ConnectTimeout", "ClientConnectionError", "APIConnectionError"}
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(pathlib.Path(__file__).parents[1]))
_CALLERS = ("scorer.py", "pool.py", "protocol.py", "_base.py")  # through which every such error passes


class CutOff(Exception):
    """An episode that met a limit, and could not say what it had earned."""


class Failure(NamedTuple):
    cause: str
    of_reply: bool = True  # the reply may have caused it, and so gets the lowest score; otherwise its row is left out
    at_limit: bool = False  # nothing is broken, so a batch of these does not stop the run

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        unreachable = any(kind.__name__ in _UNREACHABLE for kind in type(error).__mro__)
        if isinstance(error, BrokenPipeError):  # what is left when a reply has killed the process that ran it
            unreachable = False
        cause = f"{type(error).__name__}: {str(error)[:1000]}{_place(error)}"
        outage = unreachable or isinstance(error, Unavailable)
        return cls(redaction.in_text(cause), of_reply=not outage, at_limit=isinstance(error, CutOff))


def _place(error: BaseException) -> str:
    """The last line of the user's own that it passed, or else the last of all."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if pathlib.Path(x.filename).name not in _CALLERS]
    frames = [x for x in frames if not x.filename.startswith((*_LIBRARIES, "<string>", "<frozen"))] or frames
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
