"""A judge behind an OpenAI-compatible chat endpoint."""

import dataclasses
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rljax import hosts
from rljax.chat import read_text
from rljax.errors import Unavailable, require
from rljax.rewards import _requests
from rljax.rewards.credentials import OPENAI_KEY, Credentials

log = logging.getLogger("rljax")

_SURE = 10.0  # the log-odds of a verdict that comes without probabilities
_ABOUT_THE_TEXT = (400, 413, 422)  # the statuses that a reply can cause, as by being too long
_RATE_LIMIT_SECONDS = 60.0  # waited for each of `retries`. Most limits are by the minute.
_LONGEST_PAUSE = 20.0  # in seconds, unless the server asks for more
_REASONING_TOKENS = 8192


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Answers as a `learners.Reader` does.

    A request can fail in two ways. `Unavailable` says nothing of its text: the server is down, busy or misnamed.
    After a `ValueError` the text may be to blame: the server refused it, or gave no readable answer.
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

    def choose(self, chats: Sequence[Any], first: str, second: str) -> np.ndarray:
        """[N]: log-odds, and NaN where there is no readable verdict. Raises `Unavailable` if any request gives that."""
        return np.array(_only_answers(self.try_choose(chats, first, second)), float)

    def replies(self, chats: Sequence[Any], max_new_tokens: int, seed: int) -> list[str | None]:
        """None where there is no reply. Raises `Unavailable` if any request gives that."""
        return _only_answers(self.try_replies(chats, max_new_tokens, seed))

    def try_choose(self, chats: Sequence[Any], first: str, second: str) -> list[float | Exception]:
        """As `choose`, with each failure in place of its verdict."""
        parameters: dict[str, Any] = {"max_tokens": self.max_tokens, "temperature": 0}
        if self.logprobs:
            parameters |= {"logprobs": True, "top_logprobs": 20}
        return self._ask_all(chats, parameters, lambda choice: _log_odds(choice, first, second))

    def try_replies(self, chats: Sequence[Any], max_new_tokens: int, seed: int) -> list[str | Exception]:
        """As `replies`, with each failure in place of its reply."""
        return self._ask_all(chats, {"max_tokens": max_new_tokens, "seed": seed}, _text)

    def _ask_all(self, chats: Sequence[Any], parameters: dict[str, Any], read: Callable[[Any], Any]) -> list[Any]:
        def on_leader() -> list[Any]:
            with self._client() as client:
                create = client.chat.completions.with_raw_response.create

                def ask(index: int, abandoned: threading.Event) -> Any:
                    return self._ask(create, {"messages": chats[index]} | parameters, read, abandoned)

                return list(map(_to_json, _requests.ask_all(ask, len(chats), self.concurrency)))

        answers = list(map(_from_json, hosts.on_leader(on_leader)))  # once for all processes, which must agree
        if failures := [answer for answer in answers if isinstance(answer, Exception)]:
            log.warning(f"{len(failures)} of {len(chats)} requests to a judge failed. The first: {failures[0]}")
        return answers

    def _client(self) -> Any:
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

    def _ask(self, create: Any, request: dict[str, Any], read: Callable[[Any], Any], abandoned: threading.Event) -> Any:
        """The answer to one request, or its failure."""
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

    def _send(self, create: Any, request: dict[str, Any], abandoned: threading.Event) -> Any:
        """The HTTP response. The client retries for a few seconds, which does not outlast a rate limit."""
        import openai

        refused = set(self.refused)
        deadline = time.monotonic() + self.retries * _RATE_LIMIT_SECONDS
        backoff = 1.0
        while True:
            sent = _adapted(request, refused)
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
        if response.has_redirect_location:
            return f"it redirects to {response.headers['Location']}. If you trust that address, make it the url."
        if response.status_code in (401, 403) and not self.credentials.authorization:
            hint = f"it was sent no key, since {OPENAI_KEY} goes only to OpenAI. Name its own variable in key_variable."
            return f"{hint} {response.text}"
        return response.text

    def _message(self, what: str) -> str:
        return f"The judge at {self.credentials.url} {' '.join(self.credentials.redacted(what).split())[:600]}"


def _parameters_named(refusal: str) -> set[str]:
    """Those that a request can do without. Servers share no form for saying that a model does not take one."""
    if re.search(r"context (length|size|window)", refusal):  # it names max_tokens, but is about the text
        return set()
    return set(re.findall(r"(?<![a-z])(?:max_tokens|temperature|logprobs|seed)(?![a-z])", refusal.lower()))


def _adapted(request: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    adapted = {name: value for name, value in request.items() if name not in refused}
    if "logprobs" in refused:
        adapted.pop("top_logprobs", None)
    if "max_tokens" in refused:  # such a model reasons unseen, and this limit counts the reasoning too
        adapted["max_completion_tokens"] = request["max_tokens"] + _REASONING_TOKENS
    return adapted


def _retry_after(response: Any) -> float:
    try:
        return float(response.headers.get("Retry-After", 0))
    except ValueError:  # a date, which the client's own retries have waited for
        return 0.0


def _to_json(answer: Any) -> Any:
    if isinstance(answer, Exception):
        return {"reason": str(answer), "unavailable": isinstance(answer, Unavailable)}
    return answer


def _from_json(answer: Any) -> Any:
    if isinstance(answer, dict):
        return Unavailable(answer["reason"]) if answer["unavailable"] else ValueError(answer["reason"])
    return answer


def _only_answers(answers: list[Any]) -> list[Any]:
    for answer in answers:
        if isinstance(answer, Unavailable):
            raise answer
    return [None if isinstance(answer, Exception) else answer for answer in answers]


def _text(choice: dict[str, Any]) -> str:
    text = choice["message"].get("content")
    if isinstance(text, str) and (answer := read_text(text).answer):  # not every server takes the reasoning out
        return answer
    if choice.get("finish_reason") == "length":
        raise ValueError("it ran out of tokens before it wrote any text. A judge that reasons needs more max_tokens")
    raise ValueError(choice["message"].get("refusal") or "its reply has no text")


def _log_odds(choice: dict[str, Any], first: str, second: str) -> float:
    """The verdict must be alone on the last line, since a sentence may hold either word by chance."""
    lines = _text(choice).strip().split("\n")
    found = re.fullmatch(rf"\W*(?:[\w ]+:\W*)?(?:response\s+)?({first}|{second})\W*", lines[-1], re.IGNORECASE)
    if not found or (choice.get("finish_reason") == "length" and len(lines) > 1):
        raise ValueError(f"its reply must end with a line of only {first!r} or {second!r}, not {lines[-1][-80:]!r}")

    def means(entry: dict[str, Any], option: str) -> bool:
        return entry["token"].strip().lower() == option.lower()

    tokens = (choice.get("logprobs") or {}).get("content") or []
    verdict = next((x for x in reversed(tokens) if means(x, found[1])), None)
    if not verdict or not (listed := verdict.get("top_logprobs")):
        return _SURE if found[1].lower() == first.lower() else -_SURE
    floor = min(*(x["logprob"] for x in listed), verdict["logprob"] - _SURE)  # for an option that is not listed
    masses = [sum(math.exp(x["logprob"]) for x in listed if means(x, option)) for option in (first, second)]
    logs = [math.log(mass) if mass else max(floor, -100) for mass in masses]
    return logs[0] - logs[1]
