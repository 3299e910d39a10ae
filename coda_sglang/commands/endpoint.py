"""A live server's address and key, and how a command asks it for JSON."""

from dataclasses import dataclass, field
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from coda_sglang.errors import CommandError
from coda_sglang.http.queue import QUEUE_ROUTE
from coda_sglang.http.streams import error_message

_TIMEOUT_S, _CONNECT_TIMEOUT_S = 60, 10
# With these statuses, Coda's routes explain the cause in their body.
_EXPLAINED = HTTPStatus.BAD_REQUEST, HTTPStatus.CONFLICT, HTTPStatus.NOT_IMPLEMENTED

T = TypeVar("T")


class Status(msgspec.Struct):
    version: str
    settings: dict[str, Any]
    features: dict[str, dict[str, Any]]
    workers: list[dict[str, Any]]
    template: dict[str, Any] | None = None


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, api_key: str | None = None) -> "Endpoint":
        """Also takes `host:port`, and the `/v1` base URL that OpenAI clients are given."""
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise CommandError(f"--url must look like http://127.0.0.1:30000, not {url!r}")
        if parts.username is not None:
            raise CommandError("--url must not hold a user name or password; use --api-key")
        if api_key and not api_key.isprintable():
            raise CommandError("--api-key has a line break or another control character in it")
        path = parts.path.rstrip("/").removesuffix("/v1")
        return cls(f"{parts.scheme}://{parts.netloc}{path}", api_key)

    @property
    def is_dynamo(self) -> bool:
        return self.url.endswith("/engine")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def status(self) -> Status:
        """Refuses a server of another release, whose reports have other keys."""
        status, ours = self.ask("/coda/status", Status), version("coda-sglang")
        if status.version.split(".")[:2] != ours.split(".")[:2]:
            raise CommandError(
                f"{self.url} runs Coda {status.version}, and this command is of {ours}; "
                "use the coda command that was installed with the server"
            )
        return status

    def ask(
        self,
        route: str,
        kind: type[T],
        sent: Any = None,
        expected: str = "a server with --schedule-policy coda",
        timeout_s: float | None = _TIMEOUT_S,
    ) -> T:
        """Posts `sent` if there is any. `expected` says in an error what --url should name."""
        status, body = self.send(route, sent, timeout_s)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            problem = "refused the API key; check" if self.api_key else "needs an API key; give"
            needs_admin = sent or route == QUEUE_ROUTE
            which = " (this takes the admin key, if the server has one)" if needs_admin else ""
            raise CommandError(f"{self.url} {problem} --api-key{which}")
        if route.startswith("/coda/") and status in _EXPLAINED:
            raise CommandError(f"{self.url}: {error_message(body)}")
        if status != HTTPStatus.OK:
            raise CommandError(f"{self.url}{route} answered HTTP {status}; is --url {expected}?")
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise CommandError(f"{self.url}{route} gave an unexpected answer: {error}") from None

    def send(
        self, route: str, sent: Any = None, timeout_s: float | None = _TIMEOUT_S
    ) -> tuple[int, bytes]:
        import requests

        http = requests.Session()
        # A proxy from the environment would be handed the key.
        http.trust_env = False
        options = {
            "json": sent,
            "headers": self.headers,
            "timeout": (_CONNECT_TIMEOUT_S, timeout_s),
        }
        try:
            with http:
                reply = http.request("POST" if sent else "GET", self.url + route, **options)
        except (OSError, ValueError) as error:
            raise CommandError(
                f"cannot reach {self.url} ({describe(error)}); is the server up at that --url?"
            ) from None
        return reply.status_code, reply.content


def describe(error: BaseException) -> str:
    """The first cause of an HTTP client's error, which is the one that a person can act on."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return " ".join(str(error).split()) or type(error).__name__
