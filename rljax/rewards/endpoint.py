"""A judge behind an OpenAI-compatible chat endpoint."""

import base64
import dataclasses
import functools
import io
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rljax import hosts, images
from rljax.chat import read_text
from rljax.chat.messages import Message
from rljax.data.values import Text, as_chat
from rljax.errors import Unavailable, require
from rljax.rewards import _parallel_requests
from rljax.rewards.credentials import OPENAI_KEY, Credentials
from rljax.rewards.failures import CannotSee
from rljax.rewards.verdicts import option_in

if TYPE_CHECKING:
    import openai

log = logging.getLogger("rljax")

Chats = Sequence[list[Message]]
_Json = dict[str, Any]  # a request's parameters, or a part of its response
_Parameters = _Json | list[_Json]  # of all requests, or of each
_Answer = TypeVar("_Answer")  # what is read from a response

_SURE = 10.0  # the log-odds of a verdict that comes without probabilities
_ABOUT_THE_TEXT = (400, 413, 422)  # the statuses that a reply can cause, as by being too long
_RATE_LIMIT_SECONDS = 60.0  # waited for each of `retries`. Most limits are by the minute.
_LONGEST_PAUSE = 20.0  # in seconds, unless the server asks for more
_REASONING_TOKENS = 8192  # allowed to a model that reasons unseen
_MOST_PNG_BYTES = 1_000_000  # a larger image is sent as a JPEG, since servers limit the size of a request


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """A remote model, with a `learners.Reader`'s `choose`, `replies` and `write`. `rewards.judge` has the fields.

    A request can fail in two ways. `Unavailable` says nothing of its text: the server is down, busy or misnamed.
    After a `ValueError` the text may be to blame: the server refused it, or gave no readable answer.

    Images are sent as `image_url` parts. A server that refuses all images raises `CannotSee`.
    """

    credentials: Credentials
    model: str
    timeout: float
    retries: int
    concurrency: int
    max_tokens: int
    logprobs: bool
    refused: set[str] = dataclasses.field(default_factory=set, compare=False)  # parameters that the model does not take

    def __post_init__(self) -> None:
        require(self.timeout > 0 and self.concurrency > 0, "A judge's timeout and concurrency must be above 0.")
        require(self.retries >= 0, f"A judge's retries must be 0 or more, not {self.retries}.")

    def choose(self, chats: Chats, first: str, second: str) -> np.ndarray:
        """Returns the log-odds [N] that the answer to each chat is `first` and not `second`.

        They are NaN where there is no readable verdict. If any request gives `Unavailable`, that is raised.
        """
        return np.array(_raise_if_unavailable(self.try_choose(chats, first, second)), float)

    def replies(self, chats: Chats, max_new_tokens: int, seed: int) -> list[str | None]:
        """Returns a reply to each chat, or None where there is none. Raises `Unavailable` as `choose` does."""
        return _raise_if_unavailable(self.try_replies(chats, max_new_tokens, seed))

    def try_choose(self, chats: Chats, first: str, second: str) -> list[float | Exception]:
        """As `choose`, with each failure in place of its verdict."""
        parameters: _Json = {"max_tokens": self.max_tokens, "temperature": 0}
        if self.logprobs:
            parameters |= {"logprobs": True, "top_logprobs": 20}
        return self._ask_all(chats, parameters, lambda choice: _read_log_odds(choice, first, second))

    def try_replies(self, chats: Chats, max_new_tokens: int, seed: int) -> list[str | Exception]:
        """As `replies`, with each failure in place of its reply."""
        return self._ask_all(chats, {"max_tokens": max_new_tokens, "seed": seed}, _read_reply)

    def write(
        self, chats: Sequence[Text], *, samples: int, max_new_tokens: int, temperature: float, seed: int
    ) -> list[list[str | Exception]]:
        """As `learners.Reader.write`. Each sample is a request with its own seed, as not all servers take `n`."""
        repeated = [as_chat(chat, "user") for chat in chats for _ in range(samples)]
        parameters = [
            {"max_tokens": max_new_tokens, "temperature": temperature, "seed": seed + i} for i in range(len(repeated))
        ]
        replies = self._ask_all(repeated, parameters, _read_finished_reply)
        return [replies[first : first + samples] for first in range(0, len(replies), samples)]

    def _ask_all(
        self, chats: Chats, parameters: _Parameters, read: Callable[[_Json], _Answer]
    ) -> list[_Answer | Exception]:
        """Sends a request for each chat, and calls `read` on the first choice of each response."""
        answers = self._answers(chats, parameters, read)
        failures = [answer for answer in answers if isinstance(answer, Exception)]
        with_images = [answer for chat, answer in zip(chats, answers, strict=True) if images.within(chat)]
        if with_images and all(isinstance(answer, ValueError) for answer in with_images):
            self._require_sight()
        if failures:
            log.warning(f"{len(failures)} of {len(chats)} requests to a judge failed. The first: {failures[0]}")
        return answers

    def _require_sight(self) -> None:
        """Raises `CannotSee` if the server answers a short question, and fails on the same with a blank image."""
        blank = images.as_text(np.full((64, 64, 3), 255, np.uint8), lasting=False)
        chats = [[{"role": "user", "content": f"{image}Say yes."}] for image in ("", blank)]
        without_image, with_image = self._answers(chats, {"max_tokens": self.max_tokens}, lambda choice: True)
        if without_image is True and isinstance(with_image, ValueError):
            raise CannotSee(f"The judge is shown images, and takes none. Use a model that can see. {with_image}")

    def _answers(
        self, chats: Chats, parameters: _Parameters, read: Callable[[_Json], _Answer]
    ) -> list[_Answer | Exception]:
        def on_leader() -> list[object]:
            with self._client() as client:
                create = client.chat.completions.with_raw_response.create

                def ask(index: int, abandoned: threading.Event) -> _Answer | Exception:
                    try:
                        chat = list(map(_with_parts, chats[index]))
                    except ValueError as error:  # a reply has written something like a tag
                        return error
                    own = parameters[index] if isinstance(parameters, list) else parameters
                    return self._ask(create, {"messages": chat} | own, read, abandoned)

                return list(map(_to_json, _parallel_requests.ask_all(ask, len(chats), self.concurrency)))

        return list(map(_from_json, hosts.on_leader(on_leader)))  # once for all processes, which must agree

    def _client(self) -> "openai.OpenAI":
        import openai  # slow to import

        # A redirect could take the credentials, and the user's text, to another host.
        http = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self.credentials.sign]})
        return openai.OpenAI(
            base_url=self.credentials.url,
            api_key="replaced when the request is signed",
            timeout=self.timeout,
            max_retries=self.retries,
            http_client=http,
        )

    def _ask(
        self, create: Callable[..., Any], request: _Json, read: Callable[[_Json], _Answer], abandoned: threading.Event
    ) -> _Answer | Exception:
        """Returns the answer to one request, or its failure."""
        import openai

        try:
            response = self._send(create, request, abandoned)
        except openai.APIStatusError as error:
            kind = ValueError if error.status_code in _ABOUT_THE_TEXT else Unavailable
            return kind(self._message(f"answered {error.status_code}: {self._reason(error.response)}"))
        except openai.APITimeoutError:
            return Unavailable(self._message(f"was silent for its timeout of {self.timeout:g} seconds"))
        except openai.APIConnectionError as error:
            return Unavailable(self._message(f"cannot be reached: {error.__cause__ or error}"))
        try:
            choice = response.json()["choices"][0]
        except (ValueError, LookupError, TypeError):
            return Unavailable(self._message(f"did not answer with a chat completion: {response.text}"))
        try:
            return read(choice)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return ValueError(self._message(f"gave no readable answer: {error}"))

    def _send(self, create: Callable[..., Any], request: _Json, abandoned: threading.Event) -> Any:
        """Returns the HTTP response to a request.

        It waits out a rate limit, which outlasts the few seconds of the client's own retries. If the server refuses a
        parameter by name, the request is sent again without that.
        """
        import openai

        refused = set(self.refused)
        deadline = time.monotonic() + self.retries * _RATE_LIMIT_SECONDS
        backoff = 1.0
        while True:
            sent = _without_refused(request, refused)
            try:
                response = create(model=self.model, **sent).http_response
            except openai.RateLimitError as error:
                pause = max(backoff, _retry_after(error.response))
                hopeless = error.code == "insufficient_quota" or time.monotonic() + pause > deadline
                if hopeless or abandoned.wait(pause):
                    raise
                backoff = min(2 * backoff, _LONGEST_PAUSE)
            except (openai.BadRequestError, openai.PermissionDeniedError, openai.UnprocessableEntityError) as error:
                named = _parameters_named(error.response.text) & set(sent)
                if not named:
                    raise
                refused |= named
            else:
                self.refused.update(refused)  # only now is it sure that the fault lay with them, and not with the text
                return response

    def _reason(self, response: Any) -> str:
        """Explains an HTTP error response."""
        if response.has_redirect_location:
            return f"it redirects to {response.headers['Location']}. If you trust that address, make it the url."
        if response.status_code in (401, 403) and not self.credentials.authorization:
            hint = f"it was sent no key, since {OPENAI_KEY} goes only to OpenAI. Name its own variable in key_variable."
            return f"{hint} {response.text}"
        return response.text

    def _message(self, what: str) -> str:
        return f"The judge at {self.credentials.url} {' '.join(self.credentials.redacted(what).split())[:600]}"


