"""Sends requests to a `serve`. It needs no extra, makes no spans, and follows no redirect."""

import os
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from otel_witness import process
from otel_witness.api.connection import Connection, Endpoint, Head
from otel_witness.errors import StorageError, UsageError, WitnessError
from otel_witness.interrupts import ignoring, pass_interruption

if TYPE_CHECKING:
    from ssl import SSLContext

MAX_ANSWER_BYTES = 256 << 20
"""A larger answer must be streamed."""
IDLE_SECONDS = 30.0
"""An older connection is not used again, since a load balancer may have dropped it silently."""
_MAX_IDLE, _MAX_MESSAGE, _MAX_RETRY_AFTER = 16, 500, 60
_ENDPOINT = re.compile(r"^/v1$|/v1/(?:traces|events)$")
"""`serve` prints its address with such a path, and so it gets pasted."""
_PASTED_TOKEN = re.compile(r"""(["']?)(?:[Bb]earer +)?(otw_\w+)\1""")
"""Docker's env files keep the quotes."""

_encode = msgspec.json.Encoder().encode
_idle: dict[Endpoint, list[Connection]] = {}
"""A connection is here only between a whole answer and the next request."""


class Unavailable(StorageError):
    """The server gave no answer, or asked to be tried later. The request may have taken effect."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Refused(WitnessError):
    """The server answered that the request, or its token, is wrong."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """Any thread may use it, also after a fork."""

    def __init__(self, url: str, token: str | None = None) -> None:
        """Set up a client of the server at `url`.

        The token is by default OTEL_WITNESS_TOKEN's. Raises UsageError if it cannot be one.
        """
        parts = urlsplit(url)
        self.url = re.split("[?#]", url)[0]  # the rest is never sent, and may be a secret
        self._token = token or os.environ.get("OTEL_WITNESS_TOKEN", "").strip()
        if pasted := _PASTED_TOKEN.fullmatch(self._token):
            self._token = pasted[2]
        if not (self._token.isascii() and self._token.isprintable()):
            raise UsageError("OTEL_WITNESS_TOKEN must be printable ASCII, on one line")
        tls = None
        if parts.scheme == "https":
            tls = _tls(*map(os.environ.get, ("OTEL_WITNESS_CLIENT_CERT", "SSL_CERT_FILE")))
        self._endpoint = Endpoint(parts.hostname or "", parts.port or (443 if tls else 80), tls)
        self.is_guarded = False
        """Whether the server has said that it has rules, as it does even in a refusal."""
        self._prefix = _ENDPOINT.sub("", parts.path.rstrip("/"))
        self._fields = f"Host: {parts.netloc}\r\nContent-Type: application/json\r\n"
        self._fields += f"Authorization: Bearer {self._token}\r\n" if self._token else ""

    def request(self, method: str, path: str, body: Any = None, *, timeout: float) -> bytes:
        """Send `body` as JSON, and return the answer's body, all within `timeout` seconds.

        Raises Unavailable or Refused.
        """
        connection, answer = self._take(), bytearray()
        try:
            for piece in connection.body(self._ask(connection, method, path, body, timeout)):
                answer += piece
                if len(answer) > MAX_ANSWER_BYTES:
                    raise OSError("its answer is too large")
            self._give_back(connection)
        except BaseException as error:
            raise self._failed(connection, error) from None
        return bytes(answer)

    def ask(self, method: str, path: str, kind: Any, body: Any = None, timeout: float = 60) -> Any:
        """Do as `request` does, and return the answer as a message of one kind."""
        answer = self.request(method, path, body, timeout=timeout)
        try:
            return msgspec.json.decode(answer, type=kind)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            pass_interruption(error)
            raise Refused(f"{self.url} is not an otel-witness server", 200) from None

    def stream(
        self, method: str, path: str, body: Any = None, *, timeout: float
    ) -> Iterator[bytes]:
        """Yield the answer's body in pieces, each within `timeout` seconds.

        Raises as `request` does, and Unavailable if the answer is cut short.
        """
        connection = self._take()
        try:
            for piece in connection.body(self._ask(connection, method, path, body, timeout)):
                yield piece
                connection.deadline = time.monotonic() + timeout
            self._give_back(connection)
        except BaseException as error:
            raise self._failed(connection, error) from None

    def _take(self) -> Connection:
        idle = _idle.get(self._endpoint)
        while idle:
            try:
                connection = idle.pop()
            except IndexError:
                break
            try:
                if connection.is_fresh(IDLE_SECONDS):
                    return connection
            except BaseException:
                connection.close()
                raise
            connection.close()
        return Connection()

    def _give_back(self, connection: Connection) -> None:
        idle = _idle.setdefault(self._endpoint, [])
        if connection.is_reusable and len(idle) < _MAX_IDLE and not process.is_exiting():
            idle.append(connection)
        else:
            connection.close()

    def _ask(
        self, connection: Connection, method: str, path: str, body: Any, timeout: float
    ) -> Head:
        connection.deadline = time.monotonic() + timeout
        if not (path.isascii() and path.isprintable()) or " " in path:
            raise UsageError(f"{path!a} must be percent-encoded")
        data = b"" if body is None else _encode(body)
        start = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._fields}"
        if not connection.is_reusable:
            _close_idle(keep=_MAX_IDLE)
            connection.open(self._endpoint)
        head = connection.ask(b"%bContent-Length: %d\r\n\r\n%b" % (start.encode(), len(data), data))
        if head.status < 300:
            return head
        self.is_guarded = self.is_guarded or b"witness-guarded" in head.fields
        answer = b""
        with ignoring(OSError):
            for piece in connection.body(head):
                if len(answer := answer + piece) > 1 << 16:
                    break
        message = f"{self.url} answered {head.status}: {self._explain(head.status, answer)}"
        if head.status in (408, 429) or head.status >= 500:
            wait = head.fields.get(b"retry-after", b"").strip()
            raise Unavailable(message, min(float(wait), _MAX_RETRY_AFTER) if wait.isdigit() else 0)
        raise Refused(message, head.status)

    def _explain(self, status: int, answer: bytes) -> str:
        if status < 400:
            return "a redirect, which is not followed. Give the URL that it leads to"
        text = answer.decode(errors="replace")
        with ignoring(ValueError, msgspec.DecodeError, RecursionError, LookupError, TypeError):
            text = str(msgspec.json.decode(answer)["message"])
        if self._token:
            text = text.replace(self._token, "...")
        text = " ".join("".join(c if c.isprintable() else " " for c in text[:_MAX_MESSAGE]).split())
        if status == 401:
            text += f" (OTEL_WITNESS_TOKEN is {'not accepted' if self._token else 'not set'})"
        return text or "no reason given"

    def _failed(self, connection: Connection, error: BaseException) -> BaseException:
        connection.close()
        pass_interruption(error)
        if not isinstance(error, OSError):
            return error
        if reason := getattr(error, "verify_message", None):
            hint = "SSL_CERT_FILE names a private certificate authority"
            return Unavailable(f"the certificate of {self.url} is not trusted: {reason}. {hint}")
        return Unavailable(f"{self.url} did not answer: {error}")


@lru_cache(4)
def _tls(certificate: str | None, _authorities: str | None) -> "SSLContext":
    import ssl

    context = ssl.create_default_context()  # which reads SSL_CERT_FILE
    try:
        if certificate:
            context.load_cert_chain(certificate, password="")
    except OSError as error:
        pass_interruption(error)
        wanted = "a PEM file with a certificate and its unencrypted key"
        raise UsageError(f"OTEL_WITNESS_CLIENT_CERT must name {wanted}: {error}") from None
    return context


def _close_idle(keep: int = 0) -> None:
    """Close the connections to all but the `keep` servers that were last added."""
    for endpoint in list(_idle)[::-1][keep:]:
        idle = _idle.pop(endpoint, [])
        with ignoring(IndexError):
            while True:
                idle.pop().close()


process.on_fork(_idle.clear)
process.on_exit("submit", _close_idle)
