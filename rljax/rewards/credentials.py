"""Which secret a server is sent, and keeping that secret out of messages."""

import base64
import dataclasses
import os
import re
import urllib.parse
from collections.abc import MutableMapping
from typing import Protocol

from rljax.errors import UsageError, require

OPENAI_KEY = "OPENAI_API_KEY"
_OPENAI_URL = re.compile(r"https://([a-z0-9-]+\.)?api\.openai\.com(:443)?(/.*)?", re.IGNORECASE)  # with its regions
# Headers that hold nothing secret.
_PLAIN_HEADERS = {
    "host",
    "accept",
    "accept-encoding",
    "connection",
    "content-length",
    "content-type",
    "user-agent",
    "x-stainless-raw-response",  # OpenAI's client reads this back, to know what to return
}
_OPENAI_HEADERS = {"openai-organization", "openai-project"}
# It does not quote the url, since there is no telling which part of a malformed one is the password.
_MALFORMED = (
    "A server's url must be like http://localhost:8000/v1 or https://USER:PASSWORD@HOST/v1, with no query. "
    "In a password, write / as %2F, ? as %3F and # as %23."
)


class HttpRequest(Protocol):
    @property
    def headers(self) -> MutableMapping[str, str]: ...


@dataclasses.dataclass(frozen=True)
class Credentials:
    """A server's address, and what it is sent to let us in."""

    url: str  # without a user or a password
    authorization: str = dataclasses.field(default="", repr=False)  # the header's value
    secrets: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # in each form that a message may quote

    @classmethod
    def of(cls, url: str, key_variable: str) -> "Credentials":
        """Takes the login in the url, or else the key in that variable. OpenAI's key goes only to OpenAI."""
        parts = _split(url)
        login, _, host = parts.netloc.rpartition("@")
        address = f"{parts.scheme}://{host}{parts.path}"
        if login:
            user, _, password = login.partition(":")
            secret = password or user  # a token may stand alone
            token = base64.b64encode(urllib.parse.unquote_to_bytes(f"{user}:{password}")).decode()
            return cls(address, f"Basic {token}", (token, secret, urllib.parse.unquote(secret)))
        if not key_variable or (key_variable == OPENAI_KEY and not _OPENAI_URL.fullmatch(address)):
            return cls(address)
        key = _key_in(key_variable)
        return cls(address, f"Bearer {key}", (key,))

    def sign(self, request: HttpRequest) -> None:
        """Leaves an HTTP request with these credentials and no others.

        OpenAI's client adds headers from several OPENAI_* variables to a request, whichever host it is for.
        """
        allowed = _PLAIN_HEADERS | _OPENAI_HEADERS if _OPENAI_URL.fullmatch(self.url) else _PLAIN_HEADERS
        for name in set(request.headers) - allowed:
            del request.headers[name]
        if self.authorization:
            request.headers["Authorization"] = self.authorization

    def redacted(self, text: str) -> str:
        """Masks the secrets in a text, since a server may quote what it was sent."""
        for secret in filter(None, self.secrets):
            text = text.replace(secret, "***")
        return text


def _split(url: str) -> urllib.parse.SplitResult:
    try:
        parts = urllib.parse.urlsplit(url)
        has_host = parts.hostname and parts.port != 0  # reading the port checks it
    except ValueError:
        raise UsageError(_MALFORMED) from None  # the error may quote the password
    require(parts.scheme in ("http", "https") and has_host, _MALFORMED)
    require("@" not in parts.path and not parts.query and not parts.fragment, _MALFORMED)
    return parts


def _key_in(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    # Anything but a usual name may be the key itself, given by mistake.
    shown = variable if re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable) else "the variable that it names"
    require(key, f"A judge's key_variable names the environment variable with its key, but {shown} is not set.")
    require(
        key.isascii() and key.isprintable(),
        f"The judge's key in {shown} has characters that an API key cannot have. It must be printable ASCII.",
    )
    return key