def _with_parts(message: Message) -> Message:
    """A message that has images, with its content as OpenAI's parts."""
    content = message.get("content")
    if not isinstance(content, str) or not images.in_text(content):
        return message
    parts: list[_Json] = []
    for piece in images.split(content):
        if isinstance(piece, str):
            parts.append({"type": "text", "text": piece})
        else:
            parts.append({"type": "image_url", "image_url": {"url": _data_url(piece)}})
    return message | {"content": parts}


@functools.lru_cache(16)  # the requests of a group have the same images
def _data_url(image: images.Image) -> str:
    """It holds the pixels that the policy saw. The file itself may be of a format that the server lacks."""
    picture = image.open()
    for kind in ("png", "jpeg"):
        file = io.BytesIO()
        picture.save(file, kind, quality=95, exif=b"")
        if file.tell() <= _MOST_PNG_BYTES:
            break
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _parameters_named(refusal: str) -> set[str]:
    """Finds the optional parameters that a refusal mentions. Servers share no form for refusing one."""
    if re.search(r"context (length|size|window)", refusal):  # it names max_tokens, but is about the text
        return set()
    return set(re.findall(r"(?<![a-z])(?:max_tokens|temperature|logprobs|seed)(?![a-z])", refusal.lower()))


def _without_refused(request: _Json, refused: set[str]) -> _Json:
    kept = {name: value for name, value in request.items() if name not in refused}
    if "logprobs" in refused:
        kept.pop("top_logprobs", None)
    if "max_tokens" in refused:  # such a model reasons unseen, and this limit counts the reasoning too
        kept["max_completion_tokens"] = request["max_tokens"] + _REASONING_TOKENS
    return kept


