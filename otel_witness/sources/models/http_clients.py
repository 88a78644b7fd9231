"""Hooks the client that the `openai` and `anthropic` SDKs have in common.

Every method and helper goes through its `request`. A streamed reply is read from the bytes of its
HTTP response, so the SDK's own objects are left as they are, however the program reads them.
"""

import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

import wrapt

from otel_witness.errors import GuardrailViolation
from otel_witness.sources.frameworks.hooks import Hook, Hooks, Steps
from otel_witness.sources.frameworks.original import Original
from otel_witness.sources.models import calls
from otel_witness.sources.models.data import from_json, mapping
from otel_witness.sources.models.exchange import Exchange, begin
from otel_witness.sources.models.framing import Framing, ServerSentEvents
from otel_witness.sources.models.wire import Reader

Route = Callable[[str, str], type[Reader] | None]
"""Returns the format that a method and a path speak, if that is one of chat."""


def install(
    hooks: Hooks,
    clients: tuple[type, type],
    route: Route,
    provider_of: Callable[[Any], str | None],
    framing: Callable[[str], Framing] = lambda content_type: ServerSentEvents(),
) -> None:
    """Hook the plain and the async client, in the bases that they share with their cloud forms."""

    def request(original: Original, self: Any, options: Any, stream: bool) -> Steps:
        reader = route(options.method.lower(), options.url.partition("?")[0])
        exchange = begin(reader, _body(options), None, provider_of(self)) if reader else None
        if exchange is None:
            return (yield original())
        with exchange.calling():
            reply = yield original()
        http = _http_response(reply)
        if http is None:
            exchange.read(reply)
        elif stream or not http.is_stream_consumed:
            kind = http.headers.get("content-type", "")
            _Body(http, exchange, framing(kind) if stream else None, original.is_async)
        else:
            exchange.read(from_json(http.content))
        if exchange.is_due:
            yield exchange.admit_for(original)
        return reply

    for client in clients:
        for kind in client.__mro__:
            if "request" in vars(kind):
                _add_beneath_wrappers(hooks, kind, request)
    hooks.on_undo(calls.give_up_all)


def _add_beneath_wrappers(hooks: Hooks, kind: type, hook: Hook) -> None:
    """Hook a class's own `request`, inside any span that another library has put around it.

    OpenInference copies the base's method to the client's class, past a later hook on the base.
    """
    wrapper, function = None, vars(kind)["request"]
    while isinstance(function, wrapt.FunctionWrapper):
        wrapper, function = function, function.__wrapped__
    holder = kind if wrapper is None else type(kind.__name__, (), {"request": function})
    hooks.add(holder, "request", hook, admits=True)
    if wrapper is not None:
        wrapper.__wrapped__ = vars(holder)["request"]
        hooks.on_undo(partial(setattr, wrapper, "__wrapped__", function))
        again = partial(_add_beneath_wrappers, hooks, hook=hook)
        hooks.keep(kind, "request", vars(holder)["request"], again)


def _body(options: Any) -> dict[str, Any]:
    return mapping(options.json_data) | mapping(options.extra_json)


def _http_response(reply: Any) -> Any:
    """Return the HTTP response of a stream or a raw response, or None for a parsed reply."""
    for found in reply, getattr(reply, "http_response", None), getattr(reply, "response", None):
        if hasattr(found, "is_stream_consumed"):
            return found
    return None


class _Once:
    """Stands in for one call of a method of an HTTP response, and is given that method."""

    def __init__(self, http: Any, name: str, hook: Callable[..., Any]) -> None:
        self._http, self._name, self._hook = http, name, hook
        self._method, self._was_own = getattr(http, name), name in vars(http)
        setattr(http, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._was_own:
            setattr(self._http, self._name, self._method)
        elif vars(self._http).get(self._name) is self:
            delattr(self._http, self._name)
        return self._hook(partial(self._method, *args, **kwargs))

    def __reduce__(self) -> Any:
        """Copy or pickle this as the HTTP response's own method.

        A copy of a response has no connection, so it needs only the method that it had.
        """
        return partial, (getattr(type(self._http), self._name), self._http)


class _Body:
    """Watches the method through which all of a response's readers get its bytes, and its close."""

    def __init__(
        self, http: Any, exchange: Exchange, framing: Framing | None, is_async: bool
    ) -> None:
        self._http, self._exchange, self._framing = http, exchange, framing
        self._is_async = is_async
        self._reading: Callable[[], Any] = lambda: None
        _Once(http, "aiter_bytes" if is_async else "iter_bytes", self._read)
        _Once(http, "aclose" if is_async else "close", self._close)

    def _read(self, read: Callable[[], Any]) -> Any:
        chunks = (self._watch_async if self._is_async else self._watch_plain)(read())
        self._reading = weakref.ref(chunks)
        return chunks

    def _close(self, close: Callable[[], Any]) -> Any:
        """End the model call, unless the response is closing itself as its last bytes are read."""
        if not getattr(self._reading(), "ag_running" if self._is_async else "gi_running", False):
            self._exchange.stop()
        return close()

    def _watch_plain(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        if self._framing is None:
            with self._exchange.calling():
                whole = list(chunks)
            self._exchange.read(from_json(b"".join(whole)))
            self._exchange.admit()
            yield from whole
            return
        try:
            yield from self._exchange.watch(chunks, self._framing.feed, b"")
        except GuardrailViolation:
            self._http.close()
            raise

    async def _watch_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        if self._framing is None:
            with self._exchange.calling():
                whole = [chunk async for chunk in chunks]
            self._exchange.read(from_json(b"".join(whole)))
            await self._exchange.admit_async()
            for chunk in whole:
                yield chunk
            return
        try:
            async for chunk in self._exchange.watch_async(chunks, self._framing.feed, b""):
                yield chunk
        except GuardrailViolation:
            await self._http.aclose()
            raise
