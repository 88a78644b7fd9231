"""OTLP over HTTP, with the health and metrics endpoints."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTracePartialSuccess

from otel_witness.errors import WitnessError
from otel_witness.server import api, replies
from otel_witness.server.callers import Callers
from otel_witness.server.replies import Refusal
from otel_witness.sources.otlp import from_json, from_protobuf
from otel_witness.sources.otlp.batch import MAX_REQUEST_BYTES, Malformed, Unsupported
from otel_witness.sources.otlp.compression import ENCODINGS, HEAD_BYTES, too_large
from otel_witness.sources.otlp.receiver import Decoder, Overloaded, Receiver

_HEAD_SECONDS = 1.0
_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_DECODERS: dict[str, Decoder] = {
    _JSON: from_json.decode,
    _PROTOBUF: from_protobuf.decode,
    "application/protobuf": from_protobuf.decode,
}


def build_app(receiver: Receiver, callers: Callers) -> web.Application:
    """Build the application. A route added to it needs a caller, and gets its body compressed."""

    def refuse(request: web.Request, refusal: Refusal, why: object) -> web.Response:
        receiver.refused(refusal.result, f"from {request.remote}: {why}")
        return _status(request, refusal, replies.as_text(why))

    def turn_away(request: web.Request, error: api.ApiError) -> web.Response:
        return refuse(request, replies.BY_STATUS.get(error.status, replies.UNAVAILABLE), error)

    async def export(request: web.Request) -> web.Response:
        service = api.require(request, "write", None).service
        encoding = request.headers.get("Content-Encoding", "").strip().lower() or "identity"
        decode: Decoder | Malformed
        if request.content_type not in _DECODERS or encoding not in ENCODINGS:
            decode = Unsupported(
                f"send {_PROTOBUF} or {_JSON}, plain or with gzip, deflate or zstd"
            )
        elif (request.content_length or 0) > MAX_REQUEST_BYTES:
            decode = too_large(MAX_REQUEST_BYTES)
        else:
            decode = _DECODERS[request.content_type]
        try:
            with receiver.room() as reserve:
                if isinstance(decode, Malformed):
                    body = await _read_head(request)
                elif len(body := await _read(request, reserve)) > MAX_REQUEST_BYTES:
                    decode = too_large(MAX_REQUEST_BYTES)
                batch = await asyncio.wrap_future(receiver.submit(body, encoding, decode, service))
        except WitnessError as error:
            body = b""  # the error's traceback keeps this frame until the next collection
            return refuse(request, replies.refusal_for(error), error)
        response = replies.success(batch)
        if request.content_type == _JSON:
            return web.json_response(MessageToDict(response))
        return web.Response(body=response.SerializeToString(), content_type=_PROTOBUF)

    async def health(request: web.Request) -> web.Response:
        failing = not receiver.is_healthy or request.app[api.INTAKES].is_failing
        failing = failing and "live" not in request.query
        return web.Response(status=503, text="failing\n") if failing else web.Response(text="ok\n")

    async def metrics(request: web.Request) -> web.Response:
        if api.caller_of(request).service is not None:
            raise api.ApiError(403, "the metrics need a token that is good for every service")
        return web.Response(text=receiver.metrics())

    app = web.Application(
        middlewares=[api.authenticate],
        client_max_size=MAX_REQUEST_BYTES,
        handler_args={"auto_decompress": False},
    )
    refusals: dict[str, api.Refuse] = {"/v1/traces": turn_away}
    app[api.CALLERS], app[api.REFUSALS] = callers, refusals
    app.router.add_post("/v1/traces", export)
    app.router.add_get("/healthz", health)
    app.router.add_get("/metrics", metrics)
    return app


async def _read_head(request: web.Request) -> bytes:
    """Read the start of a body that is refused, if it comes at once, to learn whose it is."""
    head = b""
    with suppress(TimeoutError, web.RequestPayloadError):
        async with asyncio.timeout(_HEAD_SECONDS):
            while len(head) < HEAD_BYTES and (part := await request.content.readany()):
                head += part
    return head


async def _read(request: web.Request, reserve: Callable[[int], None]) -> bytes:
    """Read a body, or as much as shows that it is too large."""
    parts, size = [], 0
    try:
        async with asyncio.timeout(api.READ_SECONDS):
            while size <= MAX_REQUEST_BYTES and (part := await request.content.readany()):
                reserve(len(part))
                parts.append(part)
                size += len(part)
    except (TimeoutError, ConnectionError, web.RequestPayloadError):
        raise Overloaded("the body did not all arrive") from None
    return b"".join(parts)


def _status(request: web.Request, refusal: Refusal, message: str) -> web.Response:
    """Build a google.rpc.Status, in the request's own encoding."""
    headers = api.STATUS_HEADERS.get(refusal.http)
    if request.content_type not in _DECODERS or request.content_type == _JSON:
        body = {"code": refusal.grpc, "message": message}
        return web.json_response(body, status=refusal.http, headers=headers)
    # This message has the same two fields on the wire, and saves a dependency.
    status = ExportTracePartialSuccess(rejected_spans=refusal.grpc, error_message=message)
    return web.Response(
        body=status.SerializeToString(),
        status=refusal.http,
        headers=headers,
        content_type=_PROTOBUF,
    )
