"""Posts JSON to an address that the user named, and to no other."""

import os
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from otel_witness.errors import UsageError
from otel_witness.extras import require
from otel_witness.records.payload import encode_payload, parse_json

MAX_REPLY_BYTES = 1 << 20


class BadReply(Exception):
    """A judge or an approver answered with something that is not an answer."""


class Endpoint:
    """Redirects are not followed. Errors leave out the URL, which may hold a secret."""

    def __init__(self, url: str, what: str, headers: Mapping[str, str] = {}) -> None:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise UsageError(f"{what} must be an http:// or https:// URL")
        self._httpx = require("httpx", "guard")
        # A compressed reply would be unpacked whole before its size could be checked.
        plain = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._url, self._headers = url, {**plain, **headers}
        # A proxy's loopback is not ours, and the call is no business of the proxy's.
        self._may_proxy = parts.hostname not in ("localhost", "127.0.0.1", "::1")
        self._clients: dict[int, Any] = {}

    def post(self, body: dict[str, Any], timeout: float) -> Any:
        deadline, data = time.monotonic() + timeout, b""
        with self._client().stream(
            "POST", self._url, content=encode_payload(body), timeout=timeout
        ) as reply:
            for chunk in reply.iter_raw():
                data += chunk
                if len(data) > MAX_REPLY_BYTES:
                    raise BadReply(f"the reply is larger than {MAX_REPLY_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise TimeoutError("the reply did not end in time")
        if not reply.is_success:
            raise BadReply(f"HTTP {reply.status_code}: {data[:200].decode(errors='replace')}")
        try:
            return parse_json(data)
        except (ValueError, RecursionError):
            raise BadReply("the reply is not JSON") from None

    def _client(self) -> Any:
        """One for each process, or a forked child could read the answer to its parent's call."""
        if (client := self._clients.get(os.getpid())) is None:
            limits = self._httpx.Limits(max_connections=None)
            made = self._httpx.Client(
                headers=self._headers, limits=limits, trust_env=self._may_proxy
            )
            client = self._clients.setdefault(os.getpid(), made)
        return client
