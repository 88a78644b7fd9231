"""Reads the replies of generateContent, below chats and automatic function calling."""

from typing import Any

from google.genai.client import BaseApiClient

from otel_witness.sources.frameworks.hooks import Hooks, Steps
from otel_witness.sources.frameworks.original import Original
from otel_witness.sources.models.calls import give_up_all
from otel_witness.sources.models.data import from_json
from otel_witness.sources.models.exchange import Exchange, begin
from otel_witness.sources.models.gemini import Gemini
from otel_witness.sources.models.model_call import SOURCE

__all__ = ["SOURCE", "install"]

_METHODS = (":generateContent", ":streamGenerateContent")


def install(hooks: Hooks) -> None:
    for prefix in "", "async_":
        hooks.add(BaseApiClient, f"{prefix}request", _whole, admits=True)
        hooks.add(BaseApiClient, f"{prefix}request_streamed", _streamed, admits=True)
    hooks.on_undo(give_up_all)


def _begin(client: Any, path: str, request: Any) -> Exchange | None:
    if not (path := path.partition("?")[0]).endswith(_METHODS):
        return None
    model = path.rpartition(":")[0].rpartition("models/")[2]
    return begin(Gemini, request, model, "gcp.vertex_ai" if client.vertexai else "gcp.gemini")


def _whole(original: Original, self: Any, path: str, request_dict: Any) -> Steps:
    if (exchange := _begin(self, path, request_dict)) is None:
        return (yield original())
    with exchange.calling():
        response = yield original()
    exchange.read(from_json(response.body) if response.body else None)
    yield exchange.admit_for(original)
    return response


def _streamed(original: Original, self: Any, path: str, request_dict: Any) -> Steps:
    if (exchange := _begin(self, path, request_dict)) is None:
        return (yield original())
    with exchange.calling():
        stream = yield original()
    return (exchange.watch_async if original.is_async else exchange.watch)(stream, _events)


def _events(response: Any) -> list[Any]:
    return [from_json(response.body)] if response.body else []