def _retry_after(response: Any) -> float:
    try:
        return float(response.headers.get("Retry-After", 0))
    except ValueError:  # a date, which the client's own retries have waited for
        return 0.0


def _to_json(answer: object) -> object:
    """Encodes a failure, so that it can be sent to the other processes."""
    if isinstance(answer, Exception):
        return {"reason": str(answer), "unavailable": isinstance(answer, Unavailable)}
    return answer


def _from_json(answer: Any) -> Any:
    if isinstance(answer, dict):
        return Unavailable(answer["reason"]) if answer["unavailable"] else ValueError(answer["reason"])
    return answer


def _raise_if_unavailable(answers: Sequence[_Answer | Exception]) -> list[_Answer | None]:
    """Raises the first `Unavailable`. Any other failure becomes None."""
    for answer in answers:
        if isinstance(answer, Unavailable):
            raise answer
    return [None if isinstance(answer, Exception) else answer for answer in answers]


def _read_reply(choice: _Json) -> str:
    text = choice["message"].get("content")
    answer = read_text(text).answer if isinstance(text, str) else ""  # not every server takes the reasoning out
    if answer:
        return answer
    if choice.get("finish_reason") == "length":
        raise ValueError("it ran out of tokens before it wrote any text. A judge that reasons needs more max_tokens")
    raise ValueError(choice["message"].get("refusal") or "its reply has no text")


def _read_finished_reply(choice: _Json) -> str:
    """The last line of a reply that was cut off may be one that it was only quoting."""
    if choice.get("finish_reason") in ("length", "content_filter"):
        raise ValueError(f"its reply was cut off ({choice['finish_reason']}). It may need more max_new_tokens")
    return _read_reply(choice)


def _read_log_odds(choice: _Json, first: str, second: str) -> float:
    """Reads the log-odds of `first` against `second` from the alternatives to the verdict's token."""
    verdict = _read_verdict(choice, first, second)
    tokens = (choice.get("logprobs") or {}).get("content") or []
    token = next((token for token in reversed(tokens) if _spells(token, verdict)), None)
    if not token or not token.get("top_logprobs"):
        return _SURE if verdict.lower() == first.lower() else -_SURE
    alternatives = token["top_logprobs"]
    unlisted = min(*(entry["logprob"] for entry in alternatives), token["logprob"] - _SURE)

    def logprob(option: str) -> float:
        probability = sum(math.exp(entry["logprob"]) for entry in alternatives if _spells(entry, option))
        return math.log(probability) if probability else max(unlisted, -100)

    return logprob(first) - logprob(second)


def _read_verdict(choice: _Json, first: str, second: str) -> str:
    """Reads the option on the reply's last line. It must stand alone, since a sentence may hold either by chance."""
    lines = _read_reply(choice).strip().split("\n")
    found = option_in(lines[-1], first, second)
    cut_off_while_reasoning = choice.get("finish_reason") == "length" and len(lines) > 1
    if not found or cut_off_while_reasoning:
        raise ValueError(f"its reply must end with a line of only {first!r} or {second!r}, not {lines[-1][-80:]!r}")
    return found


def _spells(token: _Json, option: str) -> bool:
    return token["token"].strip().lower() == option.lower()
